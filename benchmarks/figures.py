"""Measures the figures of docs/performance.md and docs/reliability.md that are not a comparison with a peer.

python benchmarks/figures.py [--model MODEL] [FIGURE ...]
"""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from statistics import median

import psutil

from jaxserve.bench import standin_core
from jaxserve.bench.load import Target, run_jobs, server_target
from jaxserve.bench.measure import core_info, measure
from jaxserve.bench.peaks import measure_peaks
from jaxserve.bench.server_process import ServerProcess
from jaxserve.bench.workloads import Job, random_jobs

MIB = 1 << 20


@asynccontextmanager
async def serving(model: str, *flags: str, **environment: str) -> AsyncIterator[tuple[ServerProcess, Target]]:
    with ServerProcess(model, flags, environment) as server:
        await asyncio.sleep(5)  # The standby core does its imports meanwhile.
        async with server_target(server.url) as target:
            yield server, target


async def host(model: str) -> None:
    """How busy 256 streams keep a device that takes 5 ms a step, and the most that the host can pass."""
    for step_ms in 5, 0:
        async with serving(model, "--no-standby-core", **standin_core.environment(step_ms)) as (_, target):
            for _ in range(3):
                report = await measure(target, random_jobs(256, 32, 1800))
                assert report.device_use and report.itl_seconds and not report.failed
                steps = sum(bucket.steps for bucket in report.device_use.buckets.values())
                print(
                    f"{step_ms} ms a step: busy {steps * step_ms / 1000 / report.seconds:.1%} of the time, "
                    f"{report.output_tokens_per_second:,.0f} tokens/s, "
                    f"{1e3 * report.itl_seconds.p50:.0f} ms between chunks"
                )


async def roofline(model: str) -> None:
    """One stream against the memory's bandwidth, and prefill against the FLOP/s, in five alternating rounds."""
    async with serving(model) as (_, target):
        for _ in range(5):
            one = (await measure(target, random_jobs(2, 32, 128), concurrency=1)).device_use
            peaks = measure_peaks("bfloat16")
            prefill = (await measure(target, random_jobs(2, 1024, 1), concurrency=1)).device_use
            assert one and peaks and prefill
            read, computed = one.bytes_per_second, prefill.flops_per_second
            print(
                f"{read / 1e9:.1f} GB/s ({read / peaks.bytes_per_second:.0%} of the peak); "
                f"{computed / 1e9:.0f} GFLOP/s ({computed / peaks.flops_per_second:.0%})"
            )


async def neighbours(model: str) -> None:
    """One stream alone and beside a process that spins, in three alternating rounds, and what an idle server uses."""
    async with serving(model) as (server, target):
        for _ in range(3):
            alone = (await measure(target, random_jobs(1, 32, 128))).output_tokens_per_second
            spinner = await asyncio.create_subprocess_exec(sys.executable, "-c", "while True: pass")
            try:
                beside = (await measure(target, random_jobs(1, 32, 128))).output_tokens_per_second
            finally:
                spinner.kill()
                await spinner.wait()
            print(f"{alone:.0f} and {beside:.0f} tokens/s ({beside / alone:.0%})")
        front = psutil.Process(server.process.pid)

        def seconds_used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in (front, *front.children()))

        before = seconds_used()
        await asyncio.sleep(20)
        print(f"Idle: {(seconds_used() - before) / 20:.1%} of a core")


async def long_context(model: str) -> None:
    """A prompt of 8,000 tokens, and 128 tokens after it, three times."""
    async with serving(model) as (_, target):
        for _ in range(3):
            stream = await target.send(random_jobs(1, 8000, 128)[0])
            first, last = stream.chunk_times[0], stream.chunk_times[-1]
            print(f"Prefill {8000 / (first - stream.started_at):.0f}, and then {127 / (last - first):.1f} tokens/s")


async def batching(model: str) -> None:
    """16 streams against one, with short prompts, in three alternating rounds."""
    async with serving(model) as (_, target):
        for _ in range(3):
            one, many = [(await measure(target, random_jobs(n, 8, 96))).output_tokens_per_second for n in (1, 16)]
            print(f"{one:.0f} and {many:.0f} tokens/s ({many / one:.1f} x)")


async def padding(model: str) -> None:
    """Prompts of 1 to 512 tokens and outputs of 1 to 128, at once and as Poisson arrivals."""
    async with serving(model) as (_, target):
        for load in {"concurrency": 16}, {"rate": 0.7}:
            report = await measure(target, random_jobs(32, 256, 64, range_ratio=1), **load)
            assert report.device_use
            print(f"{load}: {report.device_use.padding_share:.1%} padding")


