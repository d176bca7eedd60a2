"""What a second host costs a step, and how long its loss pauses streams. Both hosts are processes of this machine.

python benchmarks/hosts.py MODEL [flags for jaxserve serve]
"""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import time
from statistics import median

import psutil

from jaxserve.bench.load import server_target
from jaxserve.bench.measure import measure
from jaxserve.bench.server_process import ServerProcess
from jaxserve.bench.workloads import random_jobs
from jaxserve.hosts.secret import VARIABLE

ROUNDS = 3
VOCABULARY = 256  # Every model has these ids.


async def step_milliseconds(server: ServerProcess) -> float:
    async with server_target(server.url) as target:
        return 1e3 / (await measure(target, random_jobs(1, 8, 64, vocab_size=VOCABULARY))).output_tokens_per_second


async def pause_seconds(server: ServerProcess, agent: psutil.Process) -> float:
    """From a SIGKILL to the follower to the next token, under 8 short streams."""

    async def wait_for(metric: str, more: int) -> None:
        goal = server.metrics()[metric] + more
        while server.metrics()[metric] < goal:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    await asyncio.sleep(5)  # The standby processes do their imports meanwhile.
    async with server_target(server.url) as target:
        streams = asyncio.create_task(measure(target, random_jobs(8, 8, 128, vocab_size=VOCABULARY)))
        await wait_for("vllm:generation_tokens_total", 64)
        restarted, killed_at = asyncio.create_task(wait_for("jaxserve:core_restarts_total", 1)), time.monotonic()
        await asyncio.sleep(0)
        min(agent.children(), key=psutil.Process.create_time).kill()
        await restarted
        await wait_for("vllm:generation_tokens_total", 1)
        pause = time.monotonic() - killed_at
        assert not (await streams).failed
    return pause


async def main(model: str, *flags: str) -> None:
    os.environ[VARIABLE] = secrets.token_hex(32)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        together = [*flags, "-tp", "2", "--nnodes", "2", "--master-port", str(probe.getsockname()[1])]
    command = [sys.executable, "-m", "jaxserve", "serve", model, *together, "--node-rank", "1"]
    agent = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with ServerProcess(model, together) as group, ServerProcess(model, [*flags, "-tp", "2"]) as alone:
            await asyncio.sleep(5)
            for _ in range(ROUNDS):
                one, two = await step_milliseconds(alone), await step_milliseconds(group)
                print(f"A token of one stream, on two devices: {one:.1f} ms in one process, {two:.1f} ms in two")
            pauses = [await pause_seconds(group, agent) for _ in range(ROUNDS)]
            print(f"A lost host pauses streams for a median of {median(pauses):.1f} s, and at most {max(pauses):.1f} s")
    finally:
        agent.kill()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
