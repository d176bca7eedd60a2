"""Structured output in the core: when each mask is made, so that no grammar can hold up another sequence.

quick   Its mask is made during the step's forward pass, and the step waits for it, up to a deadline.
late    It missed the deadline. The sequence loses this step, as if preempted, and becomes slow.
slow    Its mask is made first, on another thread. The sequence sits out every step until that is ready.

A slow sequence becomes quick again once its masks are, and fails if they stay very slow.
"""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from msgspec.structs import replace

from jaxserve.protocol.messages import Add, SequenceFailed, Vocabulary
from jaxserve.runtime.scheduling.plan import Drafts, Masks, mask_words
from jaxserve.runtime.scheduling.sequence import Sequence
from jaxserve.runtime.scheduling.step import Chunk, Step
from jaxserve.runtime.structured.matching import Mask, Matcher
from jaxserve.text.grammars.compiler import GrammarCompiler

DEADLINE_SECONDS = 0.1
_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 4)
_SPARE_THREADS = 4
"""A late mask cannot be interrupted, and keeps its thread."""


@dataclass(slots=True)
class _Overrun:
    """The time that a sequence's masks have lately taken beyond an allowance for each token."""

    allowance: float
    limit: float
    seconds: float = 0.0

    def add(self, seconds: float, num_tokens: int) -> None:
        self.seconds = max(self.seconds + seconds - self.allowance * max(num_tokens, 1), 0)

    @property
    def is_over(self) -> bool:
        return self.seconds > self.limit


@dataclass(slots=True)
class _Job:
    """A mask to be made on another thread. A Future for each would cost more than most masks do."""

    constraint: "_Constraint"
    length: int
    """The sequence's tokens that the mask comes after."""
    unseen: list[int]
    drafts: list[int]
    mask: Mask | None = None

    def run(self) -> None:
        if self.constraint.job is self:
            self.mask = self.constraint.matcher.mask_after(self.unseen, self.drafts)


class _Constraint:
    def __init__(self, sequence: Sequence, matcher: Matcher) -> None:
        self.sequence = sequence
        self.matcher = matcher
        self.job: _Job | None = None
        self.until_slow = _Overrun(allowance=0.002, limit=0.05)
        self.until_failure = _Overrun(allowance=0.025, limit=1.0)

    def next_job(self, drafts: list[int]) -> _Job:
        tokens = self.sequence.tokens
        unseen = tokens[self.sequence.prompt_length + self.matcher.num_seen :]
        self.job = _Job(self, len(tokens), unseen, drafts)
        return self.job

    def problem_with(self, mask: Mask) -> str | None:
        """Call it once for each mask."""
        own_seconds = mask.seconds - mask.draft_seconds  # Drafts must not fail a sequence that would finish without.
        self.until_slow.add(mask.seconds, mask.num_tokens)
        self.until_failure.add(own_seconds, mask.num_tokens)
        if not self.matcher.can_draft:
            self.sequence.drafter = None
        if self.until_failure.is_over and not mask.problem:
            return (
                f"its grammar is too slow to follow: one token took {1000 * own_seconds:.0f} ms, and the limit is "
                f"{1000 * self.until_failure.allowance:.0f} ms on average. Make the grammar less ambiguous."
            )
        return mask.problem


class Compiled(NamedTuple):
    """A request whose grammar has been compiled, or has failed to be."""

    request: Add
    start: asyncio.Future[LLMatcher | None]


class MaskReady:
    """Wakes the loop."""


class StepMasks(NamedTuple):
    masks: Masks
    drafts: Drafts
    """The step's, each cut short where its grammar forbids one, since the rows after that have no mask."""
    late: list[Sequence]
    failures: list[SequenceFailed]


def constrained_chunks(step: Step) -> list[Chunk]:
    """Those whose row cannot be sampled until the step before has been taken in."""
    return [chunk for chunk in step.chunks if chunk.sequence.sampling.has_masks and chunk.sampling_row is not None]


