"""What the weights and pages that outlive a core gain and cost."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace
from random import Random
from statistics import median, quantiles
from typing import Any

import psutil

from jaxserve import LLM, SamplingParams
from jaxserve.bench.figures.harness import EVERY_TOKEN, QUIET, Rows, Server, Setup, gaps, longest_wait, serving, timed
from jaxserve.bench.load import run_jobs
from jaxserve.bench.workloads import random_jobs

_KILLS = 50
_STREAMS = 8
_LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


async def _kill_again_and_again(setup: Setup, prompt_length: int) -> str:
    """Each kill comes at a random place in the same eight greedy streams, with a standby ready."""
    pauses, recomputed, places = [], [], Random(0)
    async with serving(setup, fields=EVERY_TOKEN) as server:
        jobs = server.jobs(_STREAMS, prompt_length, 28)
        expected = [stream.texts for stream in await run_jobs(server.target, jobs)]
        for _ in range(_KILLS):
            await server.wait_until_idle()
            names = "vllm:generation_tokens_total", "jaxserve:recomputed_tokens_total", "jaxserve:core_restarts_total"
            generated, before, restarts = [await server.metric(name) for name in names]
            core = psutil.Process(server.process.core_pids[0])
            running = asyncio.create_task(run_jobs(server.target, jobs))
            await server.wait_for(names[0], generated + _STREAMS * places.randint(5, 20))
            core.kill()
            streams = await running
            if ["".join(s.texts) for s in streams] != list(map("".join, expected)):
                raise SystemExit("A stream differs from its run without a kill.")
            await server.wait_for(names[2], restarts + 1)
            pauses.append(longest_wait(streams))
            recomputed.append((await server.metric(names[1]) - before) / _STREAMS)
    if not min(recomputed):
        raise SystemExit("A kill came after the streams had ended.")
    return f"{median(pauses):.2f} s; {max(pauses):.2f} s; {max(recomputed):.0f} tokens"


async def recovery(setup: Setup) -> Rows:
    title = f"{_KILLS} kills under 8 streams of (16, 28): the median pause; the worst; the most recomputed for a stream"
    return {title: await _kill_again_and_again(setup, 16)}


async def recovery_at_size(setup: Setup) -> Rows:
    return {
        "The same for (4,000, 28)": await _kill_again_and_again(setup, 4000),
        "The same for SmolLM2-360M": await _kill_again_and_again(replace(setup, model=_LARGER_MODEL), 16),
    }


def swap(setup: Setup) -> Rows:
    prompts = [Random(seed).choices(range(100, 10_000), k=4000) for seed in range(2)]
    params = SamplingParams(max_tokens=1)
    results = []
    for space in None, 0:
        with LLM(setup.model, **QUIET, max_model_len=4096, num_gpu_blocks_override=256, swap_space=space) as llm:
            turns = [[*prompts[turn % 2], turn] for turn in range(2 + setup.rounds)]
            times = [timed(llm.generate, prompt, params, use_tqdm=False)[0] for prompt in turns]
        results.append(median(times[2:]))
    result = f"{results[0]:.2g} s; {results[1]:.2g} s; ratio {results[1] / results[0]:.0f}"
    return {"Time to first token for 4,000 tokens that were evicted: with the page store; without": result}


def store_cost(setup: Setup) -> Rows:
    """A new store takes its memory from the system as it goes. A full one, here of 64 MiB, writes over old entries."""
    rows = {}
    with ExitStack() as stack:
        engines = [stack.enter_context(LLM(setup.model, **QUIET, swap_space=gib)) for gib in (0, None, 1 / 16)]
        for count, input_len, output_len in (16, 64, 32), (2, 1024, 1):
            params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
            rounds = []
            for number in range(18):
                prompts = [job.prompt for job in random_jobs(count, input_len, output_len)]
                order = engines[number % 3 :] + engines[: number % 3]
                seconds = {llm: _timed_apart(llm, prompts, params) for llm in order}
                rounds.append([1 - seconds[engines[0]] / seconds[llm] for llm in engines[1:]])
            title = f"The speed that the page store costs {count} of ({input_len:,}, {output_len}): growing; full"
            losses = zip(*rounds[3:], strict=True)  # The first rounds warm up, and fill the small store.
            rows[f"{title}. 15 rounds"] = "; ".join(f"{median(each):.1%}" for each in losses)
    return rows


def _timed_apart(llm: LLM, prompts: list[Any], params: SamplingParams) -> float:
    """The last copies are made after the call returns, and must not slow another engine's round."""
    seconds, _ = timed(llm.generate, prompts, params, use_tqdm=False)
    time.sleep(0.05)
    return seconds


async def _gaps_beside_long_prompts(server: Server) -> tuple[list[float], list[float]]:
    """Those of one stream: alone, and while prompts of 2,000 tokens come one after another."""
    calm = gaps(await run_jobs(server.target, server.jobs(1, 16, 400)))
    running = asyncio.create_task(run_jobs(server.target, server.jobs(1, 16, 400)))
    while not running.done():
        await run_jobs(server.target, server.jobs(1, 2000, 2))
    return calm, gaps(running.result())


async def roles(setup: Setup) -> Rows:
    async with serving(setup, "-dp=2", "--replica-roles=prefill,decode", fields=EVERY_TOKEN) as server:
        rounds = [await _gaps_beside_long_prompts(server) for _ in range(setup.rounds)]
    calm, busy = ([1e3 * gap for each in rounds for gap in each[side]] for side in (0, 1))
    result = "; ".join(f"{median(side):.0f} and {quantiles(side, n=100)[-1]:.0f} ms" for side in (calm, busy))
    return {"A stream's median and p99 gap with split roles: calm; while prompts of 2,000 tokens keep coming": result}
