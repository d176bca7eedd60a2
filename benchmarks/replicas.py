"""Measures the figures of docs/replicas.md.

python benchmarks/replicas.py gap [--model MODEL] [--stand-in]
python benchmarks/replicas.py hits [--model MODEL] [--stand-in] [--replicas N]
"""

import argparse
import asyncio
import os
import random
import signal
import time
from itertools import count, pairwise
from statistics import median
from typing import Any
from unittest.mock import patch

from jaxserve import AsyncLLMEngine, EngineArgs
from jaxserve.bench import standin_core
from jaxserve.bench.load import engine_target, run_jobs, server_target
from jaxserve.bench.measure import core_info
from jaxserve.bench.server_process import ServerProcess
from jaxserve.bench.workloads import Job, random_jobs

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 16, 96
PREFIX_TOKENS, PREFIXES_A_REPLICA, REQUESTS_A_PREFIX, CLIENTS_A_REPLICA = 384, 8, 8, 4


async def gap(model: str, replicas: int) -> None:
    """The longest wait of a stream after a SIGKILL to its replica, beside the time that the replayed prefill takes."""
    with ServerProcess(model, [f"--data-parallel-size={replicas}"]) as server:
        async with server_target(server.url) as target:
            vocab_size, gaps = int((await core_info(target))["vocab_size"]), []
            for turn in range(5):
                while server.metrics()["jaxserve:replica_up"] < replicas:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                await asyncio.sleep(8)  # The standby cores do their imports meanwhile.
                before, victim = server.metrics(), server.core_pids[turn % replicas]
                jobs = random_jobs(STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS, vocab_size=vocab_size)
                running, made = asyncio.create_task(run_jobs(target, jobs)), "vllm:generation_tokens_total"
                while server.metrics()[made] - before[made] < STREAMS * OUTPUT_TOKENS / 4:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                os.kill(victim, signal.SIGKILL)
                killed_at, streams, after = time.monotonic(), await running, server.metrics()
                assert all(stream.output_tokens == OUTPUT_TOKENS for stream in streams)
                moved, replayed = (
                    round(after[name] - before[name])
                    for name in ("jaxserve:moved_requests_total", "jaxserve:replayed_tokens_total")
                )
                assert moved, "The kill came too late."
                gaps.append(max(b - a for s in streams for a, b in pairwise(s.chunk_times) if b > killed_at))

                while server.metrics()["jaxserve:replica_up"] < replicas:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                prefill = await target.send(random_jobs(1, replayed // (replicas - 1), 1, vocab_size=vocab_size)[0])
                print(
                    f"{moved} streams moved, with {replayed} tokens. The longest gap was {gaps[-1]:.2f} s, and "
                    f"a prefill of that size takes {prefill.ended_at - prefill.started_at:.2f} s.",
                    flush=True,
                )
            print(f"Median {median(gaps):.2f} s; {min(gaps):.2f} to {max(gaps):.2f} s")


async def hits(model: str, replicas: int) -> None:
    """Prompts with shared prefixes in random order, where the pools can hold them all together, but not each."""
    pages = (PREFIXES_A_REPLICA + CLIENTS_A_REPLICA) * PREFIX_TOKENS // 16
    args = EngineArgs(
        model,
        data_parallel_size=replicas,
        num_gpu_blocks_override=pages,
        max_model_len=512,
        max_num_seqs=16,
        max_num_batched_tokens=128,
        standby_core=False,
        disable_log_stats=True,
    )
    engine, turns = AsyncLLMEngine(args), count()
    target, router = engine_target(engine), engine._front.replicas.router

    def round_robin(_: Any, loads: dict[int, int]) -> int:
        return next(turns) % len(loads)

    for seed, (name, choose) in enumerate([("Prefix and load", router.choose), ("Round-robin", round_robin)] * 3):
        rng, ids = random.Random(seed), range(100, min(engine._front.info.vocab_size, 30_000))
        prefixes = [rng.choices(ids, k=PREFIX_TOKENS) for _ in range(PREFIXES_A_REPLICA * replicas)]
        jobs = [Job(prefix + rng.choices(ids, k=16), 8) for prefix in prefixes * REQUESTS_A_PREFIX]
        random.Random(seed // 2).shuffle(jobs)
        before = [replica.requests for replica in engine._front.replicas.stats.replicas]
        with patch.object(router, "choose", choose):
            streams = await run_jobs(target, jobs, concurrency=CLIENTS_A_REPLICA * replicas)
        assert not any(stream.error for stream in streams)
        rate = sum(stream.cached_tokens for stream in streams) / sum(stream.prompt_tokens for stream in streams)
        shares = [now.requests - then for now, then in zip(engine._front.replicas.stats.replicas, before, strict=True)]
        print(f"{name}: {rate:.1%} of prompt tokens were cached; requests by replica {shares}", flush=True)
    print(f"The most possible is {(1 - 1 / REQUESTS_A_PREFIX) * PREFIX_TOKENS / (PREFIX_TOKENS + 16):.1%}.")
    engine.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["gap", "hits"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--replicas", type=int, choices=range(2, 9), default=2)
    parser.add_argument("--stand-in", action="store_true", help="Replace the device by one that takes 20 ms a step.")
    parsed = parser.parse_args()
    os.environ.update(standin_core.environment(20) if parsed.stand_in else {})
    asyncio.run({"gap": gap, "hits": hits}[parsed.figure](parsed.model, parsed.replicas))
