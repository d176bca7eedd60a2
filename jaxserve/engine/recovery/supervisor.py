"""Keeps a working core under one replica's requests. All of it runs on the engine's thread.

serve ──a fault──▶ peers take whom they can ──▶ blame, report ──▶ reset or replace ──▶ trials ──▶ replay ──▶ serve
"""

import asyncio
import contextlib
import enum
import logging
import math
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from jaxserve.config import EngineArgs
from jaxserve.config.engine import PREFILL
from jaxserve.engine.cores.launcher import Launcher, Recipe
from jaxserve.engine.cores.placement import Placement
from jaxserve.engine.cores.watchdog import TICK_SECONDS, Watchdog
from jaxserve.engine.recovery import incidents
from jaxserve.engine.recovery.blame import REFUSAL_SECONDS, TRIAL_TOKENS, Blame
from jaxserve.engine.recovery.incidents import CoreState, Incident
from jaxserve.engine.recovery.step_limit import SMALLEST, StepLimit
from jaxserve.engine.requests.journal import Journal
from jaxserve.engine.requests.request import Request
from jaxserve.engine.stats import Stats
from jaxserve.errors import EngineUnavailableError, RequestFailedError
from jaxserve.protocol.messages import (
    Abort,
    Add,
    Alive,
    Cause,
    CoreInfo,
    Fault,
    Flush,
    Flushed,
    Pace,
    Reset,
    SequenceFailed,
    StepFinished,
    StepStarted,
    ToCore,
    Vocabulary,
)
from jaxserve.telemetry.tracing import Trace

logger = logging.getLogger(__name__)

_SHORTEST_IDLE_LIMIT = 2.0
_TRIE_SECONDS_PER_TOKEN = 2e-5
_REVIVAL_SECONDS = 60
_STEADY_SECONDS = 5
"""A core that fails sooner than this has failed straight after the last one."""
_INCIDENTS_BEFORE_BACKING_OFF = 3


class Phase(enum.Enum):
    DOWN = enum.auto()
    """Its core is being started, reset or replaced."""
    STRANDED = enum.auto()
    """The same, and the last attempt to start one failed."""
    RESTRICTED = enum.auto()
    """Its core runs only the requests that are on trial, or none while it is asleep."""
    OPEN = enum.auto()


class Peers(Protocol):
    """The set of replicas, as one of them sees it."""

    stats: Stats
    trace: Trace
    recipe: Recipe

    def request_finished(self, request: Request) -> None: ...
    def core_failed(self, supervisor: "Supervisor", state: CoreState) -> None: ...
    def core_is_idle(self, supervisor: "Supervisor") -> None: ...
    def hand_over(self, supervisor: "Supervisor", request: Request) -> None: ...
    def resettle(self) -> None: ...


class _Interruption(NamedTuple):
    job: Callable[[], Awaitable[Any]]
    outcome: asyncio.Future[Any]


