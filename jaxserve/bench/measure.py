"""One timed run: warm up, send the jobs, and set the result against the device's limits."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from jaxserve.bench.load import Target, arrival_times, run_jobs
from jaxserve.bench.peaks import Peaks, measure_peaks
from jaxserve.bench.report import DeviceUse, Goal, Report
from jaxserve.bench.server_process import Metrics
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job


async def core_info(target: Target) -> dict[str, str]:
    """Empty for a server that is not jaxserve."""
    metrics = await target.metrics()
    return metrics.labels("jaxserve:core_info") if metrics else {}


@dataclass(frozen=True, kw_only=True)
class Run:
    model: str
    streams: list[Stream]
    seconds: float
    is_paced: bool
    before: Metrics | None
    after: Metrics | None

    def report(self, goal: Goal) -> Report:
        """A paced request is timed from when it was due, even if it then waited for its turn."""
        streams = self.streams
        if self.is_paced:
            streams = [dataclasses.replace(s, started_at=s.started_at - s.waited) for s in streams]
        report = Report.of(self.model, streams, goal)
        if self.before and self.after:
            report.device_use = DeviceUse.between(self.before, self.after, streams, report.seconds)
        return report


async def greet(target: Target, like: Job) -> None:
    """A first request opens a connection, and may make a server do work that it does only once."""
    await target.send(Job([1] if like.has_ids else "Hello", 4))


async def timed_run(
    target: Target, *batches: list[Job], concurrency: int | None = None, arrivals: Sequence[float] | None = None
) -> Run:
    """Each batch starts when the one before it has ended."""
    before, streams = await target.metrics(), []
    started_at = time.monotonic()
    for jobs in batches:
        streams += await run_jobs(target, jobs, concurrency=concurrency, arrivals=arrivals)
    seconds = time.monotonic() - started_at
    after = await target.metrics()
    return Run(
        model=target.model, streams=streams, seconds=seconds, is_paced=bool(arrivals), before=before, after=after
    )


async def measure(
    target: Target,
    *batches: list[Job],
    concurrency: int | None = None,
    rate: float | None = None,
    goal: Goal | None = None,
) -> Report:
    await greet(target, batches[0][0])
    arrivals = arrival_times([rate] * len(batches[0])) if rate else None
    run = await timed_run(target, *batches, concurrency=concurrency, arrivals=arrivals)
    return run.report(goal or Goal())


async def peaks_of(target: Target) -> Peaks | None:
    """The limits of the target's devices, if they are this machine's."""
    if not (target.is_local and (info := await core_info(target))):
        return None
    count, _, kind = info["device"].partition(" x ")
    peaks = await asyncio.to_thread(measure_peaks, info["dtype"])
    if peaks is None or peaks.device != kind:
        return None
    scale = 1 if kind == "cpu" else int(count) * int(info.get("replicas", 1))  # CPU devices share one processor.
    return replace(
        peaks, bytes_per_second=scale * peaks.bytes_per_second, flops_per_second=scale * peaks.flops_per_second
    )
