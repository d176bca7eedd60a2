"""Structured output in the core: a matcher for each constrained sequence, and the masks that they give a step.

A matcher has seen a prefix of its sequence's tokens, and catches up whenever a mask is wanted. It never keeps a token
whose step may yet be dropped, so a preemption costs it nothing, and a replay only has further to catch up.
"""

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from msgspec.structs import replace

from jaxserve.messages import Add, Sampling, SequenceFailed, Vocabulary
from jaxserve.runtime.plan import Masks, mask_words
from jaxserve.runtime.sequence import Sequence
from jaxserve.runtime.step import Chunk, Step
from jaxserve.text.grammar_compiler import GrammarCompiler, GrammarError, raise_if_failed

_BUILDERS = 4
_NEVER_SAMPLED = -2
_TOKENS_AT_ONCE = 64
"""Consuming tokens holds the GIL, so a long replay lets go of it now and then."""


@dataclass(slots=True, eq=False)
class Constraint:
    matcher: LLMatcher
    num_seen: int
    """Of the sequence's tokens, the prompt included."""


class Prepared(NamedTuple):
    """A request whose constraints have been built, by sequence id, or have failed to be."""

    request: Add
    constraints: asyncio.Future[dict[int, Constraint]]


def constrained_chunks(step: Step) -> list[Chunk]:
    """Those whose row cannot be sampled until the step before has been taken in."""
    return [chunk for chunk in step.chunks if chunk.sequence.constraint and chunk.sampling_row is not None]


class Constraints:
    def __init__(self, on_prepared: Callable[[Prepared], None]) -> None:
        self._on_prepared = on_prepared
        self._builders = ThreadPoolExecutor(_BUILDERS, thread_name_prefix="grammar")
        self._compiler: Future[GrammarCompiler] | None = None
        self._compile = lru_cache(16)(self._compile_afresh)
        self._awaited: set[int] = set()

    def learn(self, vocabulary: Vocabulary) -> None:
        if not self._compiler:
            self._num_words = mask_words(len(vocabulary.spellings))
            self._compiler = self._builders.submit(GrammarCompiler, vocabulary.spellings, vocabulary.eos_ids)

    def prepare(self, request: Add) -> None:
        """Build a request's matchers on another thread. It stays out of the scheduler until then."""
        self._awaited.update(state.id for state in request.sequences)
        built = asyncio.wrap_future(self._builders.submit(self._build, request))
        built.add_done_callback(lambda _: self._on_prepared(Prepared(request, built)))

    def forget(self, sequence_ids: Iterable[int] | None = None) -> None:
        """Give up on some or all of the sequences that are being prepared."""
        self._awaited.difference_update(list(self._awaited) if sequence_ids is None else sequence_ids)

    def claim(self, request: Add) -> Add:
        """A prepared request, without the sequences that were aborted meanwhile."""
        states = [state for state in request.sequences if state.id in self._awaited]
        self._awaited.difference_update(state.id for state in states)
        return replace(request, sequences=states)

    def masks(self, chunks: list[Chunk], num_rows: int) -> tuple[Masks, list[SequenceFailed]]:
        """The tokens that each chunk's row may take, which are never none, and the sequences that cannot go on."""
        live = []
        for chunk in chunks:
            sequence, constraint, row = chunk.sequence, chunk.sequence.constraint, chunk.sampling_row
            if constraint and row is not None and chunk.epoch == sequence.epoch:
                constraint.matcher.consume_tokens(sequence.tokens[constraint.num_seen :])
                constraint.num_seen = len(sequence.tokens)
                live.append((chunk, constraint.matcher, row))
        bits, rows, failures = np.zeros((num_rows, self._num_words), np.int32), [], []
        if live:
            fill_next_token_bitmask_par(self._executor, [(matcher, row) for _, matcher, row in live], bits)
        for chunk, matcher, row in live:
            sequence = chunk.sequence
            try:
                raise_if_failed(matcher)
            except GrammarError as error:
                failures.append(SequenceFailed(id=sequence.id, reason=f"its grammar cannot be followed: {error}"))
                continue
            num_generated = len(sequence.tokens) - sequence.prompt_length
            _settle(bits[row].view(np.uint32), matcher.is_accepting(), sequence.sampling, num_generated)
            rows.append(row)
            if chunk.draft:
                rows += range(row + 1, row + 1 + self._mask_drafts(sequence, chunk.draft.tokens, bits[row + 1 :]))
        return Masks(rows, bits), failures

    def _mask_drafts(self, sequence: Sequence, drafts: list[int], bits: np.ndarray) -> int:
        """Mask the row after each draft, for as long as the grammar allows them, and return how many that is."""
        constraint, sampling, count = sequence.constraint, sequence.sampling, 0
        assert constraint
        matcher, output = constraint.matcher, sequence.tokens[sequence.prompt_length :]
        while count < len(drafts) and drafts[count] not in sampling.stop_ids:
            if not matcher.try_consume_tokens([drafts[count]]):
                break
            fill_next_token_bitmask(matcher, bits, count)
            if matcher.is_error():
                break
            _settle(bits[count].view(np.uint32), matcher.is_accepting(), sampling, len(output) + count + 1)
            count += 1
        drafts[count:] = [_NEVER_SAMPLED] * (len(drafts) - count)  # The rows after these have no mask.
        if not matcher.rollback(count) or matcher.is_error():  # Not every grammar can go back.
            constraint.matcher, sequence.drafter = self._matcher_after(sampling, output), None
        return count

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(max((os.cpu_count() or 1) // 2, 1), 8))

    def _compile_afresh(self, lark: str) -> LLMatcher:
        assert self._compiler, "The vocabulary comes before any grammar."
        return self._compiler.result().compile(lark)

    def _build(self, request: Add) -> dict[int, Constraint]:
        return {
            state.id: Constraint(
                self._matcher_after(request.sampling, state.output), len(request.prompt) + len(state.output)
            )
            for state in request.sequences
            if state.id in self._awaited
        }

    def _matcher_after(self, sampling: Sampling, output: list[int]) -> LLMatcher:
        assert sampling.grammar
        matcher = self._compile(sampling.grammar.lark).deep_copy()
        for start in range(0, len(output), _TOKENS_AT_ONCE):
            matcher.consume_tokens(output[start : start + _TOKENS_AT_ONCE])
        return matcher


def _settle(mask: np.ndarray, is_complete: bool, sampling: Sampling, num_generated: int) -> None:
    """Apply to a grammar's mask what depends on the length of the output."""
    assert sampling.grammar
    budget = sampling.grammar.thinking_budget
    if budget and num_generated >= budget.tokens and mask[budget.closer >> 5] >> (budget.closer & 31) & 1:
        mask[:] = 0
        mask[budget.closer >> 5] = 1 << (budget.closer & 31)
    else:
        _settle_stops(mask, is_complete, sampling, num_generated)


def _settle_stops(mask: np.ndarray, is_complete: bool, sampling: Sampling, num_generated: int) -> None:
    """Any stop token may end a complete output. min_tokens and ignore_eos hold one back only if there is a choice."""
    assert sampling.grammar
    if is_complete:
        for token in sampling.stop_ids:
            mask[token >> 5] |= 1 << (token & 31)
    held_back = sampling.stop_ids if num_generated < sampling.min_tokens else sampling.grammar.last_resort_ids
    if allowed := [token for token in held_back if mask[token >> 5] >> (token & 31) & 1]:
        others = mask.copy()
        for token in allowed:
            others[token >> 5] ^= 1 << (token & 31)
        if others.any():
            mask[:] = others
