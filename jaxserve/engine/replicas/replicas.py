"""The set of replicas, which by default has one: which of them gets a request, and where it goes if that one fails."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

from jaxserve.config import EngineArgs
from jaxserve.config.engine import DECODE, PREFILL
from jaxserve.engine.cores.launcher import Recipe
from jaxserve.engine.cores.placement import place_replicas
from jaxserve.engine.recovery.blame import blamed_before
from jaxserve.engine.recovery.incidents import CoreState
from jaxserve.engine.recovery.supervisor import Phase, Supervisor
from jaxserve.engine.replicas.routing import Router
from jaxserve.engine.replicas.suspects import Suspects
from jaxserve.engine.requests.accounting import count_ended_request
from jaxserve.engine.requests.beam_search import BeamSearch
from jaxserve.engine.requests.request import Request
from jaxserve.engine.stats import ReplicaStats, Stats
from jaxserve.errors import EngineUnavailableError, StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import CoreInfo
from jaxserve.protocol.stores import Stores
from jaxserve.protocol.weights_manifest import is_sealed
from jaxserve.telemetry.tracing import Trace

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 1.0
"""How long a request waits for the replica that was chosen for it, while another is idle."""
_LONGEST_PROMPT_FOR_DECODE = 64
"""A decode replica computes a prompt of up to so many tokens itself, which takes no longer than a hand-over."""


class Replicas:
    """Any thread may read its properties and call `refuses`. The rest runs on the engine's thread."""

    def __init__(self, args: EngineArgs, on_finished: Callable[[Request], None], *, in_process: bool = False) -> None:
        placements = place_replicas(args)
        self.stats, self.trace = Stats([ReplicaStats() for _ in placements]), Trace.begin(args.profile_dir)
        self.recipe = Recipe(
            options=asdict(args), trace_file=self.trace.path, in_process=in_process, stores=Stores.create()
        )
        if args.roles and not self.recipe.stores:
            raise StartupError("replica_roles needs memory that replicas share, which only Linux offers.")
        self.supervisors = [Supervisor(args, number, placement, self) for number, placement in enumerate(placements)]
        self._args, self._on_finished, self._suspects = args, on_finished, Suspects()
        self._held: list[Request] | None = None
        """Those that came while the replicas drain."""
        self._searches: dict[int, BeamSearch] = {}
        """By the serial that a search's request shares with its rounds."""
        self._turn, self._request_ended = asyncio.Lock(), asyncio.Event()

    def __str__(self) -> str:
        return " / ".join(f"{sum(s.load)}{'' if s.is_open else ' (down)'}" for s in self.supervisors)

    @property
    def is_healthy(self) -> bool:
        return any(supervisor.is_healthy for supervisor in self.supervisors)

    @property
    def failure(self) -> EngineUnavailableError | None:
        """Set while no core will start in any replica."""
        failures = [supervisor.failure for supervisor in self.supervisors]
        return failures[0] if all(failures) else None

    @property
    def page_store_bytes(self) -> int:
        stores = self.recipe.stores
        return os.fstat(stores.pages).st_blocks * 512 if stores else 0

    @property
    def weight_store_bytes(self) -> int:
        stores = self.recipe.stores
        return os.fstat(stores.weights).st_size if stores and is_sealed(stores) else 0

    def refuses(self, request: Request) -> bool:
        return any(supervisor.blame.refuses(request) for supervisor in self.supervisors)

    async def start(self, files: ModelFiles) -> CoreInfo:
        """The first downloads, compiles and chooses the sizes. The others find all that done."""
        self.recipe.files = files
        self.recipe.pin(info := await self._start(self.supervisors[0]))
        await _together(map(self._start, self.supervisors[1:]))
        self.router = Router(len(self.supervisors), info, prefix_caching=self._args.enable_prefix_caching)
        return info

    async def run(self, info: CoreInfo) -> None:
        await _together(supervisor.run(info) for supervisor in self.supervisors)

    async def close(self, error: EngineUnavailableError) -> None:
        held, self._held = self._held or [], None
        for request in held:
            self.supervisors[0].journal.open(request)
        for search in list(self._searches.values()):
            search.end("error", error)
            self._close_search(search)
        for supervisor in self.supervisors:
            supervisor.fail_everyone(error)
        await _together(supervisor.launcher.close() for supervisor in self.supervisors)
        if self.recipe.stores:
            stores, self.recipe.stores = self.recipe.stores, None
            stores.close()
        self.trace.end()

    @asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Waits until every request has ended. New ones wait in turn, until the block is left."""
        async with self._turn:
            self._held = []
            try:
                while self._searches or any(supervisor.journal.requests for supervisor in self.supervisors):
                    self._request_ended.clear()
                    await self._request_ended.wait()
                yield
            finally:
                held, self._held = self._held or [], None
                for request in held:
                    self.add(request)

    def add(self, request: Request) -> None:
        if self._held is not None:
            self._held.append(request)
        elif request.length_penalty is not None:
            search = self._searches[request.serial] = BeamSearch(request)
            self._start_round(search)
        else:
            self._place(request)

    def abort(self, request: Request) -> None:
        if search := self._searches.get(request.serial):
            search.end("abort")
            self._close_search(search)
            request = search.round
        if self._held and request in self._held:
            self._held.remove(request)
            self.supervisors[0].journal.open(request)
        for supervisor in self.supervisors:
            supervisor.abort(request)

    def request_finished(self, request: Request) -> None:
        self._suspects.forget(request)
        if search := self._searches.get(request.serial):
            asyncio.get_running_loop().call_soon(self._advance, search)  # A journal is in the middle of a change.
        self._on_finished(request)
        self._request_ended.set()

    def core_failed(self, supervisor: Supervisor, state: CoreState) -> None:
        self.router.forget(supervisor.number)
        others = supervisor.journal.requests.keys() - state.in_core - supervisor.blame.accused
        self._suspects.after_failure(supervisor.number, state, others, num_serving=len(self._serving()))
        self.resettle()

    def core_is_idle(self, supervisor: Supervisor) -> None:
        """Take half of the busiest replica's queue. This is also how one that has come back catches up."""
        alike = [other for other in self._serving() if other.role == supervisor.role]
        busiest = max(alike, key=lambda other: other.load[1], default=supervisor)
        if supervisor.is_open and busiest is not supervisor:
            queue = [r for r in busiest.queue(for_seconds=_PATIENCE_SECONDS) if not self._suspects.knows(r)]
            for request in queue[::2]:
                self._move(request, busiest, [supervisor])

    def hand_over(self, supervisor: Supervisor, request: Request) -> None:
        """The store has this request's prompt. With no decode replica up, a prefill replica finishes it."""
        supervisor.journal.give_up(request)
        request.needs_prefill = False
        self.stats.handed_over_requests += 1
        self._assign(request, self._serving())

    def resettle(self) -> None:
        """Move whoever may leave a replica that is not serving to those that are."""
        for source in self.supervisors:
            targets = self._serving() or (self._not_failed() if source.failure else [])
            if targets and not source.is_open:
                accused, may_leave = source.blame.accused, self._suspects.may_leave
                leaving = [
                    request
                    for request in source.journal.requests
                    if may_leave(request, is_accused=request in accused, is_stranded=source.phase is Phase.STRANDED)
                ]
                if leaving:
                    self._evacuate(leaving, source, targets)

    def _place(self, request: Request) -> None:
        if not (candidates := self._serving() or self._not_failed()):
            for supervisor in (candidates := self.supervisors):
                supervisor.try_again()
        request.needs_prefill = len(request.prompt_token_ids) > _LONGEST_PROMPT_FOR_DECODE
        self._assign(request, candidates)

    def _start_round(self, search: BeamSearch) -> None:
        if self.refuses(search.round):
            search.end("error", blamed_before())
            self._close_search(search)
        else:
            self._place(search.round)

    def _advance(self, search: BeamSearch) -> None:
        if search.request.is_finished:  # It was aborted meanwhile.
            return
        if search.advance():
            self._start_round(search)
        else:
            self._close_search(search)

    def _close_search(self, search: BeamSearch) -> None:
        del self._searches[search.request.serial]
        self.stats.finished.update(choice.finish_reason or "error" for choice in search.request.choices)
        count_ended_request(self.stats, search.request)
        self.request_finished(search.request)

    def _evacuate(self, leaving: list[Request], source: Supervisor, targets: list[Supervisor]) -> None:
        source.blame.dismiss(set(leaving))
        host = min(targets, key=lambda target: target.journal.num_unfinished)
        # A core serves in order of arrival, so those who have not begun step back, to let the streams in first.
        queues = {target: target.queue() for target in targets}
        for request in sorted(leaving, key=lambda request: request.num_cached_tokens is None):
            if request.num_cached_tokens is None:
                _requeue(queues)
            self._move(request, source, [host] if self._suspects.is_suspect(request) else targets)
        _requeue(queues)
        logger.warning("Replica %d is down, and %d of its requests have moved to others.", source.number, len(leaving))

    def _move(self, request: Request, source: Supervisor, targets: list[Supervisor]) -> None:
        source.journal.give_up(request)
        self._suspects.moved(request)
        self.stats.moved_requests += 1
        self._assign(request, targets)

    def _assign(self, request: Request, candidates: list[Supervisor]) -> None:
        chosen = self.supervisors[0]
        if len(self.supervisors) > 1:
            role = PREFILL if request.needs_prefill and not request.progress else DECODE
            candidates = [supervisor for supervisor in candidates if supervisor.role == role] or candidates
            loads = {supervisor.number: supervisor.journal.num_unfinished for supervisor in candidates}
            chosen = self.supervisors[self.router.choose(request, loads)]
        chosen.own_stats.requests += 1
        chosen.add(request)

    def _serving(self) -> list[Supervisor]:
        return [supervisor for supervisor in self.supervisors if supervisor.is_open]

    def _not_failed(self) -> list[Supervisor]:
        return [supervisor for supervisor in self.supervisors if not supervisor.failure]

    async def _start(self, supervisor: Supervisor) -> CoreInfo:
        if len(self.supervisors) == 1:
            return await supervisor.launcher.start()
        name = f"Replica {supervisor.number}, on {supervisor.launcher.placement},"
        try:
            info = await supervisor.launcher.start()
        except StartupError as error:
            raise StartupError(f"{name} did not start. {error}") from error
        logger.info("%s is ready.", name)
        return info


def _requeue(queues: dict[Supervisor, list[Request]]) -> None:
    while queues:
        supervisor, queue = queues.popitem()
        for request in queue:
            supervisor.journal.give_up(request)
            supervisor.add(request)


async def _together(jobs: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Run all of them. The first to raise ends the others, and its error is raised as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