async def long_prompts(model: str) -> None:
    """The stall that a 4,000-token prompt causes, and what a cached 2,000-token prefix saves."""
    every_token = {"return_token_ids": True}  # Otherwise half a character sends no chunk, and looks like a stall.
    async with serving(model) as (server, _), server_target(server.url, fields=every_token) as target:
        budget = int((await core_info(target))["max_num_batched_tokens"])
        full_step = median([(await measure(target, random_jobs(1, budget, 1))).seconds for _ in range(5)])
        running = asyncio.create_task(run_jobs(target, random_jobs(4, 16, 100)))
        await asyncio.sleep(1)
        arrival = await target.send(random_jobs(1, 4000, 1)[0])
        streams = await running
        assert all(stream.ended_at > arrival.ended_at for stream in streams)
        longest = max(later - earlier for stream in streams for earlier, later in pairwise(stream.chunk_times))
        print(
            f"A full step takes {full_step:.2f} s; the longest wait was {longest:.2f} s ({longest / full_step:.2f} x)"
        )
        cold, *warm = await run_jobs(target, random_jobs(4, 16, 1, prefix_len=2000), concurrency=1)
        first, later = (median(s.chunk_times[0] - s.started_at for s in group) for group in ([cold], warm))
        print(
            f"First token after {first:.2f} s, and after {later:.3f} s with the prefix cached ({first / later:.0f} x)"
        )


async def start_up(model: str) -> None:
    """From the command to a listening server. The model is already downloaded."""
    with tempfile.TemporaryDirectory() as cache:
        for state in "cold", "warm", "warm", "warm":
            started = time.monotonic()
            with ServerProcess(model, [], {"JAXSERVE_CACHE_DIR": cache}):
                print(f"{state}: {time.monotonic() - started:.1f} s")


async def recovery(model: str) -> None:
    """From SIGKILL until each of 8 streams has had a token from the next core."""
    async with serving(model) as (server, target):
        for _ in range(5):
            running = asyncio.create_task(run_jobs(target, random_jobs(8, 16, 64)))
            await asyncio.sleep(1)
            os.kill(server.core_pid, signal.SIGKILL)
            killed_at, streams = time.monotonic(), await running
            assert all(stream.output_tokens == 64 for stream in streams)
            resumed = (max(pairwise(s.chunk_times), key=lambda pair: pair[1] - pair[0])[1] for s in streams)
            print(f"{max(resumed) - killed_at:.2f} s")
            await asyncio.sleep(5)


async def huge_prompt(model: str) -> None:
    """The longest wait of a running stream while 8 MB of text is tokenised, truncated and served."""
    import aiohttp

    async with serving(model) as (server, target), aiohttp.ClientSession() as session:
        running = asyncio.create_task(target.send(Job([1], 600)))
        await asyncio.sleep(1)
        body, started = {"prompt": "the river runs " * 550_000, "truncate_prompt_tokens": 4}, time.monotonic()
        async with session.post(f"{server.url}/v1/completions", json=body, raise_for_status=True):
            took = time.monotonic() - started
        longest = max(later - earlier for earlier, later in pairwise((await running).chunk_times))
        print(f"The huge request took {took:.1f} s; the stream's longest wait was {1e3 * longest:.0f} ms")


async def scaling(model: str) -> None:
    """Time and memory at ten times the requests, the context and the pool."""
    small, large = ["--max-model-len=800", "--kv-cache-memory-bytes=200M"], []
    for flags in small, large:
        async with serving(model, *flags) as (server, target):
            info, front = await core_info(target), psutil.Process(server.process.pid)
            report = await measure(target, random_jobs(3, 16, 64), concurrency=1)
            assert report.itl_seconds
            pool, weights = int(info["pool_bytes"]) / MIB, int(info["weight_bytes"]) / MIB
            print(
                f"Context {info['max_model_len']}, pool {pool:,.0f} MiB: {1e3 * report.itl_seconds.p50:.1f} ms a step"
            )
            for count, length in ((40, 32), (400, 32)) if flags else ((1, 800), (1, 8000)):
                report = await measure(target, random_jobs(count, length, 4))
                held = [process.memory_full_info().pss / MIB for process in (front, *front.children())]
                print(
                    f"  {count} x {length} tokens: {report.seconds:.1f} s; front, core and standby hold "
                    f"{' + '.join(f'{size:,.0f}' for size in held)} MiB, of which {weights:,.0f} are weights"
                )


FIGURES = {
    f.__name__: f
    for f in (
        host,
        roofline,
        neighbours,
        long_context,
        batching,
        padding,
        long_prompts,
        start_up,
        recovery,
        huge_prompt,
        scaling,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("figures", nargs="*", choices=FIGURES, help="Default: all.")
    parsed = parser.parse_args()
    for name in parsed.figures or FIGURES:
        print(f"# {name}: {FIGURES[name].__doc__}", flush=True)
        asyncio.run(FIGURES[name](parsed.model))
