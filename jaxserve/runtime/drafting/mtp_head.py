"""Drafts from an MTP or EAGLE-3 head: a draft model that takes each token with the hidden state of the one before."""

from typing import Any

from jaxserve.models.decoder import Decoder
from jaxserve.runtime.drafting.draft_model import DraftModel, Span
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.plan import Fetch, Plan, Sample
from jaxserve.runtime.startup import sizing


class MtpHead(DraftModel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cells = _HiddenCells(self.shapes)
        self._first_computed: dict[int, int] = {}
        """By slot: the first position that its sequence computed there."""

    @staticmethod
    def target_shapes(shapes: Shapes, draft: Decoder) -> Shapes:
        return sizing.making_room_for(draft, shapes, is_mtp_head=True)

    def _prepare(self, plan: Plan, spans: list[Span]) -> None:
        super()._prepare(plan, spans)
        for load in plan.loads:
            self._first_computed[load.slot] = len(load.cached_pages[0]) * self._page_size
        self._cells.assign(spans)

    def _run_target(self, plan: Plan) -> Sample:
        self.target.prepare(plan)
        return self.target.compute(plan, hidden_targets=self._cells.of_the_step)

    def _to_follow(self, plan: Plan, spans: list[Span]) -> list[Span]:
        """No hidden state is known from before a sequence's first computed token, so the head skips that one."""
        spans = [span.last(len(span.tokens) - (span.start == self._first_computed[span.slot])) for span in spans]
        return [span for span in spans if span.tokens]

    def _compute_draft(self, plan: Plan, spans: list[Span]) -> Fetch:
        sources = self._cells.of(spans, shift=-1)
        # The head's own output stands in for the hidden state of a draft.
        targets = self._cells.of(spans, shift=0) if plan.row_tokens else []
        self.draft.cache = self.draft.cache._replace(hidden=self.target.cache.hidden)
        fetch = self.draft.compute(plan, hidden_sources=sources, hidden_targets=targets)(None)
        self.target.cache = self.target.cache._replace(hidden=self.draft.cache.hidden)
        return fetch


class _HiddenCells:
    """Where hidden states are kept. Each slot has a ring for its latest, and a long chunk's others last for a step."""

    def __init__(self, shapes: Shapes) -> None:
        self._ring_size = shapes.hidden_ring
        self._num_in_rings = shapes.hidden_ring * shapes.limits.num_slots
        self._turns = [0] * shapes.limits.num_slots
        self._by_slot: dict[int, tuple[int, list[int]]] = {}
        """The position before the slot's tokens in this step, and the cells from there on."""
        self.of_the_step: list[int] = []

    def assign(self, spans: list[Span]) -> None:
        """Give each token of a step a cell. The cell of the token before each span is left alone."""
        self._by_slot = {}
        spare = self._num_in_rings
        for span in spans:
            slot, start, tokens = span
            cells = [self._in_ring(slot, start - 1)]
            if len(tokens) < self._ring_size:
                cells += [self._in_ring(slot, position) for position in range(start, span.end)]
            else:
                self._turns[slot] += self._in_ring(slot, span.end - 1) == cells[0]
                cells += [*range(spare, spare + len(tokens) - 1), self._in_ring(slot, span.end - 1)]
                spare += len(tokens) - 1
            self._by_slot[slot] = start - 1, cells
        self.of_the_step = self.of(spans, shift=0)

    def of(self, spans: list[Span], *, shift: int) -> list[int]:
        found = []
        for span in spans:
            first, cells = self._by_slot[span.slot]
            found += cells[span.start + shift - first : span.end + shift - first]
        return found

    def _in_ring(self, slot: int, position: int) -> int:
        return slot * self._ring_size + (position + self._turns[slot]) % self._ring_size
