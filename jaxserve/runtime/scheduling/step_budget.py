"""What one step may spend. Decodes and drafts are paid for first, and prefills share what is left.

A new budget is a subclass of `Budget`, and an entry in `StepBudget._budgets`.
"""

import math
from dataclasses import dataclass

from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.sequence import Sequence

type Share = tuple[Sequence, int]
"""A sequence, and a number of its next tokens."""


@dataclass(slots=True)
class Budget:
    """Each token costs one, unless a subclass says otherwise."""

    left: int

    def affordable(self, sequence: Sequence, num_tokens: int) -> int:
        """How many of a sequence's next `num_tokens` can be paid for."""
        return min(num_tokens, self.left)

    def spend(self, sequence: Sequence, num_tokens: int) -> None:
        self.left -= num_tokens


class _Rows(Budget):
    """Rows of logits. A prompt that is being scored takes one for each token, and any other one in all."""

    def affordable(self, sequence: Sequence, num_tokens: int) -> int:
        if sequence.is_scoring:
            return min(num_tokens, self.left)
        return num_tokens if self.left else 0

    def spend(self, sequence: Sequence, num_tokens: int) -> None:
        self.left -= num_tokens if sequence.is_scoring else 1


class StepBudget:
    def __init__(self, limits: Limits, max_tokens: int) -> None:
        self._limits = limits
        self._max_tokens = max_tokens
        self._tokens = Budget(max_tokens)
        self._rows = _Rows(limits.row_buckets.sizes[-1])
        self._budgets = [self._tokens, self._rows]

    @property
    def tokens_left(self) -> int:
        return self._tokens.left

    def spend_on_decodes(self, decodes: list[Share]) -> list[Share]:
        """Returns those that fit."""
        shares = decodes[: self._tokens.left]
        self._tokens.left -= len(shares)
        self._rows.left -= len(shares)
        return shares

    def spend_on_drafts(self, sequence: Sequence, num_drafts: int) -> None:
        self._tokens.left -= sequence.backlog + num_drafts
        self._rows.left -= 1 + num_drafts

    def spend_on_prefills(self, wanted: list[Share]) -> list[Share]:
        """Returns what each gets, in the order given. Call it last."""
        if self._tokens.left < self._max_tokens:
            wanted = self._within_the_time(wanted)
        self._avoid_padding(wanted)
        shares = []
        for sequence, num_tokens in wanted:
            for budget in self._budgets:
                num_tokens = budget.affordable(sequence, num_tokens)
            if num_tokens:
                for budget in self._budgets:
                    budget.spend(sequence, num_tokens)
                shares.append((sequence, num_tokens))
        return shares

    def _within_the_time(self, wanted: list[Share]) -> list[Share]:
        """A token deep in a long prompt costs several, so fewer are taken while streams wait for the step to end."""
        time_left = float(self._tokens.left)
        shares = []
        for sequence, num_tokens in wanted:
            if time_left <= 0:
                break
            price = 1 + sequence.num_dispatched / self._limits.keys_per_token
            affordable = min(num_tokens, math.ceil(time_left / price))
            time_left -= affordable * price
            shares.append((sequence, affordable))
        return shares

    def _avoid_padding(self, wanted: list[Share]) -> None:
        """Give up the tokens that would take the step only a little way into a larger bucket."""
        spent = self._max_tokens - self._tokens.left
        size = min(spent + sum(num_tokens for _, num_tokens in wanted), self._max_tokens)
        size = self._limits.token_buckets.cut(size, keep=spent, tolerated_padding=self._limits.tolerated_padding)
        self._tokens.left = size - spent
