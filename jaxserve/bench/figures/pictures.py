"""A vision model over HTTP, beside transformers. Both start from a JPEG file, and end with one token."""

import asyncio
import base64
import io
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from statistics import median

import aiohttp
import numpy as np
from PIL import Image

from jaxserve.bench.client import open_session
from jaxserve.bench.figures.harness import EVERY_TOKEN, MODEL, Rows, Server, Setup, longest_wait, serving, timed

SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = "Describe this picture."
_PHOTOGRAPH = 1024, 768
_ONE_TILE, _FIVE_TILES = 512, 1024
"""The longest edge that the processor resizes to."""
_BATCH = 4
_PEER_TYPES = "float32", "bfloat16"
_seeds = count()

type _Peer = Callable[[list[bytes], int], int]
"""Takes files and the longest edge. Returns the tokens of a prompt."""


async def pictures(setup: Setup) -> Rows:
    """Every picture is new, so none is in a cache. transformers gets whichever type it is faster in."""
    if setup.model != MODEL:
        raise SystemExit(f"The figure pictures is for {SEER}.")
    peers = {dtype: _transformers(dtype) for dtype in _PEER_TYPES}
    for peer in peers.values():
        peer([_new_photograph()], _ONE_TILE)
    dtype = min(peers, key=lambda dtype: timed(peers[dtype], [_new_photograph()], _ONE_TILE)[0])
    workloads = {"one": (1, _ONE_TILE), "five": (1, _FIVE_TILES), "batch": (_BATCH, _ONE_TILE)}
    seconds = defaultdict(list)
    async with (
        serving(replace(setup, model=SEER), "--no-standby-core", fields=EVERY_TOKEN) as server,
        open_session() as session,
    ):
        await _ask(session, server, _new_photograph(), _ONE_TILE)
        for _ in range(setup.rounds):
            for name, (number, edge) in workloads.items():
                files = [_new_photograph() for _ in range(number)]
                started = time.monotonic()
                ours, *_ = await asyncio.gather(*(_ask(session, server, file, edge) for file in files))
                seconds[name, "ours"].append(time.monotonic() - started)
                taken, theirs = await asyncio.to_thread(timed, peers[dtype], files, edge)
                seconds[name, "theirs"].append(taken)
                if ours != theirs:
                    raise SystemExit(f"Our prompt has {ours} tokens, and that of transformers {theirs}.")
        full_step, wait = await _wait_of_streams(session, server)

    def compared(name: str, show: Callable[[float], str]) -> str:
        ours, theirs = median(seconds[name, "ours"]), median(seconds[name, "theirs"])
        return f"{show(ours)}; transformers in {dtype} {show(theirs)}; ratio {theirs / ours:.2f}"

    return {
        "SmolVLM-256M: time to the first token, for a photograph in one tile": compared("one", "{:.2f} s".format),
        "The same in five tiles": compared("five", "{:.2f} s".format),
        f"{_BATCH} photographs at once, in one tile each": compared(
            "batch", lambda taken: f"{_BATCH / taken:.2f} pictures/s"
        ),
        "The longest wait of 4 streams while five tiles are encoded; a full step of text. One run": (
            f"{wait:.2f} s; {full_step:.2f} s"
        ),
    }


async def _wait_of_streams(session: aiohttp.ClientSession, server: Server) -> tuple[float, float]:
    step_tokens = int(server.info["max_num_batched_tokens"])
    full_step = median([(await server.run(1, step_tokens, 1)).seconds for _ in range(3)])
    streams = await server.start_streams(4, 100)
    await _ask(session, server, _new_photograph(), _FIVE_TILES)
    if streams.done():
        raise SystemExit("The streams ended before the picture did.")
    return full_step, longest_wait(await streams)


async def _ask(session: aiohttp.ClientSession, server: Server, file: bytes, edge: int) -> int:
    picture = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"}}
    body = {
        "model": SEER,
        "messages": [{"role": "user", "content": [picture, {"type": "text", "text": _QUESTION}]}],
        "max_tokens": 1,
        "mm_processor_kwargs": {"size": {"longest_edge": edge}},
    }
    async with session.post(f"{server.process.url}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise SystemExit(await response.text())
        return (await response.json())["usage"]["prompt_tokens"]


def _transformers(dtype: str) -> _Peer:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(SEER, dtype=dtype)
    processor = AutoProcessor.from_pretrained(SEER)
    content = [{"type": "image"}, {"type": "text", "text": _QUESTION}]

    def run(files: list[bytes], edge: int) -> int:
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        images = [[Image.open(io.BytesIO(file))] for file in files]
        inputs = processor(text=[text] * len(files), images=images, size={"longest_edge": edge}, return_tensors="pt")
        model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
        return inputs["input_ids"].shape[1]

    return run


def _new_photograph() -> bytes:
    """Smooth patches of colour, which compress as a photograph does."""
    colours = np.random.default_rng(next(_seeds)).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(_PHOTOGRAPH).save(file, "JPEG", quality=90)
    return file.getvalue()
