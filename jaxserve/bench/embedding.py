"""The embedding benchmark: passages of mixed length, and the ways to send them."""

import asyncio
import base64
import math
import random
import re
from itertools import batched
from typing import Any

import msgspec
import numpy as np
from rich.table import Table

from jaxserve.engine.llm import LLM
from jaxserve.errors import StartupError

NUM_PASSAGES = 2000
_MEDIAN_WORDS, _SPREAD, _FEWEST_WORDS, _MOST_WORDS = 50, 0.8, 3, 400


class EmbeddingReport(msgspec.Struct, kw_only=True):
    model: str
    passages: int
    tokens: int
    seconds: float
    settings: dict[str, Any] = {}

    def table(self) -> Table:
        table = Table("Measure", "Result", title=self.model)
        table.add_row("Passages", f"{self.passages:,}, of {self.tokens:,} tokens, in {self.seconds:.2f} s")
        table.add_row("Passages a second", f"{self.passages / self.seconds:,.1f}")
        table.add_row("Tokens a second", f"{self.tokens / self.seconds:,.0f}")
        return table


def mixed_passages(count: int = NUM_PASSAGES) -> list[str]:
    """Runs of words from Python's own manual, the same every time. Their lengths are log-normal."""
    from pydoc_data.topics import topics

    words = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))
    draws, passages = random.Random(0), []
    for _ in range(count):
        length = round(draws.lognormvariate(math.log(_MEDIAN_WORDS), _SPREAD))
        length = min(max(length, _FEWEST_WORDS), _MOST_WORDS)
        start = draws.randrange(len(words) - length)
        passages.append(" ".join(words[start : start + length]))
    return passages


def embed_with(llm: LLM, passages: list[Any], *, batch_size: int | None = None) -> int:
    """Returns the number of tokens."""
    tokens = 0
    for batch in batched(passages, batch_size or len(passages)):
        for output in llm.embed(batch, use_tqdm=False):
            if output.error:
                raise StartupError(f"A passage could not be embedded. {output.error}")
            tokens += len(output.prompt_token_ids)
    return tokens


async def embed_over_http(
    url: str, model: str, passages: list[Any], *, batch_size: int, concurrency: int, api_key: str | None = None
) -> tuple[np.ndarray, int]:
    """The embeddings from any OpenAI-compatible server, as its client asks for them, and the number of tokens."""
    import aiohttp  # A machine that runs only the engine need not have it.

    from jaxserve.bench.client import open_session

    url = url.rstrip("/").removesuffix("/v1") + "/v1/embeddings"
    turns = asyncio.Semaphore(concurrency)

    async def send(batch: tuple[Any, ...]) -> tuple[list[np.ndarray], int]:
        body = {"model": model, "input": batch, "encoding_format": "base64"}
        async with turns, session.post(url, json=body) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
            reply = msgspec.json.decode(await response.read())
        vectors = [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]]
        return vectors, reply["usage"]["prompt_tokens"]

    try:
        async with open_session(api_key) as session:
            replies = await asyncio.gather(*map(send, batched(passages, batch_size)))
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise StartupError(f"{url} did not embed the passages: {error}") from error
    return np.stack([vector for vectors, _ in replies for vector in vectors]), sum(tokens for _, tokens in replies)