class Supervisor:
    def __init__(self, args: EngineArgs, number: int, placement: Placement, peers: Peers) -> None:
        self.number = number
        self.role = args.roles[number] if args.roles else None
        self.phase = Phase.DOWN
        self.is_asleep = False
        self.failure: EngineUnavailableError | None = None
        """Set while no core will start."""
        self.vocabulary: Vocabulary | None = None
        self.stats = peers.stats
        self.own_stats = peers.stats.replicas[number]
        self.blame = Blame(innocent_first=args.data_parallel_size > 1)
        self.journal = Journal(
            self.stats, send=self._send, on_finished=peers.request_finished, counts_hits=args.enable_prefix_caching
        )
        self._watchdog = Watchdog(args.step_timeout)
        self.launcher = Launcher(peers.recipe, placement, self._watchdog)
        self._args = args
        self._peers = peers
        self._interruptions: deque[_Interruption] = deque()
        self._prefilled: deque[list[Request]] = deque()
        """For each Flush that is under way, the requests whose pages it waits for."""
        self._is_needed = asyncio.Event()
        self._recovering_since: float | None = None
        self._closed_by_fault_at: float | None = None
        self._incidents_in_a_row = 0
        self._step_limit = StepLimit(0)
        self._has_sent_vocabulary = False

    @property
    def is_open(self) -> bool:
        return self.phase is Phase.OPEN

    @property
    def is_healthy(self) -> bool:
        """Steps are finishing, or there is nothing to do, or recovery is taking no longer than it should."""
        if self.failure:
            return False
        if self._recovering_since is None:
            return True
        return time.monotonic() - self._recovering_since < max(30, 3 * self.launcher.start_seconds)

    @property
    def seconds_in_recovery(self) -> float:
        """Since a fault closed this replica, or 0 once it takes requests again. Trials and further faults count."""
        closed_at = self._closed_by_fault_at
        return 0.0 if closed_at is None else time.monotonic() - closed_at

    @property
    def load(self) -> tuple[int, int]:
        """The sequences that are running, and those that wait, whether in the core or for one."""
        live = self.journal.num_unfinished
        running = min(self.own_stats.num_running, live)
        return running, live - running

    def queue(self, *, for_seconds: float = -math.inf) -> list[Request]:
        """Those in the core that no step has touched. Time counts only while steps run, since a hang may be theirs."""
        if not self.is_open:
            return []
        in_flight = set(self._owners_in_flight())
        deadline = self._watchdog.step_began_at - for_seconds
        untouched = (request for request in self.journal.requests if request.num_cached_tokens is None)
        return [request for request in untouched if request.arrived_at < deadline and request not in in_flight]

    def add(self, request: Request) -> None:
        if self.blame.distrusts_drafts(request):
            request.may_draft = False
        self.journal.open(request)
        if self.is_open:
            self._submit(request)

    def abort(self, request: Request) -> None:
        self.journal.abort(request)
        self._feed()

    def try_again(self) -> None:
        """After a `failure`, make another round of attempts."""
        self._is_needed.set()

    async def interrupt[T](self, job: Callable[[], Awaitable[T]]) -> T:
        """Between steps, take every sequence off the core, run a job that resets or replaces it, and replay."""
        if self.failure:
            raise EngineUnavailableError(*self.failure.args)
        outcome = asyncio.get_running_loop().create_future()
        self._interruptions.append(_Interruption(job, outcome))
        self._send(Abort(ids=[]))  # An idle core answers at once.
        return await asyncio.shield(outcome)

    def fail_everyone(self, error: EngineUnavailableError) -> None:
        self.failure = error
        while self._interruptions:
            outcome = self._interruptions.popleft().outcome
            if not outcome.done():
                outcome.set_exception(EngineUnavailableError(*error.args))
        for request in list(self.journal.requests):
            self.journal.fail(request, EngineUnavailableError(*error.args))

    async def run(self, info: CoreInfo) -> None:
        """Serve with the core that has just started, and with all its successors."""
        self._step_limit = StepLimit(info.max_num_batched_tokens)
        self.journal.short_context = info.short_context
        while True:
            serving_since = time.monotonic()
            try:
                incident = await self._serve()
            except Exception:
                survives = self._peers.recipe.in_process
                incident = Incident(cause=Cause.FRONT_ERROR, details=traceback.format_exc(), core_survived=survives)
            if time.monotonic() - serving_since >= _STEADY_SECONDS:
                self._incidents_in_a_row = 0
            await self._recover(incident)

    async def watch(self) -> None:
        """Condemn a core that has been silent for too long."""
        # Beside a trainer, a step may wait long for the device, and nothing could replace a stuck thread anyway.
        is_watched = self._args.step_timeout or not self._peers.recipe.in_process
        while True:
            await asyncio.sleep(TICK_SECONDS)
            await self.launcher.bury_dead_standby()
            silence = self._watchdog.tick()
            limit = self._watchdog.step_limit
            if not self._watchdog.in_flight:  # An idle core speaks only now and then, however short a step's limit is.
                limit = max(limit, _SHORTEST_IDLE_LIMIT)
            core = self.launcher.core
            if core and is_watched and silence > limit:
                if core.is_stopped:
                    core.condemn(Cause.STOPPED)
                elif silence > (self.launcher.silence_limit or 0):
                    core.condemn(Cause.HANG)

    # Serving.

    async def _serve(self) -> Incident | None:
        """Until the core reports a fault. None means that it is dead, or condemned."""
        self._begin_serving()
        was_idle = False
        while self.launcher.core and (message := await self.launcher.core.receive()):
            is_idle = isinstance(message, Alive) and not self.journal.core_has_work
            if is_idle and was_idle:
                self._send_vocabulary()
            was_idle = is_idle
            match message:
                case StepStarted():
                    self._watchdog.step_started(message)
                case StepFinished():
                    self._take_in(message)
                case SequenceFailed():
                    self.journal.fail_sequence(message.id, message.reason)
                case Flushed() if self._prefilled:
                    self._hand_over(self._prefilled.popleft())
                case Alive() if is_idle:
                    self._note_idle_core()
                case Alive(is_busy=True):
                    self._watchdog.saw_progress()
                case Fault():
                    survived = message.cause is not Cause.DEVICE_ERROR  # A CUDA error poisons its process for good.
                    return Incident(cause=message.cause, details=message.traceback, core_survived=survived)
            if self._interruptions and (self.is_open or self.is_asleep):
                await self._run_interruptions()
            self._feed()
        return None

    def _begin_serving(self) -> None:
        self.phase = Phase.RESTRICTED
        self._has_sent_vocabulary = False
        self._feed()

    def _feed(self) -> None:
        """After a fault, give the core the next trial, or, once there are none left, everyone."""
        while self.phase is Phase.RESTRICTED and not (self.is_asleep or self.journal.core_has_work):
            trial = self.blame.next_trial()
            if not trial:
                self._open()
                return
            self._send(Pace(overlap=False, step_budget=self._step_limit.tokens))
            self.journal.reads_store = self.blame.may_read_store
            for request in trial:
                self.journal.submit(request, more_tokens=TRIAL_TOKENS)

    def _open(self) -> None:
        if self._closed_by_fault_at is not None:
            self.stats.recovery_time.observe(self.seconds_in_recovery)
            self._closed_by_fault_at = None
        self.phase = Phase.OPEN
        self._send_full_pace()
        self.journal.reads_store = True
        for request in list(self.journal.requests):
            self._submit(request)
        self._peers.resettle()

    def _submit(self, request: Request) -> None:
        if self.role == PREFILL and request.needs_prefill and request.sampling.max_tokens and not request.progress:
            self.journal.submit_prompt(request)
        else:
            self.journal.submit(request)

    def _take_in(self, step: StepFinished) -> None:
        began_at = self._watchdog.step_began_at
        self.stats.count_step(self.own_stats, self._watchdog.step_finished(), step)
        with self._peers.trace.span("detokenise"):
            prefilled = self.journal.record(step, began_at)
        if prefilled:
            self._prefilled.append(prefilled)
            self._send(Flush())
        self._note_working_core()

    def _hand_over(self, prefilled: list[Request]) -> None:
        for request in prefilled:
            if request in self.journal.requests:
                self._peers.hand_over(self, request)

    def _note_idle_core(self) -> None:
        self._watchdog.saw_progress()
        self.own_stats.num_running = 0
        self.own_stats.pages_in_use = 0
        self._note_working_core()
        self._peers.core_is_idle(self)

    def _note_working_core(self) -> None:
        self._recovering_since = None
        if self.is_open and self._step_limit.grow_if_calm():
            self._send_full_pace()
        if self._args.standby_core:  # Not sooner, because its imports would slow the recovery down.
            self.launcher.prepare_standby()

    async def _run_interruptions(self) -> None:
        """One at a time while awake, since each must find the replica open."""
        while True:
            self.phase = Phase.DOWN
            self._forget_core()
            job, outcome = self._interruptions[0]
            try:
                outcome.set_result(await job())
            except Exception as error:
                outcome.set_exception(error)
            self._interruptions.popleft()
            if not self.launcher.core:
                await self._replace_core()
            if not (self._interruptions and self.is_asleep):
                break
        self._begin_serving()

    # Recovering.

    async def _recover(self, incident: Incident | None) -> None:
        self.phase = Phase.DOWN
        self._recovering_since = self._recovering_since or time.monotonic()
        self._closed_by_fault_at = self._closed_by_fault_at or time.monotonic()
        self._incidents_in_a_row += 1
        state = self._state_of_failed_core(incident)
        self._forget_core()
        self._peers.core_failed(self, state)
        if not incident:
            cause, details = await self.launcher.bury(grace=0.5)
            incident = Incident(cause=cause, details=details)
        self._investigate(incident, state)
        excess = self._incidents_in_a_row - _INCIDENTS_BEFORE_BACKING_OFF
        if excess > 0 and incident.core_survived:  # Resets could spin. New processes come no faster than they start.
            await asyncio.sleep(min(0.1 * excess, 2))
        # A scheduler that has gone wrong may have stored pages under the wrong keys.
        reset = Reset(asleep=self.is_asleep, empties_store=incident.cause is Cause.SCHEDULER_ERROR)
        is_reset = incident.core_survived and await self.launcher.reset(reset)
        if not is_reset:
            await self._replace_core()

    def _state_of_failed_core(self, incident: Incident | None) -> CoreState:
        assert self.launcher.core
        steps = list(self._watchdog.in_flight)
        cause = incident.cause if incident else self.launcher.core.likely_cause
        drafting = self.journal.owners([sequence_id for step in steps for sequence_id in step.drafting_ids])
        self.blame.after_crash_with_drafts(list(filter(None, drafting)), cause)
        was_in_a_step = steps and cause is not Cause.SCHEDULER_ERROR
        return CoreState(
            cause=cause,
            core_survived=bool(incident and incident.core_survived),
            steps=steps,
            present=self._owners_in_flight() if was_in_a_step else self.journal.owners(),
            in_core=set(filter(None, self.journal.owners())),
        )

    def _owners_in_flight(self) -> list[Request | None]:
        return self.journal.owners([sequence_id for step in self._watchdog.in_flight for sequence_id in step.ids])

    def _forget_core(self) -> None:
        self.journal.forget_core()
        self._prefilled.clear()
        self._watchdog.watch_new_core()
        self.own_stats.num_running = 0
        self.own_stats.pages_in_use = 0

    def _investigate(self, incident: Incident, state: CoreState) -> None:
        self.stats.restarts[incident.cause] += 1
        self.own_stats.restarts += 1
        largest_step = max((step.num_tokens for step in state.steps), default=0)
        # While a smaller step might have fitted, running out of memory is no request's fault.
        could_shrink = incident.cause is Cause.OUT_OF_MEMORY and largest_step > SMALLEST
        if could_shrink:
            self._step_limit.ran_out_of_memory(largest_step)
        still_here = [request if request in self.journal.requests else None for request in state.present]
        culprit = self.blame.after_crash(still_here, incident.cause, may_strike=not could_shrink)
        incidents.report(incident, state, self._args, replica=self.number, blamed=culprit)
        if culprit:
            self._fail_culprit(culprit, incident)

    def _fail_culprit(self, culprit: Request, incident: Incident) -> None:
        self.stats.blamed_requests += 1
        self._incidents_in_a_row = 0
        if incident.cause is Cause.OUT_OF_MEMORY:
            self._step_limit.restore()
        problem = f"This request brings the engine's core down even when it runs alone ({incident.summary})."
        self.journal.fail(culprit, RequestFailedError(f"{problem} Retries are refused for {REFUSAL_SECONDS} s."))

    async def _replace_core(self) -> None:
        while True:
            try:
                await self.launcher.replace(on_setback=self._strand)
                self.failure = None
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
        self.phase = Phase.STRANDED
        self._peers.resettle()

    # Sending.

    def _send(self, message: ToCore) -> None:
        if self.phase in (Phase.RESTRICTED, Phase.OPEN) and self.launcher.core:
            if isinstance(message, Add) and message.sampling.grammar:
                self._send_vocabulary()
            self.launcher.core.send(message)

    def _send_full_pace(self) -> None:
        self._send(Pace(overlap=self._args.async_scheduling, step_budget=self._step_limit.tokens))

    def _send_vocabulary(self) -> None:
        """A core stands still while it builds the trie, so it does that in a lull, unless a grammar comes sooner."""
        if self.vocabulary and not self._has_sent_vocabulary:
            self._has_sent_vocabulary = True
            self._watchdog.excuse(_TRIE_SECONDS_PER_TOKEN * len(self.vocabulary.spellings))
            self._send(self.vocabulary)
