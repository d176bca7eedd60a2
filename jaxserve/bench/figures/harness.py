"""What the figures share: their settings, a server to load, and rounds."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import psutil

from jaxserve.bench.load import Target, run_jobs, server_target
from jaxserve.bench.measure import core_info, measure
from jaxserve.bench.report import Report
from jaxserve.bench.server_process import ServerProcess
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job, random_jobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 1 << 20
QUIET: dict[str, Any] = {"standby_core": False, "disable_log_stats": True}
_UNTIL_A_STANDBY_STARTS = 1.0
EVERY_TOKEN = {"return_token_ids": True}
"""Without these fields, half a character sends no chunk, and looks like a stall."""
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "pilot", "cook"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": _PERSON, "minItems": 1000}
"""A JSON Schema that is too long to finish before max_tokens."""

type Rows = dict[str, str]
"""What was measured, and its result."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: str = MODEL
    flags: Sequence[str] = ()
    rounds: int = 3
    peers: dict[str, str] = field(default_factory=dict)
    int8_peers: dict[str, str] = field(default_factory=dict)
    int4_folder: str | None = None


@dataclass(frozen=True)
class Server:
    process: ServerProcess
    target: Target
    info: dict[str, str]

    @property
    def processes(self) -> list[psutil.Process]:
        front = psutil.Process(self.process.process.pid)
        return [front, *front.children()]

    def jobs(self, count: int, input_len: int, output_len: int, **shape: Any) -> list[Job]:
        return random_jobs(count, input_len, output_len, vocab_size=int(self.info["vocab_size"]), **shape)

    async def run(self, count: int, input_len: int, output_len: int, *, concurrency: int | None = None) -> Report:
        report = await measure(self.target, self.jobs(count, input_len, output_len), concurrency=concurrency)
        if report.failed or report.cached_tokens or report.output_tokens != count * output_len:
            raise SystemExit(f"A workload did not run as specified: {report}")
        return report

    async def metric(self, name: str) -> float:
        metrics = await self.target.metrics()
        assert metrics
        return metrics[name]

    async def wait_for(self, name: str, value: float) -> None:
        while await self.metric(name) < value:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def wait_until_idle(self) -> None:
        """A standby gets ready beside the core that serves, and would disturb a round."""
        while True:
            before = self._processor_seconds()
            await asyncio.sleep(0.3)
            if 0 <= self._processor_seconds() - before < 0.03:
                return

    def _processor_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    async def start_streams(self, count: int, output_len: int) -> asyncio.Task[list[Stream]]:
        """Returns once the streams have about 40 tokens each, prompts included."""
        name = "vllm:generation_tokens_total"
        before = await self.metric(name)
        streams = asyncio.create_task(run_jobs(self.target, self.jobs(count, 16, output_len)))
        await self.wait_for(name, before + count * 24)
        return streams


@asynccontextmanager
async def serving(
    setup: Setup, *flags: str, environment: dict[str, str] | None = None, fields: dict[str, Any] | None = None
) -> AsyncIterator[Server]:
    """`fields` go in every request."""
    all_flags = [*flags, *setup.flags]
    with ServerProcess(setup.model, all_flags, environment) as process:
        async with server_target(process.url, fields=fields) as target:
            server = Server(process, target, await core_info(target))
            await asyncio.sleep(_UNTIL_A_STANDBY_STARTS)
            await server.wait_until_idle()
            yield server


def gaps(streams: Iterable[Stream]) -> list[float]:
    return [later - earlier for stream in streams for earlier, later in pairwise(stream.chunk_times)]


def longest_wait(streams: Iterable[Stream]) -> float:
    return max(gaps(streams))


def timed[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> tuple[float, T]:
    """The seconds that a call takes, and its result."""
    started = time.monotonic()
    result = function(*arguments, **keywords)
    return time.monotonic() - started, result
