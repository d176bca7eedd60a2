"""Keeps a working core under the journal's requests. All of it runs on the engine's thread.

serve ──a fault──▶ blame, report ──▶ reset or replace the core ──▶ trials ──▶ replay everyone ──▶ serve
"""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable

from jaxserve.config import EngineArgs
from jaxserve.engine import incidents
from jaxserve.engine.blame import REFUSAL_SECONDS, TRIAL_TOKENS, Blame
from jaxserve.engine.incidents import Incident
from jaxserve.engine.journal import Journal
from jaxserve.engine.launcher import Launcher
from jaxserve.engine.request import Request
from jaxserve.engine.stats import Stats
from jaxserve.engine.watchdog import TICK_SECONDS, Watchdog
from jaxserve.errors import EngineUnavailableError, RequestFailedError
from jaxserve.messages import (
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

_SMALLEST_BUDGET = 16
_OOM_MEMORY_SECONDS = 600
_SHORTEST_IDLE_LIMIT = 2.0
_TRIE_SECONDS_PER_TOKEN = 2e-5


class Supervisor:
    def __init__(self, args: EngineArgs, on_finished: Callable[[Request], None]) -> None:
        self.stats, self.blame, self.trace = Stats(), Blame(), Trace.begin(args.profile_dir)
        self.journal = Journal(
            self.stats, send=self._send, on_finished=on_finished, counts_hits=args.enable_prefix_caching
        )
        self._args, self._watchdog = args, Watchdog(args.step_timeout)
        self.launcher = Launcher(args, self._watchdog, self.trace.path)
        self.failure: EngineUnavailableError | None = None
        """Set while no core will start."""
        self.vocabulary: Vocabulary | None = None
        self._has_requests = asyncio.Event()
        self._is_serving = self._is_open_to_all = False
        self._recovering_since: float | None = None
        self._incidents_in_a_row = 0
        self._step_budget = self._full_budget = 0
        self._last_oom_at = -float(_OOM_MEMORY_SECONDS)
        self._has_sent_vocabulary = False

    @property
    def is_healthy(self) -> bool:
        """Steps are finishing, or there is nothing to do, or recovery is taking no longer than it should."""
        since = self._recovering_since
        in_good_time = since is None or time.monotonic() - since < max(30, 3 * self.launcher.start_seconds)
        return self.failure is None and in_good_time

    def add(self, request: Request) -> None:
        self.journal.open(request)
        self._has_requests.set()
        if self._is_open_to_all:
            self.journal.submit(request)

    def abort(self, request: Request) -> None:
        self.journal.abort(request)
        self._feed()

    def fail_everyone(self, error: EngineUnavailableError) -> None:
        self.failure = error
        for request in list(self.journal.requests):
            self.journal.fail(request, EngineUnavailableError(*error.args))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            silence, core = self._watchdog.tick(), self.launcher.core
            # An idle core speaks only now and then, however short a step's limit is.
            limit = max(self._watchdog.step_limit, 0 if self._watchdog.in_flight else _SHORTEST_IDLE_LIMIT)
            if core and silence > limit:
                if core.is_stopped:
                    core.condemn("stopped")
                elif silence > (self.launcher.silence_limit or 0):
                    core.condemn("hang")

    async def run(self, info: CoreInfo) -> None:
        """Serve with the core that has just started, and with all its successors."""
        self._step_budget = self._full_budget = info.max_num_batched_tokens
        while True:
            serving_since = time.monotonic()
            try:
                incident = await self._serve()
            except Exception:
                incident = Incident(cause="front_error", details=traceback.format_exc())
            self._is_serving = self._is_open_to_all = False
            self._recovering_since = self._recovering_since or time.monotonic()
            self._incidents_in_a_row = 1 + self._incidents_in_a_row * (time.monotonic() - serving_since < 5)
            self._investigate(incident)
            if self._incidents_in_a_row > 3:
                await asyncio.sleep(min(0.1 * (self._incidents_in_a_row - 3), 2))
            if not (incident.core_survived and await self.launcher.reset()):
                await self._replace_core()

    async def _serve(self) -> Incident:
        core = self.launcher.core
        assert core
        self._is_serving, self._has_sent_vocabulary, was_idle = True, False, False
        self._feed()
        while message := await core.receive():
            is_idle = isinstance(message, Alive) and not self.journal.core_has_work
            if is_idle and was_idle:
                self._send_vocabulary()
            was_idle = is_idle
            match message:
                case StepStarted():
                    self._watchdog.step_started(message)
                case StepFinished():
                    self.stats.count_step(self._watchdog.step_finished(), message)
                    with self.trace.span("detokenise"):
                        self.journal.record(message)
                    self._is_working()
                case SequenceFailed():
                    self.journal.fail_sequence(message.id, message.reason)
                case Alive() if is_idle:
                    self._watchdog.saw_progress()
                    self.stats.num_running = self.stats.pages_in_use = 0
                    self._is_working()
                case Fault():
                    survived = message.cause != "device_error"  # A CUDA error poisons its process for good.
                    return Incident(cause=message.cause, details=message.traceback, core_survived=survived)
            self._feed()
        self._is_serving = self._is_open_to_all = False
        self._recovering_since = self._recovering_since or time.monotonic()
        cause, details = await self.launcher.bury(grace=0.5)
        return Incident(cause=cause, details=details)

    def _is_working(self) -> None:
        self._recovering_since = None
        if self._args.standby_core:  # Not sooner, because its imports would slow the recovery down.
            self.launcher.prepare_standby()

    def _feed(self) -> None:
        """After a fault, give the core the next trial, or, once there are none left, everyone."""
        while self._is_serving and not self._is_open_to_all and not self.journal.core_has_work:
            trial = self.blame.next_trial()
            self._is_open_to_all = not trial
            self._send(Pace(overlap=self._args.async_scheduling and not trial, step_budget=self._step_budget))
            for request in trial or list(self.journal.requests):
                self.journal.submit(request, more_tokens=TRIAL_TOKENS if trial else None)

    def _investigate(self, incident: Incident) -> None:
        steps = list(self._watchdog.in_flight)
        in_a_step = steps and incident.cause != "scheduler_error"
        present = self.journal.owners([i for step in steps for i in step.ids] if in_a_step else None)
        self.journal.forget_core()
        self._watchdog.watch_new_core()
        self.stats.restarts[incident.cause] += 1
        self.stats.num_running = self.stats.pages_in_use = 0

        largest = max((step.num_tokens for step in steps), default=0)
        # While a smaller step might have fitted, running out of memory is no request's fault.
        could_shrink = incident.cause == "out_of_memory" and largest > _SMALLEST_BUDGET
        if could_shrink:
            if time.monotonic() - self._last_oom_at < _OOM_MEMORY_SECONDS:
                self._step_budget = max(min(self._step_budget, largest // 2), _SMALLEST_BUDGET)
                logger.warning("Out of memory again, so steps now hold at most %d tokens.", self._step_budget)
            self._last_oom_at = time.monotonic()
        culprit = self.blame.after_crash(present, incident.cause, may_strike=not could_shrink)
        incidents.report(incident, self._args, steps=steps, suspects=list(filter(None, present)), blamed=culprit)
        if culprit:
            self.stats.blamed_requests += 1
            self._incidents_in_a_row = 0
            if incident.cause == "out_of_memory":
                self._step_budget = self._full_budget
            problem = f"This request brings the engine's core down even when it runs alone ({incident.summary})."
            self.journal.fail(culprit, RequestFailedError(f"{problem} Retries are refused for {REFUSAL_SECONDS} s."))

    async def _replace_core(self) -> None:
        while True:
            try:
                await self.launcher.replace()
                self.failure = None
                return
            except EngineUnavailableError as error:
                logger.error("%s", error)
                self.fail_everyone(error)
            self._has_requests.clear()
            await self._has_requests.wait()  # A server exits now. A library tries again when it is next used.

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
