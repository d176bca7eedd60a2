"""Sends jobs to a server or to an engine in this process, at a fixed concurrency or at set times."""

import asyncio
import math
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, count
from typing import TYPE_CHECKING

from prometheus_client import generate_latest

from jaxserve.api.metrics import build_registry
from jaxserve.bench.routes import COMPLETIONS, Json, Route
from jaxserve.bench.server_process import Metrics
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job
from jaxserve.engine.async_engine import AsyncLLMEngine
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, RequestFailedError
from jaxserve.sampling_params import RequestOutputKind, SamplingParams

if TYPE_CHECKING:
    from jaxserve.bench.client import Address

FULL_AND_GREEDY: Json = {"temperature": 0, "ignore_eos": True}


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a benchmark drives."""

    model: str
    root: str | None = None
    """The checkpoint behind that name, if the server says."""
    send: Callable[[Job], Awaitable[Stream]]
    metrics: Callable[[], Awaitable[Metrics | None]]
    """None from a server that has neither ours nor vLLM's."""
    is_local: bool


def arrival_times(rates: Sequence[float], *, burstiness: float = 1.0, seed: int = 0) -> list[float]:
    """Seconds from the start, for a request at each rate. Gaps follow a gamma distribution, which is Poisson's at 1.

    They are scaled to add up to what the rates imply, so that a short run offers the load that it states.
    """
    draws = random.Random(seed)
    gaps = [(1 if burstiness == math.inf else draws.gammavariate(burstiness, 1 / burstiness)) / rate for rate in rates]
    scale = sum(1 / rate for rate in rates) / (sum(gaps) or 1)
    return [scale * seconds for seconds in accumulate(gaps)]


async def run_jobs(
    target: Target, jobs: list[Job], *, concurrency: int | None = None, arrivals: Sequence[float] | None = None
) -> list[Stream]:
    """A stream for each request, in order. A conversation keeps its place among `concurrency` until it ends."""
    places, start = asyncio.Semaphore(concurrency or len(jobs)), time.monotonic()

    async def run(job: Job, due: float) -> list[Stream]:
        await asyncio.sleep(due - time.monotonic())
        async with places:
            streams = [await target.send(job)]
            while job.later_turns and not streams[-1].problem:
                job = job.after("".join(streams[-1].texts))
                streams.append(await target.send(job))
        streams[0].waited = max(streams[0].started_at - due, 0)
        unsent = (Stream(error="An earlier turn failed.", ended_at=time.monotonic()) for _ in job.later_turns)
        return [*streams, *unsent]

    times = arrivals or [0.0] * len(jobs)
    runs = [run(job, start + seconds) for job, seconds in zip(jobs, times, strict=True)]
    return list(chain.from_iterable(await asyncio.gather(*runs)))


def engine_target(engine: AsyncLLMEngine) -> Target:
    front = engine._front
    registry = build_registry(front, front.args.model)

    async def send(job: Job) -> Stream:
        stream = Stream()
        params = SamplingParams(
            temperature=0, ignore_eos=True, max_tokens=job.output_tokens, output_kind=RequestOutputKind.DELTA
        )
        try:
            async for output in engine.generate(job.prompt, params, uuid.uuid4().hex):
                stream.chunk_times.append(time.monotonic())
                stream.prompt_tokens, stream.cached_tokens = len(output.prompt_token_ids), output.num_cached_tokens
                stream.output_tokens += len(output.outputs[0].token_ids)
        except (InvalidRequestError, RequestFailedError, EngineUnavailableError) as error:
            stream.error = str(error)
        stream.ended_at = time.monotonic()
        return stream

    async def metrics() -> Metrics:
        return Metrics(generate_latest(registry).decode())

    return Target(model=front.args.model, send=send, metrics=metrics, is_local=True)


def server_target(
    url: str, *, model: str | None = None, api_key: str | None = None, fields: Json | None = None
) -> AbstractAsyncContextManager[Target]:
    """Greedy completions that run to their full length. `fields` go in every request."""
    from jaxserve.bench.client import Address  # A machine that runs only the engine need not have aiohttp.

    return connect(Address(url, api_key), model=model, fields=FULL_AND_GREEDY | (fields or {}))


@asynccontextmanager
async def connect(
    address: "Address",
    *,
    model: str | None = None,
    route: Route = COMPLETIONS,
    fields: Json = FULL_AND_GREEDY,
    id_prefix: str | None = None,
) -> AsyncIterator[Target]:
    """Any OpenAI-compatible server. `model` defaults to the first that it lists."""
    from jaxserve.bench import client

    async with address.open() as session:
        card, numbers = await client.model_card(session, address, model), count()

        async def send(job: Job) -> Stream:
            body = {"model": job.model or card["id"]} | route.body(job) | fields
            headers = {"X-Request-Id": f"{id_prefix}{next(numbers)}"} if id_prefix else None
            url = address.base + route.path
            stream = await client.send(session, url, body, route, headers=headers, explain=address.explain)
            if route.generates and not stream.output_tokens:  # The server reports no usage.
                stream.output_tokens = len(stream.chunk_times)
            return stream

        async def metrics() -> Metrics | None:
            try:
                async with await client.request(session, "GET", f"{address.base}/metrics") as response:
                    text = await response.text(errors="replace")
                return Metrics(text) if "vllm:" in text else None
            except client.FAILURES:
                return None

        yield Target(model=card["id"], root=card.get("root"), send=send, metrics=metrics, is_local=address.is_local)
