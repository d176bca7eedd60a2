"""One short report for each time that the core failed."""

import contextlib
import json
import logging
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from jaxserve.config import EngineArgs, cache_dir
from jaxserve.engine.requests.request import Request
from jaxserve.errors import brief
from jaxserve.protocol.messages import Cause, StepStarted

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MOST_KEPT = 200


@dataclass(frozen=True, kw_only=True)
class Incident:
    cause: Cause
    details: str
    """A signal or a traceback. Its last line is the summary."""
    core_survived: bool = False

    @property
    def summary(self) -> str:
        return self.details.strip().rpartition("\n")[2][:300]


@dataclass(frozen=True, kw_only=True)
class CoreState:
    """What a core was doing when it failed."""

    cause: Cause
    core_survived: bool
    steps: list[StepStarted]
    present: list[Request | None]
    """Those in flight. None stands for any that had ended."""
    in_core: set[Request]
    """Those too that were waiting in the core, since taking a request on can be fatal as well."""


def report(incident: Incident, state: CoreState, args: EngineArgs, *, replica: int, blamed: Request | None) -> None:
    """Log one line and write one file. A full disk must not get in the way of recovery."""
    now = datetime.now(UTC)
    suspects = list(filter(None, state.present))
    content = {
        "version": FORMAT_VERSION,
        "time": now.isoformat(),
        "model": args.model,
        "replica": replica,
        "cause": incident.cause,
        "details": incident.details[-8000:].splitlines(),
        "steps_in_flight": [{"bucket": s.bucket, "tokens": s.num_tokens, "sequences": len(s.ids)} for s in state.steps],
        "requests": [
            {"id": request.id, "prompt_tokens": len(request.prompt_token_ids), "output_tokens": request.progress}
            | ({"prompt": request.prompt or request.prompt_token_ids} if args.incident_prompts else {})
            for request in suspects
        ],
        "blamed": blamed.id if blamed else None,
    }
    folder = Path(args.incident_dir) if args.incident_dir else cache_dir() / "incidents"
    path = folder / f"incident-{now:%Y%m%dT%H%M%S.%f}-{os.getpid()}.json"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(json.dumps(content, indent=1))
        where = f"Report: {path}"
    except OSError as error:
        where = f"No report could be written to {folder}: {error.strerror}."
        with contextlib.suppress(OSError):  # A stump would later push a whole report out.
            path.unlink()
    with contextlib.suppress(OSError):
        for old in sorted(folder.glob("incident-*.json"))[:-_MOST_KEPT]:
            old.unlink()
    verdict = f"Request {brief(blamed.id)} is blamed." if blamed else f"{len(suspects)} requests were in flight."
    core = f"Replica {replica}'s core" if args.data_parallel_size > 1 else "The core"
    logger.warning("%s failed (%s): %s %s Recovering. %s", core, incident.cause, incident.summary, verdict, where)
