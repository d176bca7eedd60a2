"""Sends jobs to a server or to an engine in this process, at a fixed concurrency or with Poisson arrivals."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import generate_latest

from jaxserve.api.metrics import build_registry
from jaxserve.bench.server_process import Metrics
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job
from jaxserve.engine.async_engine import AsyncLLMEngine
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, RequestFailedError, StartupError
from jaxserve.sampling_params import RequestOutputKind, SamplingParams


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a benchmark drives. Every job is greedy, and runs to its full length."""

    model: str
    send: Callable[[Job], Awaitable[Stream]]
    metrics: Callable[[], Awaitable[Metrics | None]]
    """None from a server that is not jaxserve."""
    is_local: bool


async def run_jobs(
    target: Target, jobs: list[Job], *, concurrency: int | None = None, rate: float | None = None
) -> list[Stream]:
    """With a `rate`, a request's clock starts when it is due, even if it then waits for one of `concurrency` turns."""
    turns, gaps = asyncio.Semaphore(concurrency or len(jobs)), random.Random(0)

    async def run(job: Job, due: float) -> Stream:
        await asyncio.sleep(due - time.monotonic())
        async with turns:
            stream = await target.send(job)
        if rate:
            stream.started_at = min(due, stream.started_at)
        return stream

    due, runs = time.monotonic(), []
    for job in jobs:
        runs.append(run(job, due))
        due += gaps.expovariate(rate) if rate else 0
    return await asyncio.gather(*runs)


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


@asynccontextmanager
async def server_target(
    url: str, *, model: str | None = None, api_key: str | None = None, fields: dict[str, Any] | None = None
) -> AsyncIterator[Target]:
    """Any OpenAI-compatible server. `model` defaults to the first that it lists, and `fields` go in every request."""
    import aiohttp  # A machine that runs only the engine need not have it.

    from jaxserve.bench.client import open_session, stream_completion

    url = url.rstrip("/").removesuffix("/v1")
    async with open_session(api_key) as session:
        try:
            async with session.get(f"{url}/v1/models", raise_for_status=model is None) as response:
                name = model or (await response.json(content_type=None))["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            advice = "Check that the server is running, and check --base-url and --api-key."
            raise StartupError(f"{url}/v1/models did not list a model: {error}. {advice}") from None

        async def send(job: Job) -> Stream:
            body: dict[str, Any] = {"model": name, "prompt": job.prompt, "max_tokens": job.output_tokens}
            return await stream_completion(session, url, body | {"temperature": 0, "ignore_eos": True} | (fields or {}))

        async def metrics() -> Metrics | None:
            try:
                async with session.get(f"{url}/metrics") as response:
                    text = await response.text(errors="replace")
            except (aiohttp.ClientError, TimeoutError):
                return None
            return Metrics(text) if "jaxserve:core_info" in text else None

        is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1", "0.0.0.0")
        yield Target(model=name, send=send, metrics=metrics, is_local=is_local)
