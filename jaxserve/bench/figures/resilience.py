"""What faults, replicas and a second host cost."""

import os
import random
import secrets
import socket
import subprocess
import sys
import time
from itertools import count
from statistics import median
from typing import Any
from unittest.mock import patch

import psutil

from jaxserve import AsyncLLMEngine, EngineArgs
from jaxserve.bench import standin_core
from jaxserve.bench.client import open_session
from jaxserve.bench.figures.harness import (
    EVERY_TOKEN,
    QUIET,
    Rows,
    Server,
    Setup,
    longest_wait,
    serving,
)
from jaxserve.bench.load import engine_target, run_jobs
from jaxserve.bench.workloads import Job
from jaxserve.protocol.secret import VARIABLE

_PREFIX_TOKENS = 384


async def _pause_after_killing(server: Server, victim: psutil.Process) -> float:
    """The longest wait of 8 short streams. It returns once the next standby is ready."""
    running = await server.start_streams(8, 128)
    victim.kill()
    killed_at = time.monotonic()
    streams = await running
    assert all(stream.output_tokens == 128 and stream.ended_at > killed_at for stream in streams)
    await server.wait_for("jaxserve:replica_up", len(server.process.core_pids))
    await server.wait_until_idle()
    return longest_wait(streams)


async def replica_loss(setup: Setup) -> Rows:
    pauses = []
    async with serving(setup, "--data-parallel-size=2", fields=EVERY_TOKEN) as server:
        for turn in range(5):
            pauses.append(await _pause_after_killing(server, psutil.Process(server.process.core_pids[turn % 2])))
    result = f"{median(pauses):.2g} s, from {min(pauses):.2g} to {max(pauses):.2g} s"
    return {"The pause of 8 short streams when one of two replicas is killed; five kills": result}


async def huge_prompt(setup: Setup) -> Rows:
    body = {"prompt": "the river runs " * 550_000, "truncate_prompt_tokens": 4}
    async with serving(setup, fields=EVERY_TOKEN) as server, open_session() as session:
        running = await server.start_streams(1, 600)
        started = time.monotonic()
        async with session.post(f"{server.process.url}/v1/completions", json=body, raise_for_status=True):
            seconds = time.monotonic() - started
        result = f"{seconds:.1f} s; {longest_wait(await running):.2f} s"
    return {"An 8 MB prompt, truncated, beside a stream: its time; the stream's longest wait. One run": result}


async def hosts(setup: Setup) -> Rows:
    secret = {VARIABLE: secrets.token_hex(32)}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["-tp", "2", "--nnodes", "2", "--master-port", str(probe.getsockname()[1])]
    command = [sys.executable, "-m", "jaxserve", "serve", setup.model, *flags, *setup.flags, "--node-rank", "1"]
    agent = psutil.Popen(command, env=os.environ | secret, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    alone_ms, group_ms, pauses = [], [], []
    try:
        async with (
            serving(setup, *flags, environment=secret, fields=EVERY_TOKEN) as group,
            serving(setup, "-tp", "2", fields=EVERY_TOKEN) as alone,
        ):
            for _ in range(setup.rounds):
                alone_ms.append(1e3 / (await alone.run(1, 8, 64)).output_tokens_per_second)
                group_ms.append(1e3 / (await group.run(1, 8, 64)).output_tokens_per_second)
            for _ in range(setup.rounds):
                follower = min(agent.children(), key=psutil.Process.create_time)
                pauses.append(await _pause_after_killing(group, follower))
    finally:
        agent.kill()
    steps = f"{median(alone_ms):.0f} ms; {median(group_ms):.0f} ms"
    return {
        "A token of one stream on two devices: in one process; in two hosts, with gloo on loopback": steps,
        "The pause of 8 short streams when the follower is killed": f"{median(pauses):.1f} s",
    }


async def _hit_rate(engine: AsyncLLMEngine, replicas: int, seed: int) -> float:
    """Eight prefixes for each replica, each sent eight times with 16 tokens of its own, by four clients a replica."""
    rng = random.Random()
    prefixes = [rng.choices(range(100, 300), k=_PREFIX_TOKENS) for _ in range(8 * replicas)]
    jobs = [Job(prefix + rng.choices(range(100, 300), k=16), 8) for prefix in prefixes * 8]
    random.Random(seed).shuffle(jobs)
    streams = await run_jobs(engine_target(engine), jobs, concurrency=4 * replicas)
    assert not any(stream.error for stream in streams)
    return sum(stream.cached_tokens for stream in streams) / sum(stream.prompt_tokens for stream in streams)


async def _routed_and_round_robin(setup: Setup, replicas: int) -> str:
    sizes: dict[str, Any] = {"max_model_len": 512, "max_num_seqs": 16, "max_num_batched_tokens": 128}
    pages = 12 * _PREFIX_TOKENS // 16
    args = EngineArgs(setup.model, data_parallel_size=replicas, num_gpu_blocks_override=pages, **sizes, **QUIET)
    turns = count()

    def round_robin(_: Any, loads: dict[int, int]) -> int:
        return next(turns) % len(loads)

    routed, dealt = [], []
    engine = AsyncLLMEngine(args)
    try:
        for seed in range(setup.rounds):
            routed.append(await _hit_rate(engine, replicas, seed))
            with patch.object(engine._front.replicas.router, "choose", round_robin):
                dealt.append(await _hit_rate(engine, replicas, seed))
    finally:
        engine.shutdown()
    return f"{median(routed):.1%}; {median(dealt):.1%}"


async def routing(setup: Setup) -> Rows:
    rows = {}
    with patch.dict(os.environ, standin_core.environment(20)):
        for replicas in 2, 4:
            title = f"Prompt tokens found cached on {replicas} replicas: routed; round-robin"
            rows[title] = await _routed_and_round_robin(setup, replicas)
    return rows
