"""Sends a server a great many requests, and checks that it holds no more at the end than after warming up."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import psutil
from rich.table import Table

from jaxserve.bench.chaos.injection import find_problems, outcome_table
from jaxserve.bench.chaos.leaks import private_mib
from jaxserve.bench.chaos.mixed_load import MixedLoad, Variety
from jaxserve.bench.client import open_session
from jaxserve.bench.server_process import ServerProcess

_WARM_UP_SHARE = 0.1
_MEMORY_GROWTH = 0.05


class Holdings(NamedTuple):
    processes: int
    descriptors: int
    front_mib: float
    core_mib: float


@dataclass(frozen=True)
class SoakResult:
    warm: Holdings
    final: Holdings
    outcomes: dict[str, int]
    problems: list[str]

    def tables(self) -> list[Table]:
        table = Table("", "Processes", "Descriptors", "Front, MiB", "Core, MiB")
        for name, holdings in ("After warm-up", self.warm), ("At the end", self.final):
            table.add_row(name, *(f"{value:,.0f}" for value in holdings))
        return [table, outcome_table(self.outcomes)]


async def run_soak(
    server: ServerProcess, variety: Variety, *, requests: int, clients: int, seed: int, on_request: Callable[[], None]
) -> SoakResult:
    async with open_session() as session:
        info = server.metrics().labels("jaxserve:core_info")
        load = MixedLoad(session, server.url, info, seed=seed, longest=16, variety=variety)
        await load.record_references()

        async def send(count: int) -> Holdings:
            turns = iter(range(count))

            async def client() -> None:
                for _ in turns:
                    await load.one_request()
                    on_request()

            await asyncio.gather(*(client() for _ in range(clients)))
            await asyncio.sleep(5)  # The session drops its idle connections meanwhile.
            return _measure(server)

        warm_up = round(requests * _WARM_UP_SHARE)
        warm, final = await send(warm_up), await send(requests - warm_up)
        problems = await find_problems(server, load)
    for name, before, after in zip(Holdings._fields, warm, final, strict=True):
        if after > before * (1 + _MEMORY_GROWTH * name.endswith("mib")):
            problems.append(f"{name} grew from {before:,.0f} to {after:,.0f}.")
    if restarts := server.metrics()["jaxserve:core_restarts_total"]:
        problems.append(f"The core restarted {restarts:.0f} times, although no fault was injected.")
    return SoakResult(warm, final, dict(load.outcomes), problems)


def _measure(server: ServerProcess) -> Holdings:
    front = psutil.Process(server.process.pid)
    family = [front, *front.children(recursive=True)]
    descriptors = sum(process.num_fds() for process in family)
    cores = map(psutil.Process, server.core_pids)
    return Holdings(len(family), descriptors, private_mib(front), sum(map(private_mib, cores)))
