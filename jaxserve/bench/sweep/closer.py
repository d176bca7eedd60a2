"""What only a jaxserve of our own can show: its distance to the device's limits, its padding, and a kill."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from jaxserve.bench.load import Target, run_jobs, server_target
from jaxserve.bench.measure import core_info, measure, peaks_of
from jaxserve.bench.peaks import Peaks
from jaxserve.bench.report import DeviceUse
from jaxserve.bench.server_process import ServerProcess
from jaxserve.bench.sweep.pictures import Picture, new_figure
from jaxserve.bench.sweep.plan import Plan
from jaxserve.bench.sweep.servers import Server, check_servers
from jaxserve.bench.workloads import Job, random_jobs
from jaxserve.errors import StartupError

_KILLED_STREAMS = 8


async def look_closer(servers: Sequence[Server], plan: Plan) -> list[Picture]:
    """Starts the first jaxserve that has a model, alone. A server that someone else started is never touched."""
    check_servers(servers)
    engine = next((server.engine for server in servers if server.engine), None)
    if not engine:
        return []
    with ServerProcess(*engine) as process:
        async with server_target(process.url) as target:
            info = await core_info(target)
            context, vocab_size = int(info["max_model_len"]), int(info["vocab_size"])

            async def use(streams: int, input_len: int, output_len: int, range_ratio: float = 0) -> DeviceUse:
                jobs = random_jobs(2 * streams, input_len, output_len, range_ratio=range_ratio, vocab_size=vocab_size)
                report = await measure(target, jobs, concurrency=streams)
                if report.failed or not report.device_use:
                    raise StartupError(f"jaxserve did not finish the load: {report.errors}")
                return report.device_use

            widest = int(plan.loads[-1]) if plan.unit == "streams" else 16
            uses = {
                "1 stream": await use(1, plan.input_len, plan.output_len),
                f"{widest} streams": await use(widest, plan.input_len, plan.output_len, 0.5),
                "Prefill": await use(1, min(max(4 * plan.input_len, 1024), context - 1), 1),
            }
            pictures = [_roofline(uses, await peaks_of(target)), _padding(uses[f"{widest} streams"])]
            output_len = min(max(4 * plan.output_len, 128), context - 16)
            jobs = random_jobs(_KILLED_STREAMS, 16, output_len, vocab_size=vocab_size)
            return [*pictures, await _across_a_kill(process, target, jobs)]


def _roofline(uses: dict[str, DeviceUse], peaks: Peaks | None) -> Picture:
    figure = new_figure()
    axes = figure.add_subplot()
    for name, use in uses.items():
        axes.plot(use.flops_per_second / use.bytes_per_second, use.flops_per_second / 1e9, "o", label=name)
    if peaks:
        intensity = np.geomspace(0.5, 5000, 400)
        roof = np.minimum(intensity * peaks.bytes_per_second, peaks.flops_per_second) / 1e9
        label = f"{peaks.bytes_per_second / 1e9:,.0f} GB/s, {peaks.flops_per_second / 1e9:,.0f} GFLOP/s"
        axes.plot(intensity, roof, color="grey", label=label)
    axes.legend(loc="lower right")
    axes.set(xscale="log", yscale="log", xlabel="FLOP a byte", ylabel="GFLOP/s")
    return Picture.of(figure, "jaxserve against a plain read of memory and a plain matrix product on this device")


def _padding(use: DeviceUse) -> Picture:
    figure = new_figure(height=3)
    axes = figure.add_subplot()
    names = [str(size) for size in use.buckets]
    real = [bucket.tokens for bucket in use.buckets.values()]
    padding = [size * bucket.steps - bucket.tokens for size, bucket in use.buckets.items()]
    axes.bar(names, real, label="real")
    axes.bar(names, padding, bottom=real, label="padding")
    axes.set(xlabel="Bucket", ylabel="Tokens computed")
    axes.legend()
    return Picture.of(
        figure, f"Each step is padded to a compiled size. Under a mixed load, {use.padding_share:.1%} is padding."
    )


async def _across_a_kill(process: ServerProcess, target: Target, jobs: list[Job]) -> Picture:
    generated, asked = "vllm:generation_tokens_total", sum(job.output_tokens for job in jobs)
    pid, halfway = process.core_pid, process.metrics()[generated] + asked // 2
    running = asyncio.create_task(run_jobs(target, jobs))
    while (metrics := await target.metrics()) and metrics[generated] < halfway and not running.done():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    os.kill(pid, signal.SIGKILL)
    killed_at = time.monotonic()
    streams = await running

    figure = new_figure(height=3)
    axes, rows = figure.add_subplot(), range(1, len(streams) + 1)
    axes.eventplot([np.array(s.chunk_times) - killed_at for s in streams], lineoffsets=rows, linelengths=0.7, lw=0.8)
    axes.axvline(0, color="C3")
    axes.set(xlabel="Seconds from the kill. Each mark is a token.", ylabel="Stream", yticks=rows)
    pause = max((later - earlier for s in streams for earlier, later in pairwise(s.chunk_times)), default=0)
    arrived = sum(stream.output_tokens for stream in streams if not stream.problem)
    return Picture.of(
        figure, f"The core gets SIGKILL. After a pause of {pause:.1f} s, {arrived:,} of {asked:,} tokens arrive."
    )
