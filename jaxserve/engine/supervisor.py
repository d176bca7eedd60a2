"""Keeps a working core under one replica's requests. All of it runs on the engine's thread.

serve ──a fault──▶ peers take whom they can ──▶ blame, report ──▶ reset or replace ──▶ trials ──▶ replay ──▶ serve
"""

import asyncio
import contextlib
import logging
import math
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from jaxserve.config import EngineArgs
from jaxserve.engine import incidents
from jaxserve.engine.blame import REFUSAL_SECONDS, TRIAL_TOKENS, Blame
from jaxserve.engine.custody import Scene
from jaxserve.engine.incidents import Incident
from jaxserve.engine.journal import Journal
from jaxserve.engine.launcher import Launcher, Recipe
from jaxserve.engine.placement import Placement
from jaxserve.engine.request import Request
from jaxserve.engine.stats import Stats
from jaxserve.engine.step_budget import SMALLEST, StepBudget
from jaxserve.engine.watchdog import TICK_SECONDS, Watchdog
from jaxserve.errors import EngineUnavailableError, RequestFailedError
from jaxserve.messages import (
    Abort,
    Add,
    Alive,
    CoreInfo,
    Fault,
    Pace,
    SequenceFailed,
    StepFinished,
    StepStarted,
    ToCore,
    Vocabulary,
)
from jaxserve.tracing import Trace

logger = logging.getLogger(__name__)

_SHORTEST_IDLE_LIMIT = 2.0
_TRIE_SECONDS_PER_TOKEN = 2e-5
_REVIVAL_SECONDS = 60


class Peers(Protocol):
    """The set of replicas, as one of them sees it."""

    stats: Stats
    trace: Trace
    recipe: Recipe

    def request_finished(self, request: Request) -> None: ...
    def core_failed(self, supervisor: "Supervisor", scene: Scene) -> None: ...
    def core_is_idle(self, supervisor: "Supervisor") -> None: ...
    def resettle(self) -> None: ...


