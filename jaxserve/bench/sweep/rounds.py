"""Runs a plan: one server at a time, with the same prompts, in an order that reverses each round."""

import platform
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self

from msgspec import Struct

import jaxserve
from jaxserve.bench.client import Address, allow_many_connections
from jaxserve.bench.load import Target, arrival_times, connect, run_jobs
from jaxserve.bench.measure import core_info
from jaxserve.bench.routes import CHAT, COMPLETIONS
from jaxserve.bench.serve.results import seconds_of
from jaxserve.bench.stream import Stream
from jaxserve.bench.sweep.plan import Plan
from jaxserve.bench.sweep.servers import Server, check_servers
from jaxserve.bench.workloads import Job
from jaxserve.errors import StartupError

TIMES = "ttft", "tpot", "e2el"
_FEWEST_WARM_UPS = 8


class Sample(Struct, frozen=True, kw_only=True):
    """One server, at one load, in one round."""

    server: str
    load: float
    round: int
    seconds: float
    client_cpu_seconds: float
    errors: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    asked_tokens: int
    milliseconds: dict[str, list[float]]
    """Each kind of time, for every request that completed."""

    @classmethod
    def of(cls, server: str, load: float, round: int, jobs: list[Job], streams: list[Stream], cpu: float) -> Self:
        asked = [job.output_tokens for job in jobs for _ in range(1 + len(job.later_turns))]
        done = [stream for stream in streams if not stream.problem]
        return cls(
            server=server,
            load=load,
            round=round,
            seconds=max(s.ended_at for s in streams) - min(s.started_at for s in streams),
            client_cpu_seconds=cpu,
            errors=dict(Counter(stream.problem for stream in streams if stream.problem)),
            prompt_tokens=sum(stream.prompt_tokens for stream in done),
            cached_tokens=sum(stream.cached_tokens for stream in done),
            output_tokens=sum(stream.output_tokens for stream in done),
            asked_tokens=sum(tokens for tokens, stream in zip(asked, streams, strict=True) if not stream.problem),
            milliseconds={kind: [1e3 * seconds for seconds in seconds_of(kind, done)] for kind in TIMES},
        )


class Results(Struct, kw_only=True):
    """It holds no address, command or key, so that it can be sent to anyone."""

    format: str = "jaxserve-sweep"
    version: int = 1
    jaxserve_version: str = jaxserve.__version__
    client_machine: str = f"{platform.system()} on {platform.machine()}"
    date: datetime
    plan: Plan
    servers: dict[str, str]
    """What each serves, by its name."""
    samples: list[Sample]


async def sweep(servers: Sequence[Server], plan: Plan) -> Results:
    check_servers(servers)
    allow_many_connections()
    for server in servers:
        if server.url:  # A wrong key shows now, and not after another server's turn.
            async with _turn(server, plan, [Job("Hello", 4)]):
                pass
    results = Results(date=datetime.now(UTC), plan=plan, servers={server.name: "" for server in servers}, samples=[])
    async with AsyncExitStack() as stack:
        address = await stack.enter_async_context(servers[0].up()) if len(servers) == 1 else None
        for number in range(1, plan.rounds + 1):
            runs = {load: plan.jobs(plan.requests(load)) for load in plan.loads}
            for server in servers if number % 2 else reversed(servers):
                await _take_turn(server, address, number, runs, results)
    return results


async def _take_turn(
    server: Server, address: Address | None, number: int, runs: dict[float, list[Job]], results: Results
) -> None:
    plan, samples = results.plan, []
    widest = int(plan.loads[-1]) if plan.unit == "streams" else 0
    try:
        async with _turn(server, plan, plan.jobs(max(widest, _FEWEST_WARM_UPS)), address) as target:
            device = (await core_info(target)).get("device")
            results.servers[server.name] = f"{target.model} on {device}" if device else target.model
            for load, jobs in runs.items():
                cpu = time.process_time()
                streams = await _run(target, plan, load, jobs, seed=number)
                samples.append(Sample.of(server.name, load, number, jobs, streams, time.process_time() - cpu))
    except StartupError as error:
        if number == 1:
            raise
        print(error)  # The earlier rounds are kept, and this one's requests count as failed.
        for load, jobs in runs.items():
            lost = [Stream(started_at=0, error="The server did not come up.")] * plan.requests(load)
            samples.append(Sample.of(server.name, load, number, jobs, lost, 0))
    results.samples += samples
    rates = ", ".join(f"{sample.output_tokens / (sample.seconds or 1):,.0f}" for sample in samples)
    print(f"Round {number} of {plan.rounds}, {server.name}: {rates} tokens a second")


@asynccontextmanager
async def _turn(
    server: Server, plan: Plan, warm_ups: list[Job], address: Address | None = None
) -> AsyncIterator[Target]:
    """`address` is that of a server which has no other to make way for, and stays up."""
    async with AsyncExitStack() as stack:
        try:
            address = address or await stack.enter_async_context(server.up())
            route = CHAT if plan.chat else COMPLETIONS
            target = await stack.enter_async_context(connect(address, model=server.model, route=route))
            streams = await run_jobs(target, warm_ups)
            if all(stream.problem for stream in streams):
                raise StartupError(f"It answered no request. {streams[0].problem}")
        except StartupError as error:
            raise StartupError(f"{server.name} cannot be measured. {error}") from None

        async def send(job: Job) -> Stream:
            stream = await target.send(job)
            if stream.error and not stream.status:  # Such an error names the host.
                stream.error = "The connection failed."
            return stream

        yield replace(target, send=send)


async def _run(target: Target, plan: Plan, load: float, jobs: list[Job], *, seed: int) -> list[Stream]:
    if plan.unit == "streams":
        return await run_jobs(target, jobs, concurrency=int(load))
    arrivals = arrival_times([load / (1 + len(job.later_turns)) for job in jobs], seed=seed)
    return await run_jobs(target, jobs, arrivals=arrivals)
