"""Speed over HTTP, alone and against peers."""

import asyncio
import json
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

from jaxserve.bench import standin_core
from jaxserve.bench.figures.harness import EVERY_TOKEN, MIB, PEOPLE, Rows, Setup, longest_wait, serving, timed
from jaxserve.bench.load import run_jobs
from jaxserve.bench.measure import measure
from jaxserve.bench.peaks import measure_peaks
from jaxserve.bench.server_process import ServerProcess


class Workload(NamedTuple):
    title: str
    requests: int
    at_once: int
    input_len: int
    output_len: int

    @property
    def counted_tokens(self) -> int:
        return self.requests * (self.input_len if self.output_len == 1 else self.output_len)


WORKLOADS = {
    "single": Workload("One stream of (32, 128)", 2, 1, 32, 128),
    "batch": Workload("32 of (128, 128), 16 at a time", 32, 16, 128, 128),
    "prefill": Workload("Prefill: 4 of (1,024, 1)", 4, 1, 1024, 1),
}


def _time_peer(command: str) -> dict[str, float]:
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


async def _against(setup: Setup, peers: dict[str, str], *flags: str) -> Rows:
    rates = defaultdict(list)
    async with serving(setup, "--no-standby-core", *flags) as server:
        for _ in range(setup.rounds):
            await server.run(4, 32, 8)
            for key, work in WORKLOADS.items():
                report = await server.run(work.requests, work.input_len, work.output_len, concurrency=work.at_once)
                rates["jaxserve", key].append(work.counted_tokens / report.seconds)
            for peer, command in peers.items():
                for key, rate in (await asyncio.to_thread(_time_peer, command)).items():
                    rates[peer, key].append(rate)
    rows = {}
    for key, work in WORKLOADS.items():
        ours = median(rates["jaxserve", key])
        rows[work.title] = f"{ours:,.0f} tokens/s"
        for peer in peers:
            theirs = median(rates[peer, key])
            rows[work.title] += f"; {peer} {theirs:,.0f}; ratio {ours / theirs:.2f}"
    return rows


async def speed(setup: Setup) -> Rows:
    return await _against(setup, setup.peers)


async def speed_int8(setup: Setup) -> Rows:
    return await _against(setup, setup.int8_peers, "--quantization=int8")


async def roofline(setup: Setup) -> Rows:
    reading, computing = [], []
    async with serving(setup) as server:
        for _ in range(5):
            stream = (await server.run(2, 32, 128, concurrency=1)).device_use
            peaks = await asyncio.to_thread(measure_peaks, server.info["dtype"])
            prefill = (await server.run(2, 1024, 1, concurrency=1)).device_use
            assert stream and peaks and prefill
            reading.append(stream.bytes_per_second / peaks.bytes_per_second)
            computing.append(prefill.flops_per_second / peaks.flops_per_second)
    return {
        "One stream, against the bandwidth of a plain read; five rounds": f"{median(reading):.0%}",
        "Prefill, against the FLOP/s of the best product in XLA or BLAS; five rounds": f"{median(computing):.0%}",
    }


async def long_context(setup: Setup) -> Rows:
    prefills, decodes = [], []
    async with serving(setup) as server:
        for _ in range(setup.rounds):
            [stream] = await run_jobs(server.target, server.jobs(1, 8000, 128))
            prefills.append(8000 / (stream.chunk_times[0] - stream.started_at))
            decodes.append(127 / (stream.chunk_times[-1] - stream.chunk_times[0]))
    return {"(8,000, 128): the prefill; the output": f"{median(prefills):,.0f}; {median(decodes):,.0f} tokens/s"}


async def neighbours(setup: Setup) -> Rows:
    shares = []
    async with serving(setup) as server:
        for _ in range(setup.rounds):
            alone = await server.run(1, 32, 128)
            spinner = await asyncio.create_subprocess_exec(sys.executable, "-c", "while True: pass")
            try:
                beside = await server.run(1, 32, 128)
            finally:
                spinner.kill()
                await spinner.wait()
            shares.append(alone.seconds / beside.seconds)

        def seconds_used() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in server.processes)

        before = seconds_used()
        await asyncio.sleep(20)
        idle = (seconds_used() - before) / 20
    return {
        "One stream beside a process that spins": f"{median(shares):.0%} of its speed",
        "An idle server, over 20 s": f"{idle:.1%} of a core",
    }


