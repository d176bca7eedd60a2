"""A jaxserve server in a process of its own, on a free local port, and a reader for any server's metrics."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from jaxserve.errors import StartupError


class Metrics:
    """Only what is asked for is parsed, since chaos reads them all several times a second."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")

    def __getitem__(self, name: str) -> float:
        """The metric's sum over its labels."""
        if not (samples := self._samples(name)):
            raise KeyError(name)
        return sum(sample.value for sample in samples)

    def by(self, name: str, label: str) -> dict[str, float]:
        return {sample.labels[label]: sample.value for sample in self._samples(name)}

    def labels(self, name: str) -> dict[str, str]:
        return next((sample.labels for sample in self._samples(name)), {})

    def _samples(self, name: str) -> list[Sample]:
        text = "\n".join(line for line in self._lines if line.startswith((f"{name}{{", f"{name} ")))
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def read_metrics(url: str, api_key: str | None = None) -> Metrics:
    request = urllib.request.Request(
        f"{url}/metrics", headers={"Authorization": f"Bearer {api_key}"} if api_key else {}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as response:
        return Metrics(response.read().decode())


class ServerProcess:
    def __init__(
        self,
        model: str,
        flags: Iterable[str] = (),
        environment: Mapping[str, str] | None = None,
        *,
        api_key: str | None = None,
    ) -> None:
        """Returns once the server is ready. `api_key` is for reading its metrics."""
        self._api_key = api_key
        self._log = tempfile.NamedTemporaryFile(prefix="jaxserve-", suffix=".log")  # noqa: SIM115
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("JAXSERVE_API_KEY", "VLLM_API_KEY")
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", "jaxserve", "serve", model, "--port", "0", *flags],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**inherited, **(environment or {})},
        )
        try:
            while not (found := re.search(r"Serving at (\S+)\n", self.log)):
                if self.process.poll() is not None:
                    raise StartupError(f"The server did not start:\n{self.log}")
                time.sleep(0.02)
        except BaseException:
            self.close()
            raise
        self.url = found[1]

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def metrics(self) -> Metrics:
        return read_metrics(self.url, self._api_key)

    @property
    def core_pids(self) -> list[int]:
        """By replica. Waits until each has a core, since signalling 0 would hit our own group."""
        while not all(pids := self.metrics().by("jaxserve:core_pid", "replica").values()):
            time.sleep(0.02)
        return list(map(int, pids))

    @property
    def core_pid(self) -> int:
        return self.core_pids[0]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
