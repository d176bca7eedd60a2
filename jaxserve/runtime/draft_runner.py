"""Runs a second, cheaper model beside the first: a draft model, or the first one's MTP head.

The drafting model has a pool of its own with the same page numbers, so the prefix cache, preemption and swap cover it
with no accounting. Nothing that goes wrong in it can change a token.

    its passes, one for each draft ──▶ the target's forward pass ──▶ it follows the step's tokens ──▶ the target samples
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from msgspec.structs import replace

from jaxserve.messages import Sampling
from jaxserve.runtime.plan import NO_SCORES, ON_DEVICE, SAMPLE, Fetch, Plan, Sample, SlotLoad
from jaxserve.runtime.runner import Runner


class _Span(NamedTuple):
    slot: int
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def last(self, count: int) -> "_Span":
        return _Span(self.slot, self.end - count, self.tokens[len(self.tokens) - count :])


class DraftingRunner(Runner):
    """The target's runner. It fills in a plan's drafts with the help of `draft`."""

    def __init__(self, draft: Runner, *arguments: Any) -> None:
        self.draft = draft
        super().__init__(*arguments)
        windows = self._limits.windows
        self._table_index = windows.index(None if None in windows else max(filter(None, windows)))

    def release(self) -> None:
        self.draft.release()
        super().release()

    def reset(self) -> None:
        super().reset()
        self.draft.reset()
        self._pages: dict[int, list[int]] = {}
        self._first: dict[int, int] = {}
        """By slot: the first position that its sequence computed there."""
        self._owed: list[_Span] = []
        """Last drafts, which the draft model needs to compute only if they were kept."""
        self._cells = _HiddenCells(self._limits.num_slots, self._shapes.hidden_cells - self._largest_step)

    def forward(self, plan: Plan) -> Sample:
        spans = list(_spans(plan))
        self._prepare_draft(plan, spans)
        targets = self._cells.assign(spans) if self._shapes.hidden_cells else []
        if drafts := self._propose([span for span in spans if span.slot in plan.draft_counts], plan):
            for span in spans:
                if tokens := drafts.get(span.slot):
                    span.tokens[-len(tokens) :] = tokens
            plan.token_ids = [token for span in spans for token in span.tokens]
        self.prepare(plan)
        sample = self.compute(plan, hidden_targets=targets)
        self._follow(spans, plan)
        return sample

    @property
    def _largest_step(self) -> int:
        return self._limits.token_buckets.sizes[-1]

    def _prepare_draft(self, plan: Plan, spans: list[_Span]) -> None:
        starts, size = {span.slot: span.start for span in spans}, self._limits.page_size
        self._pass([span for span in self._owed if starts.get(span.slot, span.end) == span.end])
        self._owed, loads = [], list(map(self._load_for_draft, plan.loads))
        self.draft.prepare(Plan(transfers=plan.transfers, rollbacks=plan.rollbacks, loads=loads, backups=plan.backups))
        for load in loads:
            self._pages[load.slot], self._first[load.slot] = load.cached_pages[0][:], len(load.cached_pages[0]) * size
        pages, offset = plan.token_pages[self._table_index], 0
        for slot, start, tokens in spans:
            held = self._pages[slot]
            held += pages[offset + len(held) * size - start : offset + len(tokens) : size]
            offset += len(tokens)

    def _load_for_draft(self, load: SlotLoad) -> SlotLoad:
        """With the target's noise, a draft model that resembles it draws the same token at any temperature."""
        given = load.sampling
        sampling = Sampling(
            max_tokens=0,
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            min_p=given.min_p,
            is_long=given.is_long,
        )
        return replace(load, sampling=sampling, cached_pages=[load.cached_pages[self._table_index]])

    def _propose(self, spans: list[_Span], plan: Plan) -> dict[int, list[int]]:
        counts, passes, pending = plan.draft_counts, [], self._last_tokens
        spans = [span._replace(tokens=span.tokens[: -counts[span.slot]]) for span in spans]
        while spans:
            passes.append((spans, self._pass(spans, pending=pending, samples=True)))
            spans = [_Span(span.slot, span.end, [ON_DEVICE]) for span in spans if counts[span.slot] > len(passes)]
            pending = None
        self.draft.prepare(Plan(rollbacks=plan.backups))
        drafts: dict[int, list[int]] = {slot: [] for slot in counts}
        for spans, fetch in passes:
            assert fetch
            for span, token in zip(spans, fetch().tokens, strict=True):
                drafts[span.slot].append(token if 0 <= token < self._vocab_size else 0)
        return drafts

    def _follow(self, spans: list[_Span], plan: Plan) -> None:
        if self._shapes.hidden_cells:  # No hidden state is known from before a sequence's first computed token.
            spans = [span.last(len(span.tokens) - (span.start == self._first[span.slot])) for span in spans]
        elif not self.draft.cache.recurrent:
            self._owed = [span.last(1) for span in spans if span.slot in plan.draft_counts]
            spans = [span for span in spans if span.slot not in plan.draft_counts]
        self._pass([span for span in spans if span.tokens], pending=self._last_tokens, saves=plan.saves)

    def _pass(
        self,
        spans: list[_Span],
        *,
        pending: jax.Array | None = None,
        samples: bool = False,
        saves: list[tuple[int, int]] | None = None,
    ) -> Fetch | None:
        """Run the drafting model over some tokens."""
        if not spans:
            return None
        plan, size, lag = Plan(token_pages=[[]], saves=saves or []), self._limits.page_size, self.draft.lag
        for slot, start, tokens in spans:
            pages, positions = self._pages[slot], range(start - lag, start - lag + len(tokens))
            plan.slots.append(slot)
            plan.token_counts.append(len(tokens))
            plan.context_lengths.append(positions.stop)
            plan.token_ids += tokens
            plan.token_pages[0] += [pages[position // size] for position in positions]
            plan.row_tokens += [len(plan.token_ids) - 1] * samples
        plan.row_targets, plan.row_alternatives = [SAMPLE] * len(plan.row_tokens), [NO_SCORES] * len(plan.row_tokens)
        if not lag:
            return self.draft.compute(plan, pending=pending)(None)
        # The head's own output stands in for the hidden state of a draft.
        sources, targets = self._cells.of(spans, shift=-1), self._cells.of(spans, shift=0) if samples else []
        self.draft.cache = self.draft.cache._replace(hidden=self.cache.hidden)
        fetch = self.draft.compute(plan, pending=pending, hidden_sources=sources, hidden_targets=targets)(None)
        self.cache = self.cache._replace(hidden=self.draft.cache.hidden)
        return fetch


class _HiddenCells:
    """Where hidden states are kept. Each slot has a ring for its latest, and a long chunk's others last for a step."""

    def __init__(self, num_slots: int, in_rings: int) -> None:
        self._ring, self._in_rings, self._turns = in_rings // num_slots, in_rings, [0] * num_slots
        self._in_this_step: dict[int, tuple[int, list[int]]] = {}

    def assign(self, spans: list[_Span]) -> list[int]:
        """A cell for each token of a step. The cell of the token before each span is left alone."""
        self._in_this_step, spare = {}, self._in_rings
        for span in spans:
            slot, start, tokens = span
            cells = [self._in_ring(slot, start - 1)]
            if len(tokens) < self._ring:
                cells += [self._in_ring(slot, position) for position in range(start, span.end)]
            else:
                self._turns[slot] += self._in_ring(slot, span.end - 1) == cells[0]
                cells += [*range(spare, spare := spare + len(tokens) - 1), self._in_ring(slot, span.end - 1)]
            self._in_this_step[slot] = start - 1, cells
        return self.of(spans, shift=0)

    def of(self, spans: list[_Span], *, shift: int) -> list[int]:
        found = []
        for span in spans:
            first, cells = self._in_this_step[span.slot]
            found += cells[span.start + shift - first : span.end + shift - first]
        return found

    def _in_ring(self, slot: int, position: int) -> int:
        return slot * self._ring + (position + self._turns[slot]) % self._ring


def _spans(plan: Plan) -> Iterator[_Span]:
    offset = 0
    for slot, count, length in zip(plan.slots, plan.token_counts, plan.context_lengths, strict=True):
        yield _Span(slot, length - count, plan.token_ids[offset : (offset := offset + count)])
