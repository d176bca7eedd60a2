"""One timed run: warm up, send the jobs, and set the result against the device's limits."""

import asyncio

from msgspec.structs import replace

from jaxserve.bench.load import Target, run_jobs
from jaxserve.bench.peaks import Peaks, measure_peaks
from jaxserve.bench.report import DeviceUse, Goal, Report
from jaxserve.bench.workloads import Job


async def core_info(target: Target) -> dict[str, str]:
    """Empty for a server that is not jaxserve."""
    metrics = await target.metrics()
    return metrics.labels("jaxserve:core_info") if metrics else {}


async def measure(
    target: Target,
    *batches: list[Job],
    concurrency: int | None = None,
    rate: float | None = None,
    goal: Goal | None = None,
) -> Report:
    """Each batch starts when the one before it has ended."""
    await target.send(Job([1] if isinstance(batches[0][0].prompt, list) else "Hello", 4))
    before, streams = await target.metrics(), []
    for jobs in batches:
        streams += await run_jobs(target, jobs, concurrency=concurrency, rate=rate)
    report, after = Report.of(target.model, streams, goal or Goal()), await target.metrics()
    if before and after:
        report.device_use = DeviceUse.between(before, after, streams, report.seconds)
    return report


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
