"""Injects real faults into a loaded server, and checks that each cost at most the request that caused it."""

import asyncio
import os
import random
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from statistics import median
from typing import cast

import aiohttp
from rich.table import Table

from jaxserve.bench.chaos.faults import STORE_ACTIONS, Action, Fault, FaultFolder
from jaxserve.bench.chaos.leaks import FrontHoldings
from jaxserve.bench.chaos.mixed_load import MixedLoad, Variety
from jaxserve.bench.chaos.model_links import ModelLinks
from jaxserve.bench.client import open_session, stream_completion
from jaxserve.bench.server_process import Metrics, ServerProcess

_SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGSTOP": signal.SIGSTOP}
_IN_CORE: tuple[Action, ...] = "segfault", "hang", "step_error", "scheduler_error", "out_of_memory", "device_error"
# Each of these is one request's own doing, and must cost exactly that request.
_AIMED: dict[str, Action] = {"poison request": "segfault", "NaN": "nan", "request_error": "add_error"}
# The core is killed after each of these.
_ON_FILES = {"files deleted": ModelLinks.delete, "files overwritten": ModelLinks.overwrite}
KINDS = (*_SIGNALS, *_IN_CORE, *_AIMED, *STORE_ACTIONS, *_ON_FILES)
_WARM_UP_FAULTS = 50
"""What the front holds after these is the measure of a leak."""
_PATIENCE_SECONDS = 900


@dataclass
class ChaosResult:
    pauses: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """For each kind of fault, the seconds from each injection until tokens flowed again."""
    restarts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    outcomes: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    holdings: dict[str, FrontHoldings] = field(default_factory=dict)

    def tables(self) -> list[Table]:
        faults = Table("Fault", "Injected", "Restarts", "Median s to resume", "Longest")
        for kind, pauses in sorted(self.pauses.items()):
            faults.add_row(
                kind, str(len(pauses)), str(self.restarts[kind]), f"{median(pauses):.1f}", f"{max(pauses):.1f}"
            )
        holdings = Table("The front", "Child processes", "Descriptors", "MiB")
        for moment, counts in self.holdings.items():
            holdings.add_row(moment, *(f"{count:,.0f}" for count in counts))
        return [faults, holdings, outcome_table(self.outcomes)]


def outcome_table(outcomes: dict[str, int]) -> Table:
    table = Table("Innocent requests", "Count")
    for outcome, description in {
        "identical": "identical to the fault-free run",
        "near-tie": "left it, with every token's logprob verified",
        "hung up": "disconnected on purpose",
        "failed": "failed",
        "corrupt": "with a token lost, repeated or changed",
    }.items():
        table.add_row(description, f"{outcomes.get(outcome, 0):,}")
    return table


async def find_problems(server: ServerProcess, load: MixedLoad) -> list[str]:
    """What must hold once the clients have stopped."""
    await load.judge()
    await asyncio.sleep(1.5)  # For the last disconnects to reach the core, and its report to come back.
    metrics = server.metrics()
    problems = [f"An innocent request failed: {error}" for error in load.errors[:5]]
    problems += ["A stream had a token lost, repeated or changed."] * bool(load.outcomes["corrupt"])
    leftovers = "vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting"
    must_be_zero = *leftovers, "jaxserve:compiles_while_serving_total"
    return problems + [f"{name} is {metrics[name]} on an idle server." for name in must_be_zero if metrics[name]]


