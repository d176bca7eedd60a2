"""The result file, named and laid out as vLLM's is, so that its plotting scripts read it."""

import json
import math
import os
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from jaxserve.bench.routes import Json
from jaxserve.bench.serve.given import Given
from jaxserve.bench.serve.pace import Pace
from jaxserve.errors import StartupError

_ASK_FOR_A_FILE = "save_result", "append_result", "save_detailed", "result_dir", "result_filename"


def check_writable(path: Path, flag: str) -> None:
    """Before a run, so that its result is not lost."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"{flag} cannot be written to {path}. Name a file in a folder that exists.")


def traffic(pace: Pace) -> Json:
    settings = {
        "request_rate": "inf" if pace.rate == math.inf else pace.rate,
        "burstiness": "inf" if pace.burstiness == math.inf else pace.burstiness,
        "max_concurrency": pace.concurrency,
    }
    return settings | {f"ramp_up_{name}": value for name, value in (vars(pace.ramp) if pace.ramp else {}).items()}


@dataclass(frozen=True, kw_only=True)
class ResultFile:
    path: Path
    appends: bool
    is_detailed: bool
    opening: Json

    @classmethod
    def of(cls, given: Given, *, backend: str, model: str, pace: Pace, count: int) -> Self | None:
        if not any([given.get(name) for name in _ASK_FOR_A_FILE]):  # noqa: C419 (each must be read)
            return None
        date, label = datetime.now().strftime("%Y%m%d-%H%M%S"), given.get("label")
        load = f"{pace.rate}qps"
        if ramp := pace.ramp:
            load = f"ramp-up-{ramp.strategy}-{ramp.start_rps:g}qps-{ramp.end_rps:g}qps"
        if pace.concurrency:
            load += f"-concurrency{pace.concurrency}"
        short_model = re.sub(r"[^\w.:-]", "_", model.rstrip("/").rpartition("/")[2])[:100]
        folder = Path(given.get("result_dir", default="")).expanduser()
        path = folder / given.get("result_filename", default=f"{label or backend}-{load}-{short_model}-{date}.json")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"The result cannot be written to {path}: {error.strerror}.") from None
        check_writable(path, "The result")
        opening = {
            "date": date,
            "endpoint_type": backend,
            "backend": backend,
            "label": label,
            "model_id": model,
            "tokenizer_id": given.get("tokenizer", default=model),
            "num_prompts": count,
            **dict(given.get("metadata", default=())),
            "jaxserve_format_version": 1,
        }
        appends, is_detailed = bool(given.get("append_result")), bool(given.get("save_detailed"))
        return cls(path=path, appends=appends, is_detailed=is_detailed, opening=opening)

    def write(self, result: Json) -> None:
        """One line for a run."""
        with self.path.open("ab+" if self.appends else "wb+") as file:
            if file.tell():  # vLLM leaves its last line open.
                file.seek(-1, os.SEEK_END)
                file.write(b"" if file.read(1) == b"\n" else b"\n")
            file.write(json.dumps(self.opening | result).encode() + b"\n")