class Constraints:
    def __init__(self, post: Callable[[Compiled | MaskReady], None], vocab_size: int) -> None:
        self._post = post
        self._vocab_size = vocab_size
        self._compilers = ThreadPoolExecutor(_THREADS + 1, thread_name_prefix="grammar")
        self._quick_threads = ThreadPoolExecutor(_THREADS + _SPARE_THREADS, thread_name_prefix="mask")
        self._slow_threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="slow-mask")
        self._compiler: Future[GrammarCompiler] | None = None
        self._compile = lru_cache(16)(self._compile_afresh)
        self._awaited: set[int] = set()
        self._constraints: dict[int, _Constraint] = {}
        self._slow: dict[int, _Constraint] = {}

    @property
    def is_busy(self) -> bool:
        """Whether a sequence may be waiting for its grammar."""
        return bool(self._awaited or self._slow)

    def learn(self, vocabulary: Vocabulary) -> None:
        if not self._compiler:
            self._compiler = self._compilers.submit(GrammarCompiler, vocabulary.spellings, vocabulary.eos_ids)

    def compile(self, request: Add) -> None:
        """On another thread. The request stays out of the scheduler until then."""
        self._awaited.update(state.id for state in request.sequences)
        start = asyncio.wrap_future(self._compilers.submit(self._compile_if_awaited, request))
        start.add_done_callback(lambda _: self._post(Compiled(request, start)))

    def claim(self, request: Add) -> Add:
        """A compiled request, without the sequences that were aborted meanwhile."""
        states = [state for state in request.sequences if state.id in self._awaited]
        self._awaited.difference_update(state.id for state in states)
        return replace(request, sequences=states)

    def attach(self, sequence: Sequence, start: LLMatcher | None) -> None:
        constraint = _Constraint(sequence, Matcher(start, sequence.sampling, self._vocab_size))
        self._constraints[sequence.id] = constraint
        if start and len(sequence.tokens) > sequence.prompt_length:  # A replay may have far to catch up.
            self._make_slow(constraint)

    def forget(self, sequence_ids: Iterable[int] | None = None) -> None:
        """Some sequences, or all. The front aborts even those that the core has ended, so none is left here."""
        for sequence_id in [*self._awaited, *self._constraints] if sequence_ids is None else sequence_ids:
            self._awaited.discard(sequence_id)
            self._slow.pop(sequence_id, None)
            constraint = self._constraints.pop(sequence_id, None)
            if constraint:
                constraint.job = None

    def start_slow_masks(self) -> None:
        for constraint in self._slow.values():
            sequence = constraint.sequence
            has_mask = constraint.job is not None and constraint.job.length == len(sequence.tokens)
            if sequence.is_running and not has_mask:
                self._wake_when_done(self._slow_threads.submit(constraint.next_job([]).run))

    def collect_slow_masks(self) -> list[SequenceFailed]:
        """Let each sequence whose mask is ready take another token. Returns those that cannot go on."""
        failures = []
        for sequence_id, constraint in self._slow.items():
            job = constraint.job
            if job and job.mask and constraint.sequence.may_sample_up_to < job.length:
                constraint.sequence.may_sample_up_to = job.length
                problem = constraint.problem_with(job.mask)
                if problem:
                    failures.append(SequenceFailed(id=sequence_id, reason=problem))
        return failures

    async def masks(self, chunks: list[Chunk], drafts: Drafts, num_rows: int) -> StepMasks:
        live = [(chunk, self._constraints[chunk.sequence.id]) for chunk in chunks if chunk.is_live]
        quick = [(chunk, constraint) for chunk, constraint in live if chunk.sequence.id not in self._slow]
        await self._make_quick_masks(quick, drafts)
        masks = Masks([], np.zeros((num_rows, mask_words(self._vocab_size)), np.int32))
        outcome = StepMasks(masks, drafts.copy(), late=[], failures=[])
        for chunk, constraint in live:
            self._take_mask(chunk, constraint, outcome)
        return outcome

    async def _make_quick_masks(self, wanted: list[tuple[Chunk, _Constraint]], drafts: Drafts) -> None:
        # Those that have been quick for longest go first, so that they are not late behind a newcomer.
        wanted.sort(key=lambda pair: (pair[1].until_slow.seconds, -pair[1].matcher.num_seen))
        jobs = deque(constraint.next_job(drafts.get(chunk.sequence.slot, [])) for chunk, constraint in wanted)
        threads = [self._quick_threads.submit(_work_through, jobs) for _ in range(min(_THREADS, len(jobs)))]
        if not threads:
            return
        _, late_threads = await asyncio.wait(map(asyncio.wrap_future, threads), timeout=DEADLINE_SECONDS)
        for not_begun in _take_each(jobs):
            not_begun.constraint.job = None
        for thread in late_threads:
            self._wake_when_done(thread)

    def _take_mask(self, chunk: Chunk, constraint: _Constraint, outcome: StepMasks) -> None:
        sequence, job, row = chunk.sequence, constraint.job, chunk.sampling_row
        assert row is not None
        if not (job and job.mask):
            self._make_slow(constraint)
            outcome.late.append(sequence)
            return
        mask = job.mask
        problem = None if sequence.id in self._slow else constraint.problem_with(mask)
        if problem:
            outcome.failures.append(SequenceFailed(id=sequence.id, reason=problem))
            return
        bits = mask.bits if chunk.draft else mask.bits[:1]
        outcome.masks.bits[row : row + len(bits)] = bits
        outcome.masks.rows.extend(range(row, row + len(bits)))
        if chunk.draft:
            outcome.drafts[sequence.slot] = outcome.drafts[sequence.slot][: len(bits) - 1]
        is_behind = sequence.prompt_length + constraint.matcher.num_seen < job.length
        if constraint.until_slow.is_over or is_behind:
            self._slow[sequence.id] = constraint
            sequence.may_sample_up_to = job.length
        else:
            self._slow.pop(sequence.id, None)
            sequence.may_sample_up_to = sys.maxsize

    def _make_slow(self, constraint: _Constraint) -> None:
        self._slow[constraint.sequence.id] = constraint
        constraint.sequence.may_sample_up_to = 0

    def _wake_when_done(self, work: Future[None] | asyncio.Future[None]) -> None:
        asyncio.wrap_future(work).add_done_callback(lambda _: self._post(MaskReady()))

    def _compile_if_awaited(self, request: Add) -> LLMatcher | None:
        assert request.sampling.grammar
        if self._awaited.isdisjoint([state.id for state in request.sequences]):
            return None
        return self._compile(request.sampling.grammar.lark)

    def _compile_afresh(self, lark: str) -> LLMatcher:
        assert self._compiler, "The vocabulary comes before any grammar."
        return self._compiler.result().compile(lark)


def _work_through(jobs: deque[_Job]) -> None:
    for job in _take_each(jobs):
        job.run()


def _take_each(jobs: deque[_Job]) -> Iterator[_Job]:
    """Several threads may share the jobs, and each job goes to one."""
    while True:
        try:
            yield jobs.popleft()
        except IndexError:
            return
