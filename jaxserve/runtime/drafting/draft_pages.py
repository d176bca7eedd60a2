"""Lets a draft model rest while drafts would not pay, and catch up when they would again.

It shares the model's page numbers. A page that is written while it rests *lacks* its keys, and a sequence with such a
page is *behind*, and gets no drafts. Nothing here can change a token.
"""

from itertools import compress

import numpy as np

from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import CatchUp, Plan
from jaxserve.runtime.scheduling.sequence import Sequence
from jaxserve.runtime.scheduling.step import Step


class DraftPages:
    def __init__(self, limits: Limits, lacks: np.ndarray) -> None:
        assert limits.speculation
        self._limits = limits
        self._cost = limits.speculation.cost
        self._table = limits.windows.index(None)
        self._lacks = lacks
        """By page. The store keeps this with each."""
        self._behind: dict[int, int] = {}
        """By slot: the first position that the draft model has not computed."""

    def is_behind(self, sequence: Sequence) -> bool:
        return sequence.slot in self._behind

    def share_out(self, step: Step, least_chance: float) -> None:
        """Say in a finished plan which sequences the draft model leaves out, and which it catches up with."""
        plan = step.plan
        self._note_loads(plan)
        budget = self._catch_up_budget(plan)
        for chunk, count, end in zip(step.chunks, plan.token_counts, plan.context_lengths, strict=True):
            sequence = chunk.sequence
            slot = sequence.slot
            is_promising = sequence.drafter is not None and sequence.drafter.acceptance >= least_chance
            if slot in self._behind:
                if is_promising:
                    budget -= self._catch_up(plan, sequence, end - count, budget)
            elif not (is_promising or slot in plan.draft_counts or slot in plan.unsettled):
                self._fall_behind(sequence, end - count)
        is_left_out = [slot in self._behind for slot in plan.slots]
        plan.left_out = list(compress(plan.slots, is_left_out))
        self._lacks[plan.token_pages[self._table]] = np.repeat(is_left_out, plan.token_counts)

    def _fall_behind(self, sequence: Sequence, start: int) -> None:
        first = max(start - 1, 0)  # The token before may have been a last draft, which it has not computed.
        self._behind[sequence.slot] = first
        self._lacks[sequence.tables[self._table][first // self._limits.page_size]] = True

    def _note_loads(self, plan: Plan) -> None:
        for load in plan.loads:
            self._behind.pop(load.slot, None)
            lacking = np.flatnonzero(self._lacks[load.cached_pages[self._table]])
            if len(lacking):
                self._behind[load.slot] = int(lacking[0]) * self._limits.page_size

    def _catch_up_budget(self, plan: Plan) -> int:
        """The draft model's tokens that take as long as the step itself, or that fill its largest bucket."""
        step_time = self._limits.tokens_per_weight_read + len(plan.token_ids)
        largest = self._limits.token_buckets.sizes[-1]
        return largest if self._cost * largest <= step_time else int(step_time / self._cost)

    def _catch_up(self, plan: Plan, sequence: Sequence, start: int, budget: int) -> int:
        """Towards `start`, where the sequence's part of the step begins. Returns the tokens spent."""
        first = self._behind[sequence.slot]
        tokens_to_come = sequence.prompt_length + sequence.sampling.max_tokens - start
        if (start - first) * self._cost > tokens_to_come:  # It would take longer than finishing without drafts.
            return 0
        end = min(first + budget, start)
        if end > first:
            page_size = self._limits.page_size
            pages = sequence.tables[self._table][: -(-end // page_size)]
            own = set(pages[first // page_size :])
            if any(own.intersection(other.pages[other.start // page_size :]) for other in plan.catch_ups):
                return 0  # Two sequences would write a page that they share in one pass.
            plan.catch_ups.append(CatchUp(sequence.slot, first, sequence.tokens[first:end], pages))
            self._lacks[pages[first // page_size : end // page_size]] = False
            self._behind[sequence.slot] = end
        if end == start:
            del self._behind[sequence.slot]
        return end - first
