"""One sequence's place in its grammar and its bad words, and the mask that follows. For one thread at a time.

A matcher has seen a prefix of its sequence's output, and catches up whenever a mask is wanted. It never keeps a token
whose step may yet be dropped, so a preemption costs it nothing, and a replay only has further to catch up.
"""

import time
from functools import cached_property
from itertools import batched

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask
from msgspec import Struct

from jaxserve.protocol.messages import Sampling
from jaxserve.runtime.scheduling.plan import mask_words
from jaxserve.runtime.structured.token_rules import TokenRules
from jaxserve.text.grammars.compiler import raise_if_failed

_TOKENS_AT_ONCE = 16
"""Consuming tokens holds the GIL, so a long replay lets go of it now and then."""
_DEAD_END = "no token may come next, since bad_words and allowed_token_ids forbid all that could."


class Mask(Struct, frozen=True, kw_only=True):
    bits: np.ndarray
    """A row for the next token, and one after each draft that is allowed. Each row allows some token."""
    problem: str | None
    """Why the sequence cannot go on."""
    num_tokens: int
    """Those that the matcher had to catch up with."""
    seconds: float
    """Of processor time, so that a busy machine does not count against the grammar."""
    draft_seconds: float = 0.0
    """Of those, what the rows after drafts took."""


class Matcher:
    def __init__(self, start: LLMatcher | None, sampling: Sampling, vocab_size: int) -> None:
        """`start` is its grammar's, which is shared and never advanced. It is copied only once the sequence runs."""
        self._start, self._sampling, self._vocab_size = start, sampling, vocab_size
        self._matcher: LLMatcher | None = None
        self._recent: list[int] = []
        """As much of the output's end as bad words need."""
        self.num_seen = 0
        """Tokens of the output."""
        self.can_draft = True

    def mask_after(self, tokens: list[int], drafts: list[int]) -> Mask:
        """`tokens` are the output from `num_seen` on."""
        started_at = time.thread_time()
        bits = np.zeros((1 + len(drafts), mask_words(self._vocab_size)), np.int32)
        problem = None
        draft_seconds = 0.0
        try:
            self._catch_up(tokens)
            has_choice = self._fill(bits, [])
            if self._matcher:
                raise_if_failed(self._matcher)
            if not has_choice:
                problem = _DEAD_END
            elif drafts:
                drafts_started_at = time.thread_time()
                bits = bits[: 1 + self._fill_after_drafts(bits, drafts)]
                draft_seconds = time.thread_time() - drafts_started_at
        except Exception as error:
            problem = f"its grammar cannot be followed: {error}"
        seconds = time.thread_time() - started_at
        return Mask(bits=bits, problem=problem, num_tokens=len(tokens), seconds=seconds, draft_seconds=draft_seconds)

    @cached_property
    def _rules(self) -> TokenRules | None:
        has_any = self._sampling.allowed_ids or self._sampling.bad_words
        return TokenRules(self._sampling, self._vocab_size) if has_any else None

    def _catch_up(self, tokens: list[int]) -> None:
        if self._start:
            self._matcher = self._matcher or self._start.deep_copy()
            for batch in batched(tokens, _TOKENS_AT_ONCE):
                self._matcher.consume_tokens(list(batch))
        if self._rules and self._rules.memory:
            self._recent = (self._recent + tokens)[-self._rules.memory :]
        self.num_seen += len(tokens)

    def _fill(self, bits: np.ndarray, drafts: list[int]) -> bool:
        """Fill the row after these drafts, which the grammar has taken in. Returns whether any token may come."""
        row, sampling = len(drafts), self._sampling
        mask, num_generated = bits[row].view(np.uint32), self.num_seen + row
        if self._matcher:
            fill_next_token_bitmask(self._matcher, bits, row)
            if self._matcher.is_error():
                return False
            if _must_close_thinking(mask, sampling, num_generated):
                return True
            if self._matcher.is_accepting():  # Any stop token may end a complete output.
                for token in sampling.stop_ids:
                    mask[token >> 5] |= 1 << (token & 31)
        else:
            bits[row] = -1
        if self._rules:
            self._rules.apply(mask, self._recent + drafts)
        _hold_back_stops(mask, sampling, num_generated)
        return not self._rules or bool(mask.any())

    def _fill_after_drafts(self, bits: np.ndarray, drafts: list[int]) -> int:
        """Returns the number of rows that got a mask, and leaves the grammar's matcher as it was."""
        matcher = self._matcher
        num_consumed = num_filled = 0
        for draft in drafts:
            if draft in self._sampling.stop_ids or (matcher and not matcher.try_consume_tokens([draft])):
                break
            num_consumed += 1
            if not self._fill(bits, drafts[:num_consumed]):
                break
            num_filled += 1
        if matcher and (not matcher.rollback(num_consumed) or matcher.is_error()):  # Not every grammar can go back.
            self._matcher, self._recent, self.num_seen, self.can_draft = None, [], 0, False
        return num_filled


def _must_close_thinking(mask: np.ndarray, sampling: Sampling, num_generated: int) -> bool:
    """If so, the mask is left with the closing token alone."""
    budget = sampling.grammar.thinking_budget if sampling.grammar else None
    if not (budget and num_generated >= budget.tokens and mask[budget.closer >> 5] >> (budget.closer & 31) & 1):
        return False
    mask[:] = 0
    mask[budget.closer >> 5] = 1 << (budget.closer & 31)
    return True


def _hold_back_stops(mask: np.ndarray, sampling: Sampling, num_generated: int) -> None:
    """min_tokens and ignore_eos hold a stop token back only if there is a choice."""
    last_resorts = sampling.grammar.last_resort_ids if sampling.grammar else frozenset()
    held_back = sampling.stop_ids if num_generated < sampling.min_tokens else last_resorts
    if allowed := [token for token in held_back if mask[token >> 5] >> (token & 31) & 1]:
        others = mask.copy()
        for token in allowed:
            others[token >> 5] ^= 1 << (token & 31)
        if others.any():
            mask[:] = others
