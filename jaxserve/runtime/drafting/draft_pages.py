"""Lets a draft model rest while drafts would not pay, and catch up when they would again.

It shares the model's page numbers. A page that is written while it rests *lacks* its keys, and a sequence with such a
page is *behind*, and gets no drafts. Nothing here can change a token.
"""

import numpy as np

from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Plan
from jaxserve.runtime.scheduling.sequence import Sequence
from jaxserve.runtime.scheduling.step import Step


class DraftPages:
    def __init__(self, limits: Limits) -> None:
        assert limits.speculation
        self._limits = limits
        self._cost = limits.speculation.cost
        self._table = limits.windows.index(None)
        self._lacks = np.zeros(limits.num_pages, bool)
        self._host_lacks = np.zeros(limits.num_host_pages, bool)
        self._behind: dict[int, int] = {}
        """By slot: the first position that the draft model has not computed."""

    def is_behind(self, sequence: Sequence) -> bool:
        return sequence.slot in self._behind

    def share_out(self, step: Step, least_chance: float) -> None:
        """Say in a finished plan which sequences the draft model leaves out, and which it catches up with."""
        plan = step.plan
        self._note_moves(plan)
        budget = self._catch_up_budget(plan)
        for chunk, count, end in zip(step.chunks, plan.token_counts, plan.context_lengths, strict=True):
            sequence = chunk.sequence
            slot = sequence.slot
            start = end - count
            is_drafting = slot in plan.draft_counts or slot in plan.unsettled
            is_wanted = is_drafting or (sequence.drafter is not None and sequence.drafter.acceptance >= least_chance)
            if not is_wanted:
                start = max(start - 1, 0)  # The token before may have been a last draft, which it has not computed.
                self._behind.setdefault(slot, start)
            elif slot in self._behind:
                budget -= self._catch_up(plan, sequence, start, budget)
            if slot in self._behind:
                plan.left_out.append(slot)
            self._mark(sequence, start, end, lacks=slot in self._behind)

    def _note_moves(self, plan: Plan) -> None:
        for to_host, page, host_page in plan.transfers:
            if to_host:
                self._host_lacks[host_page] = self._lacks[page]
            else:
                self._lacks[page] = self._host_lacks[host_page]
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
        first = min(self._behind[sequence.slot], start)
        tokens_to_come = sequence.prompt_length + sequence.sampling.max_tokens - start
        if (start - first) * self._cost > tokens_to_come:  # It would take longer than finishing without drafts.
            return 0
        end = min(first + budget, start)
        if end > first:
            plan.catch_ups.append((sequence.slot, first, sequence.tokens[first:end]))
        self._behind[sequence.slot] = end
        if end == start:
            del self._behind[sequence.slot]
        self._mark(sequence, first, end - end % self._limits.page_size, lacks=False)
        return end - first

    def _mark(self, sequence: Sequence, start: int, end: int, *, lacks: bool) -> None:
        page_size = self._limits.page_size
        for page in sequence.tables[self._table][start // page_size : -(-end // page_size)]:
            self._lacks[page] = lacks