class Supervisor:
    def __init__(self, args: EngineArgs, number: int, placement: Placement, peers: Peers) -> None:
        self.number, self.stats, self.own_stats = number, peers.stats, peers.stats.replicas[number]
        self._args, self._peers, self._watchdog = args, peers, Watchdog(args.step_timeout)
        self.blame = Blame(innocent_first=args.data_parallel_size > 1)
        self.journal = Journal(
            self.stats, send=self._send, on_finished=peers.request_finished, counts_hits=args.enable_prefix_caching
        )
        self.launcher = Launcher(peers.recipe, placement, self._watchdog)
        self.is_open_to_all = False
        """Whether it has a core, and no trials to run."""
        self.is_stranded = False
        """Whether the last attempt to start a core failed."""
        self.failure: EngineUnavailableError | None = None
        """Set while no core will start."""
        self.vocabulary: Vocabulary | None = None
        self.is_asleep = False
        self._errands: deque[tuple[Callable[[], Awaitable[Any]], asyncio.Future[Any]]] = deque()
        self._is_needed = asyncio.Event()
        self._is_serving = False
        self._recovering_since: float | None = None
        self._incidents_in_a_row = 0
        self._budget = StepBudget(0)
        self._has_sent_vocabulary = False

    @property
    def is_healthy(self) -> bool:
        """Steps are finishing, or there is nothing to do, or recovery is taking no longer than it should."""
        since = self._recovering_since
        in_good_time = since is None or time.monotonic() - since < max(30, 3 * self.launcher.start_seconds)
        return self.failure is None and in_good_time

    @property
    def load(self) -> tuple[int, int]:
        """The sequences that are running, and those that wait, whether in the core or for one."""
        live = self.journal.num_unfinished
        running = min(self.own_stats.num_running, live)
        return running, live - running

    def queue(self, *, for_seconds: float = -math.inf) -> list[Request]:
        """Those in the core that no step has touched. Time counts only while steps run, since a hang may be theirs."""
        in_flight = set(self.journal.owners([i for step in self._watchdog.in_flight for i in step.ids]))
        deadline = self._watchdog.step_began_at - for_seconds
        requests = self.journal.requests if self.is_open_to_all else ()
        return [r for r in requests if r.num_cached_tokens is None and r.arrived_at < deadline and r not in in_flight]

    def add(self, request: Request) -> None:
        request.may_draft &= not self.blame.distrusts_drafts(request)
        self.journal.open(request)
        if self.is_open_to_all:
            self.journal.submit(request)

    def try_again(self) -> None:
        """After a `failure`, make another round of attempts."""
        self._is_needed.set()

    def abort(self, request: Request) -> None:
        self.journal.abort(request)
        self._feed()

    async def interrupt[T](self, errand: Callable[[], Awaitable[T]]) -> T:
        """Between steps, take every sequence off the core, run an errand that resets or replaces it, and replay."""
        if self.failure:
            raise EngineUnavailableError(*self.failure.args)
        self._errands.append((errand, outcome := asyncio.get_running_loop().create_future()))
        self._send(Abort(ids=[]))  # An idle core answers at once.
        return await asyncio.shield(outcome)

    def fail_everyone(self, error: EngineUnavailableError) -> None:
        self.failure = error
        while self._errands:
            if not (outcome := self._errands.popleft()[1]).done():
                outcome.set_exception(EngineUnavailableError(*error.args))
        for request in list(self.journal.requests):
            self.journal.fail(request, EngineUnavailableError(*error.args))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await self.launcher.bury_dead_standby()
            silence, core = self._watchdog.tick(), self.launcher.core
            # An idle core speaks only now and then, however short a step's limit is.
            limit = max(self._watchdog.step_limit, 0 if self._watchdog.in_flight else _SHORTEST_IDLE_LIMIT)
            # Beside a trainer, a step may wait long for the device, and nothing could replace a stuck thread anyway.
            is_watched = self._args.step_timeout or not self._peers.recipe.in_process
            if core and is_watched and silence > limit:
                if core.is_stopped:
                    core.condemn("stopped")
                elif silence > (self.launcher.silence_limit or 0):
                    core.condemn("hang")

    async def run(self, info: CoreInfo) -> None:
        """Serve with the core that has just started, and with all its successors."""
        self._budget, self.journal.short_context = StepBudget(info.max_num_batched_tokens), info.short_context
        while True:
            serving_since = time.monotonic()
            try:
                incident = await self._serve()
            except Exception:
                survives = self._peers.recipe.in_process
                incident = Incident(cause="front_error", details=traceback.format_exc(), core_survived=survives)
            self._is_serving = self.is_open_to_all = False
            self._recovering_since = self._recovering_since or time.monotonic()
            self._incidents_in_a_row = 1 + self._incidents_in_a_row * (time.monotonic() - serving_since < 5)
            scene = self._clear_the_scene(incident)
            self._peers.core_failed(self, scene)
            if not incident:
                cause, details = await self.launcher.bury(grace=0.5)
                incident = Incident(cause=cause, details=details)
            self._investigate(incident, scene)
            if self._incidents_in_a_row > 3:
                await asyncio.sleep(min(0.1 * (self._incidents_in_a_row - 3), 2))
            if not (incident.core_survived and await self.launcher.reset(asleep=self.is_asleep)):
                await self._replace_core()

    async def _serve(self) -> Incident | None:
        """Until the core reports a fault. None means that it is dead, or condemned."""
        self._is_serving, self._has_sent_vocabulary, was_idle = True, False, False
        self._feed()
        while self.launcher.core and (message := await self.launcher.core.receive()):
            is_idle = isinstance(message, Alive) and not self.journal.core_has_work
            if is_idle and was_idle:
                self._send_vocabulary()
            was_idle = is_idle
            match message:
                case StepStarted():
                    self._watchdog.step_started(message)
                case StepFinished():
                    self.stats.count_step(self.own_stats, self._watchdog.step_finished(), message)
                    with self._peers.trace.span("detokenise"):
                        self.journal.record(message)
                    self._is_working()
                case SequenceFailed():
                    self.journal.fail_sequence(message.id, message.reason)
                case Alive() if is_idle:
                    self._watchdog.saw_progress()
                    self.own_stats.num_running = self.own_stats.pages_in_use = 0
                    self._is_working()
                    self._peers.core_is_idle(self)
                case Alive(awaits_grammars=True):
                    self._watchdog.saw_progress()
                case Fault():
                    survived = message.cause != "device_error"  # A CUDA error poisons its process for good.
                    return Incident(cause=message.cause, details=message.traceback, core_survived=survived)
            while self._errands and (self.is_open_to_all or self.is_asleep):
                await self._run_errand()
            self._feed()
        return None

    async def _run_errand(self) -> None:
        (errand, outcome), self._is_serving, self.is_open_to_all = self._errands[0], False, False
        self._forget_core()
        try:
            result = await errand()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)
        self._errands.popleft()
        if not self.launcher.core:
            await self._replace_core()
        self._is_serving, self._has_sent_vocabulary = True, False

    def _is_working(self) -> None:
        self._recovering_since = None
        if self.is_open_to_all and self._budget.grow_if_calm():
            self._send(Pace(overlap=self._args.async_scheduling, step_budget=self._budget.tokens))
        if self._args.standby_core:  # Not sooner, because its imports would slow the recovery down.
            self.launcher.prepare_standby()

    def _feed(self) -> None:
        """After a fault, give the core the next trial, or, once there are none left, everyone."""
        while self._is_serving and not (self.is_open_to_all or self.is_asleep or self.journal.core_has_work):
            trial = self.blame.next_trial()
            self.is_open_to_all = not trial
            self._send(Pace(overlap=self._args.async_scheduling and not trial, step_budget=self._budget.tokens))
            for request in trial or list(self.journal.requests):
                self.journal.submit(request, more_tokens=TRIAL_TOKENS if trial else None)
            if not trial:
                self._peers.resettle()

    def _clear_the_scene(self, incident: Incident | None) -> Scene:
        assert self.launcher.core
        steps, cause = list(self._watchdog.in_flight), incident.cause if incident else self.launcher.core.likely_cause
        in_a_step = steps and cause != "scheduler_error"
        scene = Scene(
            cause=cause,
            core_survived=bool(incident and incident.core_survived),
            steps=steps,
            present=self.journal.owners([i for step in steps for i in step.ids] if in_a_step else None),
            in_core=set(filter(None, self.journal.owners())),
        )
        drafting = self.journal.owners([i for step in steps for i in step.drafting_ids])
        self.blame.after_crash_with_drafts(list(filter(None, drafting)), cause)
        self._forget_core()
        return scene

    def _forget_core(self) -> None:
        self.journal.forget_core()
        self._watchdog.watch_new_core()
        self.own_stats.num_running = self.own_stats.pages_in_use = 0

    def _investigate(self, incident: Incident, scene: Scene) -> None:
        self.stats.restarts[incident.cause] += 1
        self.own_stats.restarts += 1
        steps = scene.steps
        largest = max((step.num_tokens for step in steps), default=0)
        # While a smaller step might have fitted, running out of memory is no request's fault.
        could_shrink = incident.cause == "out_of_memory" and largest > SMALLEST
        if could_shrink:
            self._budget.ran_out_of_memory(largest)
        still_here = [request if request in self.journal.requests else None for request in scene.present]
        culprit = self.blame.after_crash(still_here, incident.cause, may_strike=not could_shrink)
        suspects = list(filter(None, scene.present))
        incidents.report(incident, self._args, replica=self.number, steps=steps, suspects=suspects, blamed=culprit)
        if culprit:
            self.stats.blamed_requests += 1
            self._incidents_in_a_row = 0
            if incident.cause == "out_of_memory":
                self._budget.restore()
            problem = f"This request brings the engine's core down even when it runs alone ({incident.summary})."
            self.journal.fail(culprit, RequestFailedError(f"{problem} Retries are refused for {REFUSAL_SECONDS} s."))

    async def _replace_core(self) -> None:
        while True:
            try:
                await self.launcher.replace(self._strand)
                self.failure, self.is_stranded = None, False
                return
            except EngineUnavailableError as error:
                logger.error("%s", error)
                self.failure = error
                self._peers.resettle()
                self.fail_everyone(error)
            # If this was the last replica, a server exits now, and a library tries again when it is next used.
            self._is_needed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REVIVAL_SECONDS if self._args.data_parallel_size > 1 else None):
                    await self._is_needed.wait()

    def _strand(self) -> None:
        self.is_stranded = True
        self._peers.resettle()

    def _send(self, message: ToCore) -> None:
        if self._is_serving and self.launcher.core:
            if isinstance(message, Add) and message.sampling.grammar:
                self._send_vocabulary()
            self.launcher.core.send(message)

    def _send_vocabulary(self) -> None:
        """A core stands still while it builds the trie, so it does that in a lull, unless a grammar comes sooner."""
        if self.vocabulary and not self._has_sent_vocabulary:
            self._has_sent_vocabulary = True
            self._watchdog.excuse(_TRIE_SECONDS_PER_TOKEN * len(self.vocabulary.spellings))
            self._send(self.vocabulary)