async def _on_the_stand_in(setup: Setup, step_ms: int, count: int, output_len: int, **fields: Any) -> str:
    async with serving(
        setup, "--no-standby-core", environment=standin_core.environment(step_ms), fields=fields
    ) as server:
        reports = [await server.run(count, 32, output_len) for _ in range(setup.rounds)]
    busy = []
    for report in reports:
        assert report.device_use
        steps = sum(bucket.steps for bucket in report.device_use.buckets.values())
        busy.append(steps * step_ms / 1000 / report.seconds)
    rate = median(report.output_tokens_per_second for report in reports)
    result = f"{round(rate, -2):,.0f} tokens/s"
    return f"{result}, with the device {median(busy):.0%} busy" if step_ms else result


async def host(setup: Setup) -> Rows:
    rows = {}
    for step_ms in 5, 0:
        title = f"256 streams of (32, 1,800), on a stand-in device that takes {step_ms} ms a step"
        rows[title] = await _on_the_stand_in(setup, step_ms, 256, 1800)
    for count in 32, 256:
        title = f"{count} streams of (32, 400) that each follow a JSON Schema, at 5 ms a step"
        rows[title] = await _on_the_stand_in(setup, 5, count, 400, structured_outputs={"json": PEOPLE})
    return rows


async def padding(setup: Setup) -> Rows:
    async with serving(setup) as server:
        steady = await measure(server.target, server.jobs(32, 256, 64, range_ratio=1), concurrency=16)
        poisson = await measure(server.target, server.jobs(32, 256, 64, range_ratio=1), rate=0.7)
    assert steady.device_use and poisson.device_use
    shares = f"{steady.device_use.padding_share:.1%}; {poisson.device_use.padding_share:.1%}"
    return {"Padding in 32 of up to (512, 128): 16 at a time; Poisson arrivals. One run": shares}


async def long_prompts(setup: Setup) -> Rows:
    async with serving(setup, fields=EVERY_TOKEN) as server:
        step_tokens = int(server.info["max_num_batched_tokens"])
        full_step = median([(await server.run(1, step_tokens, 1)).seconds for _ in range(5)])
        running = await server.start_streams(4, 128)
        [arrival] = await run_jobs(server.target, server.jobs(1, 4000, 1))
        streams = await running
        assert all(stream.ended_at > arrival.ended_at for stream in streams)
        sharing = await run_jobs(server.target, server.jobs(4, 16, 1, prefix_len=2000), concurrency=1)
    stall = longest_wait(streams) / full_step
    cold, *warm = (stream.chunk_times[0] - stream.started_at for stream in sharing)
    return {
        "The longest wait of 4 streams while a prompt of 4,000 tokens arrives. One run": f"{stall:.1f} full steps",
        "Time to first token after a prefix of 2,000 tokens: cached; not": f"{median(warm):.3f} s; {cold:.1f} s",
    }


def start_up(setup: Setup) -> Rows:
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(1 + setup.rounds):
            seconds, server = timed(ServerProcess, setup.model, setup.flags, {"JAXSERVE_CACHE_DIR": cache})
            server.close()
            times.append(seconds)
    cold, *warm = times
    return {"From the command to serving, without the download: warm; cold": f"{median(warm):.1f} s; {cold:.0f} s"}


async def scaling(setup: Setup) -> Rows:
    async with serving(setup, "--max-model-len=800", "--kv-cache-memory-bytes=200M") as server:
        small = (await server.run(3, 16, 64, concurrency=1)).itl_seconds
        few = await server.run(40, 32, 4)
        many = await server.run(400, 32, 4)
        held = sum(process.memory_full_info().pss for process in server.processes)
        beyond = (held - int(server.info["weight_bytes"]) - int(server.info["pool_bytes"])) / MIB / 1024
    async with serving(setup) as server:
        large = (await server.run(3, 16, 64, concurrency=1)).itl_seconds
        short = await server.run(1, 800, 4)
        long = await server.run(1, 8000, 4)
    assert small and large
    steps = f"{1e3 * small.p50:.1f} ms; {1e3 * large.p50:.1f} ms"
    return {
        "40, then 400 of (32, 4). One run": f"{few.seconds:.1f} s; {many.seconds:.1f} s",
        "The server's memory after those, beyond its weights and a 200 MiB pool": f"{beyond:.1f} GiB",
        "(800, 4), then (8,000, 4). One run": f"{short.seconds:.1f} s; {long.seconds:.1f} s",
        "A short request's step, then the same at ten times the context limit and the pool": steps,
    }
