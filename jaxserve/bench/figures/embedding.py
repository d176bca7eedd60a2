"""An embedder over HTTP, beside sentence-transformers and ONNX Runtime."""

import asyncio
import sys
import time
from collections import defaultdict
from dataclasses import replace
from statistics import median

import numpy as np

from jaxserve.bench.embedding import NUM_PASSAGES, embed_over_http, mixed_passages
from jaxserve.bench.figures import embedding_peers
from jaxserve.bench.figures.embedding_peers import EMBEDDER
from jaxserve.bench.figures.harness import MODEL, Rows, Setup, serving, timed

_FEWER = 500
PEERS = {"sentence-transformers": embedding_peers.sentence_transformers, "ONNX Runtime": embedding_peers.onnx_runtime}


async def embeddings(setup: Setup) -> Rows:
    """Everyone starts from text, ends with vectors in this process, and works in float32."""
    if setup.model != MODEL:
        raise SystemExit(f"The figure embeddings is for {EMBEDDER}. For another model, run jaxserve bench embed.")
    embedding_peers.check_installed()
    passages = mixed_passages(NUM_PASSAGES)
    settings = {name: embedding_peers.fastest_setting(peer, passages) for name, peer in PEERS.items()}
    print(f"The peers are fastest with {settings}.", file=sys.stderr)
    rates, differences = defaultdict(list), []
    async with serving(replace(setup, model=EMBEDDER), "--no-standby-core") as server:

        async def run(texts: list[str], batch_size: int, concurrency: int) -> tuple[float, np.ndarray, int]:
            started = time.monotonic()
            result = await embed_over_http(
                server.process.url, EMBEDDER, texts, batch_size=batch_size, concurrency=concurrency
            )
            return len(texts) / (time.monotonic() - started), *result

        await run(passages[:64], 64, 1)
        for _ in range(setup.rounds):
            rate, ours, tokens = await run(passages, len(passages), 1)
            rates["jaxserve"].append(rate)
            for name, peer in PEERS.items():
                seconds, theirs = await asyncio.to_thread(timed, peer, passages, settings[name])
                rates[name].append(len(passages) / seconds)
                differences.append(np.abs(ours - theirs).max())
        in_batches, *_ = await run(passages[:_FEWER], 32, 4)
        one_by_one, *_ = await run(passages[:_FEWER], 1, 64)
    rate = median(rates.pop("jaxserve"))
    peers = "".join(f"; {name} {median(own):,.0f}; ratio {rate / median(own):.2f}" for name, own in rates.items())
    return {
        f"all-MiniLM-L6-v2 in float32: {len(passages):,} passages of {tokens:,} tokens, in one call": (
            f"{rate:,.0f} passages/s{peers}"
        ),
        f"{_FEWER} of them in calls of 32, 4 at a time; in calls of 1, 64 at a time. One run": (
            f"{in_batches:,.0f}; {one_by_one:,.0f} passages/s"
        ),
        "The largest difference from either peer's embeddings": f"{max(differences):.1e}",
    }