async def run_chaos(
    server: ServerProcess,
    folder: FaultFolder,
    links: ModelLinks,
    variety: Variety,
    *,
    faults: int,
    clients: int,
    seed: int,
    on_fault: Callable[[], None],
) -> ChaosResult:
    result = ChaosResult()
    order = random.Random(seed)
    is_running = True
    async with open_session() as session:
        info = server.metrics().labels("jaxserve:core_info")
        load = MixedLoad(session, server.url, info, seed=seed, longest=32, variety=variety)
        await load.record_references()
        injector = _Injector(server, folder, links, session, result)
        possible = _kinds_for(server.metrics())
        rounds = range(0, faults, len(possible))
        kinds = [kind for _ in rounds for kind in order.sample(possible, len(possible))][:faults]

        async def client() -> None:
            while is_running and server.process.poll() is None:
                await load.one_request()

        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        try:
            for number, kind in enumerate(kinds):
                await asyncio.sleep(order.uniform(0, 0.5))  # Some faults land in the last one's trials or replay.
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await injector.inject(kind, number)
                if number + 1 in (_WARM_UP_FAULTS, faults):
                    result.holdings[f"After {number + 1:,} faults"] = FrontHoldings.of(server.process.pid)
                on_fault()
        finally:
            is_running = False
            await asyncio.wait(tasks, timeout=_PATIENCE_SECONDS)
        result.problems += await find_problems(server, load)
    result.outcomes = dict(load.outcomes)
    if len(result.holdings) > 1:
        warm, final = result.holdings.values()
        result.problems += final.leaks_since(warm, replicas=int(info["replicas"]))
    blamed, poisons = server.metrics()["jaxserve:blamed_requests_total"], kinds.count("poison request")
    if blamed != poisons:
        result.problems.append(f"{blamed:.0f} requests were blamed, and {poisons} were poisonous.")
    return result


def _kinds_for(metrics: Metrics) -> list[str]:
    """A server that keeps no pages has no store to damage, and one that keeps no weights needs its files."""
    impossible: list[str] = []
    if not metrics["jaxserve:page_store_bytes"]:
        impossible += STORE_ACTIONS
    if not metrics["jaxserve:weight_store_bytes"]:
        impossible += _ON_FILES
    return [kind for kind in KINDS if kind not in impossible]


@dataclass(frozen=True)
class _Injector:
    server: ServerProcess
    folder: FaultFolder
    links: ModelLinks
    session: aiohttp.ClientSession
    result: ChaosResult

    async def inject(self, kind: str, number: int) -> None:
        await _until(self._metrics, _has_every_core)
        before, started = await self._restarts(), time.monotonic()
        if kind in _AIMED:
            await self._send_culprit(kind, number)
        else:
            self._strike(kind, number)
            await _until(self._restarts, lambda restarts: restarts > before)
        noticed = await self._metrics()
        await _until(
            self._metrics, lambda now: now["vllm:generation_tokens_total"] > noticed["vllm:generation_tokens_total"]
        )
        self.result.pauses[kind].append(time.monotonic() - started)
        self.result.restarts[kind] += round(await self._restarts() - before)
        if kind in _ON_FILES:
            await _until(self._metrics, _has_every_core)
            self.links.restore()

    def _strike(self, kind: str, number: int) -> None:
        if kind in _ON_FILES:
            _ON_FILES[kind](self.links)
        if kind in _SIGNALS or kind in _ON_FILES:
            pids = self.server.core_pids
            os.kill(pids[number % len(pids)], _SIGNALS.get(kind, signal.SIGKILL))
        else:
            self.folder.add(Fault(cast(Action, kind)))

    async def _send_culprit(self, kind: str, number: int) -> None:
        prompt = [1, *map(int, str(number)), 11]
        # Every other one strikes in the middle of its output, where it is harder to find.
        self.folder.add(Fault(_AIMED[kind], prompt=prompt, after_tokens=3 * (number % 2), once=False))
        body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True}
        stream = await stream_completion(self.session, self.server.url, body)
        self.folder.clear()
        if stream.error is None or stream.status != 200:
            self.result.problems.append(f"The request behind a {kind} should have failed, and got: {stream.error}")

    async def _metrics(self) -> Metrics:
        return await asyncio.to_thread(self.server.metrics)

    async def _restarts(self) -> float:
        return (await self._metrics())["jaxserve:core_restarts_total"]


def _has_every_core(metrics: Metrics) -> bool:
    """Tokens flow while a replica is still starting, and a signal to that one would be no fault of a serving core."""
    serving = metrics.by("jaxserve:replica_up", "replica").values()
    return len(serving) == 1 or all(serving)


async def _until[T](read: Callable[[], Awaitable[T]], holds: Callable[[T], bool]) -> None:
    while not holds(await read()):  # noqa: ASYNC110
        await asyncio.sleep(0.15)
