"""One sequence's place in its grammar, and the mask that follows from it. One thread at a time may use a Matcher.

A matcher has seen a prefix of its sequence's output, and catches up whenever a mask is wanted. It never keeps a token
whose step may yet be dropped, so a preemption costs it nothing, and a replay only has further to catch up.
"""

import time
from itertools import batched

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask
from msgspec import Struct

from jaxserve.protocol.messages import Sampling
from jaxserve.text.grammars.compiler import raise_if_failed

_TOKENS_AT_ONCE = 16
"""Consuming tokens holds the GIL, so a long replay lets go of it now and then."""


class Mask(Struct, frozen=True, kw_only=True):
    bits: np.ndarray
    """A row for the next token, and one after each draft that the grammar allows. Each row allows some token."""
    problem: str | None
    """Why the sequence cannot go on."""
    num_tokens: int
    """Those that the matcher had to catch up with."""
    seconds: float
    """Of processor time, so that a busy machine does not count against the grammar."""
    draft_seconds: float = 0.0
    """Of those, what the rows after drafts took."""


class Matcher:
    def __init__(self, start: LLMatcher, sampling: Sampling, num_words: int) -> None:
        """`start` is shared and never advanced. It is copied only once the sequence runs."""
        self._start, self._sampling, self._num_words = start, sampling, num_words
        self._matcher: LLMatcher | None = None
        self.num_seen = 0
        """Tokens of the output."""
        self.can_draft = True

    def mask_after(self, tokens: list[int], drafts: list[int]) -> Mask:
        """`tokens` are the output from `num_seen` on."""
        started_at = time.thread_time()
        bits = np.zeros((1 + len(drafts), self._num_words), np.int32)
        problem = None
        draft_seconds = 0.0
        try:
            matcher = self._catch_up(bits, tokens)
            if drafts:
                drafts_started_at = time.thread_time()
                bits = bits[: 1 + self._fill_after_drafts(matcher, bits[1:], drafts)]
                draft_seconds = time.thread_time() - drafts_started_at
        except Exception as error:
            problem = f"its grammar cannot be followed: {error}"
        seconds = time.thread_time() - started_at
        return Mask(bits=bits, problem=problem, num_tokens=len(tokens), seconds=seconds, draft_seconds=draft_seconds)

    def _catch_up(self, bits: np.ndarray, tokens: list[int]) -> LLMatcher:
        """Take in the tokens, and fill the first row."""
        matcher = self._matcher = self._matcher or self._start.deep_copy()
        for batch in batched(tokens, _TOKENS_AT_ONCE):
            matcher.consume_tokens(list(batch))
        self.num_seen += len(tokens)
        fill_next_token_bitmask(matcher, bits, 0)
        raise_if_failed(matcher)
        _settle(bits[0].view(np.uint32), matcher.is_accepting(), self._sampling, self.num_seen)
        return matcher

    def _fill_after_drafts(self, matcher: LLMatcher, bits: np.ndarray, drafts: list[int]) -> int:
        """Returns the number of rows that got a mask, and leaves the matcher as it was."""
        count = 0
        for draft in drafts:
            if draft in self._sampling.stop_ids or not matcher.try_consume_tokens([draft]):
                break
            fill_next_token_bitmask(matcher, bits, count)
            if matcher.is_error():
                break
            _settle(bits[count].view(np.uint32), matcher.is_accepting(), self._sampling, self.num_seen + count + 1)
            count += 1
        if not matcher.rollback(count) or matcher.is_error():  # Not every grammar can go back.
            self._matcher, self.num_seen, self.can_draft = None, 0, False
        return count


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
