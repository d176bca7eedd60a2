"""The core's loop: take in messages, plan step N + 1 while step N runs, and report each result."""

import asyncio
import math
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from jaxserve.protocol import messages
from jaxserve.protocol.messages import (
    Abort,
    Add,
    Alive,
    Cause,
    Fault,
    Flush,
    Flushed,
    Pace,
    Ready,
    Reset,
    SequenceFailed,
    StepStarted,
    ToCore,
    Vocabulary,
)
from jaxserve.runtime.cache.page_store import PageStore
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Drafts, Forward, Masks, Plan, StepResult, Transfers
from jaxserve.runtime.scheduling.scheduler import Scheduler
from jaxserve.runtime.scheduling.step import Chunk, Step
from jaxserve.runtime.structured.constraints import Compiled, Constraints, MaskReady, constrained_chunks
from jaxserve.telemetry.tracing import Trace

_HEARTBEAT_SECONDS = 0.5


class PlanRunner(Protocol):
    def forward(self, plan: Plan) -> Forward: ...
    def reset(self) -> None: ...
    def release(self) -> None: ...


class Copies(Protocol):
    store: PageStore

    def run(self, transfers: Transfers, on_progress: Callable[[], None]) -> None: ...


class Weights(Protocol):
    def stage(self, state: Any) -> None: ...
    def commit(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """Floating-point operations for a token, for a row of logits, and for a query that meets a key."""

    token: int
    row: int
    pair: int

    def of(self, plan: Plan, bucket: int) -> float:
        # Reading the weights, or a sequence's context, takes about as long as computing 16 tokens with them.
        pairs = math.sumprod(plan.token_counts, plan.context_lengths) + 16 * sum(plan.context_lengths)
        return (bucket + 16) * self.token + (len(plan.row_tokens) + 16) * self.row + pairs * self.pair


@dataclass(frozen=True, kw_only=True)
class Device:
    """What start-up hands to the loop."""

    runner: PlanRunner
    limits: Limits
    cost: StepCost
    ready: Ready
    take_compiles: Callable[[], int]
    trace: Trace = field(default_factory=Trace)
    weights: Weights | None = None
    copier: Copies | None = None


@dataclass(frozen=True)
class _InFlight:
    step: Step
    dispatched_at: float
    outcome: asyncio.Future[tuple[StepResult, float]]


@dataclass(frozen=True)
class _Landed:
    """What was on its way to the store has arrived."""

    num_flushes: int


type _Mail = ToCore | Compiled | MaskReady | _Landed


class _StepError(Exception):
    """Marks its cause as the device's or the runner's, and not the scheduler's."""


class Core:
    def __init__(self, channel: socket.socket, device: Device) -> None:
        self.device = device
        self._store = device.copier.store if device.copier else None
        self.scheduler = Scheduler(device.limits, self._store)
        self._num_flushes = 0
        """Those that wait for room in transit. No step is planned meanwhile."""
        self._channel = channel
        self._inbox: deque[_Mail] = deque()
        self._constraints = Constraints(self._post, device.ready.info.vocab_size)
        self._has_mail = asyncio.Event()
        self._fetcher = ThreadPoolExecutor(1, thread_name_prefix="fetch")
        self._overlap = True
        self._device_free_since: float | None = None

    async def serve(self) -> None:
        """Run until the front goes away."""
        reader, self._writer = await asyncio.open_connection(sock=self._channel)
        self._writer.transport.set_write_buffer_limits(0)
        async with asyncio.TaskGroup() as tasks:
            steps = tasks.create_task(self._run_through_faults())
            decoder = msgspec.msgpack.Decoder(ToCore)
            while message := await messages.read_message(reader, decoder):
                self._post(message)
            steps.cancel()

    def add(self, request: Add) -> None:
        self.scheduler.add(request)

    def plan(self) -> Step | None:
        return self.scheduler.plan()

    def dispatch(self, step: Step) -> Forward:
        return self.device.runner.forward(step.plan)

    def _post(self, message: _Mail) -> None:
        self._inbox.append(message)
        self._has_mail.set()

    async def _run_through_faults(self) -> None:
        while True:
            self._send(self.device.ready)
            try:
                await self._run_steps()
            except Exception as error:
                self._send(_describe_fault(error))
            self._constraints.forget()
            reset = await self._wait_for_reset()
            # If the device is beyond repair, these raise or hang, and the front replaces the process.
            await asyncio.wrap_future(self._fetcher.submit(self._rebuild, reset))
            self._inbox = deque(message for message in self._inbox if not isinstance(message, _Landed))
            self.scheduler = Scheduler(self.device.limits, self._store)
            self._num_flushes = 0
            self._device_free_since = None

    def _rebuild(self, reset: Reset) -> None:
        if self._store:
            self._store.landed().result()
            if reset.empties_store:
                self._store.clear()
        if self.device.weights:
            self.device.weights.commit()
        if reset.asleep:
            self.device.runner.release()
        else:
            self.device.runner.reset()

    async def _run_steps(self) -> None:
        """Until a Reset is next in the mail."""
        running: _InFlight | None = None
        while True:
            with self.device.trace.span("schedule"):
                self._read_mail()
                if self._inbox:
                    return
                self._fail(self._constraints.collect_slow_masks())
                self._flush()
                may_plan = (self._overlap or not running) and not self._num_flushes
                step = self.plan() if may_plan else None
                self._constraints.start_slow_masks()
            following = None
            if step:
                forward = await self._launch(step)
                dispatched_at = time.monotonic()
                masks = None
                if chunks := constrained_chunks(step):
                    # The device has this step's forward pass to get on with, while the host waits and makes masks.
                    if running:
                        await self._report(running)
                    running = None
                    masks, forward = await self._masks(step, chunks, forward)
                following = _InFlight(step, dispatched_at, self._complete(forward, masks))
            else:
                self._transfer(self.scheduler.take_transfers())
            if running:
                await self._report(running)
            elif not following:
                if self._num_flushes or self.scheduler.caches.has_unsaved:
                    self._post_when_landed(_Landed(num_flushes=0))
                elif not self._constraints.is_busy:
                    self.scheduler.check_idle()
                self._device_free_since = None
                await self._wait_for_mail()
            running = following

    def _read_mail(self) -> None:
        self._has_mail.clear()
        while self._inbox and not isinstance(self._inbox[0], Reset):
            match message := self._inbox.popleft():
                case Vocabulary():
                    self._constraints.learn(message)
                case Add() if message.sampling.grammar:
                    self._constraints.compile(message)
                case Add():
                    self._take_on(message, None)
                case Compiled(request, start):
                    if error := start.exception():
                        self._refuse(self._constraints.claim(request), error)
                    else:
                        self._take_on(self._constraints.claim(request), start.result())
                case Abort():
                    self._constraints.forget(message.ids)
                    for sequence_id in message.ids:
                        self.scheduler.remove(sequence_id)
                case Pace():
                    self._overlap = message.overlap
                    self.scheduler.max_step_tokens = message.step_budget
                case Flush():
                    self._num_flushes += 1
                case _Landed():
                    for _ in range(message.num_flushes):
                        self._send(Flushed())

    def _flush(self) -> None:
        if self._num_flushes:
            self._transfer(self.scheduler.take_transfers())
            if not self.scheduler.caches.has_unsaved:
                self._post_when_landed(_Landed(self._num_flushes))
                self._num_flushes = 0

    def _post_when_landed(self, message: _Landed) -> None:
        assert self._store
        landed = asyncio.wrap_future(self._store.landed())
        landed.add_done_callback(lambda _: self._post(message))

    def _transfer(self, transfers: Transfers | None) -> None:
        if transfers and self.device.copier:
            try:
                with self.device.trace.span("transfer"):
                    self.device.copier.run(transfers, partial(self._send, Alive(is_busy=True)))
            except Exception as error:
                raise _StepError from error

    def _take_on(self, request: Add, grammar: LLMatcher | None) -> None:
        try:
            self.add(request)
            if request.sampling.has_masks:
                for state in request.sequences:
                    self._constraints.attach(self.scheduler.sequences[state.id], grammar)
        except Exception as error:
            self._refuse(request, error)

    def _refuse(self, request: Add, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}"
        self._fail([SequenceFailed(id=state.id, reason=reason) for state in request.sequences])

    def _fail(self, failures: list[SequenceFailed]) -> None:
        for failure in failures:
            self._constraints.forget([failure.id])
            self.scheduler.remove(failure.id)
            self._send(failure)

    async def _wait_for_mail(self) -> None:
        while not self._inbox:
            self._send(Alive(is_busy=self._constraints.is_busy or self._num_flushes > 0))
            if self._store:
                self._store.make_way()
            timer = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._has_mail.set)
            await self._has_mail.wait()
            self._has_mail.clear()
            timer.cancel()

    async def _wait_for_reset(self) -> Reset:
        while True:
            await self._wait_for_mail()
            if isinstance(message := self._inbox.popleft(), Reset):
                return message

    async def _launch(self, step: Step) -> Forward:
        num_tokens = len(step.plan.token_ids)
        bucket = self.device.limits.token_buckets.fit(num_tokens) if num_tokens else 0
        ids = [chunk.sequence.id for chunk in step.chunks]
        encoding = list(dict.fromkeys(step.tower.sequence_ids))
        started = StepStarted(
            ids=ids + [each for each in encoding if each not in ids],
            num_tokens=num_tokens,
            bucket=bucket,
            work=self.device.cost.of(step.plan, bucket) + step.tower.work,
            drafting_ids=step.drafting_ids(),
            encoding_ids=encoding,
        )
        self._send(started)
        await self._writer.drain()  # The step may kill this process, so word of it must have left.
        self._transfer(step.transfers)
        try:
            with self.device.trace.span("prepare"):
                return self.dispatch(step)
        except Exception as error:
            raise _StepError from error

    async def _masks(self, step: Step, chunks: list[Chunk], forward: Forward) -> tuple[Masks, Forward]:
        """Also returns the forward pass with only those drafts that have masks."""
        drafts = await self._wait_for_drafts(forward) if any(chunk.draft for chunk in chunks) else {}
        with self.device.trace.span("mask"):
            num_rows = self.device.limits.row_buckets.fit(len(step.plan.row_tokens))
            outcome = await self._constraints.masks(chunks, drafts, num_rows)
        for sequence in outcome.late:
            self.scheduler.preempt(sequence)
        self._fail(outcome.failures)
        return outcome.masks, Forward(forward.sample, lambda: forward.drafts() | outcome.drafts)

    async def _wait_for_drafts(self, forward: Forward) -> Drafts:
        try:
            return await asyncio.wrap_future(self._fetcher.submit(forward.drafts))
        except Exception as error:
            raise _StepError from error

    def _complete(self, forward: Forward, masks: Masks | None) -> asyncio.Future[tuple[StepResult, float]]:
        try:
            with self.device.trace.span("prepare"):
                fetch = forward.sample(masks)
        except Exception as error:
            raise _StepError from error

        def wait() -> tuple[StepResult, float]:
            return replace(fetch(), drafts=forward.drafts()), time.monotonic()

        outcome = asyncio.wrap_future(self._fetcher.submit(wait))
        outcome.add_done_callback(_mark_as_seen)
        return outcome

    async def _report(self, running: _InFlight) -> None:
        if running.outcome.done():
            await asyncio.sleep(0)  # Even a host that lags behind the device has to read its mail.
        try:
            result, finished_at = await running.outcome
        except Exception as error:
            raise _StepError from error
        trace = self.device.trace
        plan = running.step.plan
        free_since = self._device_free_since or running.dispatched_at
        self._device_free_since = finished_at
        started_at = max(running.dispatched_at, free_since)
        forward_ended_at = max(result.forward_ended_at, started_at)
        trace.record(
            "run", started_at, forward_ended_at, "device", tokens=len(plan.token_ids), sequences=len(plan.slots)
        )
        trace.record("sample", forward_ended_at, finished_at, "device", rows=len(plan.row_tokens))
        with trace.span("report"):
            compiles = self.device.take_compiles()
            idle = started_at - free_since
            for message in self.scheduler.finish(running.step, result, compiles=compiles, idle_seconds=idle):
                self._send(message)

    def _send(self, message: messages.ToFront) -> None:
        self._writer.write(messages.frame(message))


def _mark_as_seen(outcome: asyncio.Future[Any]) -> None:
    """A step that follows a failed one fails too, and nobody waits for it."""
    if not outcome.cancelled():
        outcome.exception()


def _describe_fault(error: BaseException) -> Fault:
    if isinstance(error, _StepError) and error.__cause__:
        return describe_step_fault(error.__cause__)
    return Fault(cause=Cause.SCHEDULER_ERROR, traceback="".join(traceback.format_exception(error)))


def describe_step_fault(error: BaseException) -> Fault:
    """XLA and CUDA give their reasons only in words. This is the one place that reads them."""
    cause = Cause.STEP_ERROR
    text = str(error)
    # The driver and NCCL may run out of memory too, but a smaller step helps only XLA's own allocator.
    if any(sign in text.upper() for sign in ("CUDA", "CUBLAS", "CUDNN", "NCCL")):
        cause = Cause.DEVICE_ERROR
    elif isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in text or "out of memory" in text.lower():
        cause = Cause.OUT_OF_MEMORY
    return Fault(cause=cause, traceback="".join(traceback.format_exception(error)))
