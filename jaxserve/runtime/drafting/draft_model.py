"""Drafts from a second, cheaper model.

It has a pool of its own with the target's page numbers, so the prefix cache, preemption and swap cover it with no
accounting. Nothing that goes wrong in it can change a token.

    its passes, one for each draft ──▶ the target's forward pass ──▶ it follows the step's tokens ──▶ the target samples
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from msgspec.structs import replace

from jaxserve.protocol.messages import Sampling
from jaxserve.runtime.drafting.proposer import Proposer
from jaxserve.runtime.scheduling.plan import (
    NO_SCORES,
    ON_DEVICE,
    SAMPLE,
    Drafts,
    Fetch,
    Forward,
    Plan,
    Sample,
    SlotLoad,
)
from jaxserve.sampling_params import KNOBS


class Span(NamedTuple):
    """Some tokens of the sequence in a slot."""

    slot: int
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def last(self, count: int) -> "Span":
        return Span(self.slot, self.end - count, self.tokens[len(self.tokens) - count :])


class DraftModel(Proposer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._page_size = self.shapes.limits.page_size
        windows = self.shapes.limits.windows
        self._widest_table = windows.index(None if None in windows else max(filter(None, windows)))
        self._pages: dict[int, list[int]] = {}
        self._owed: list[Span] = []
        """Last drafts, which the draft model needs to compute only if they were kept."""

    def reset(self) -> None:
        super().reset()
        self._owed = []

    def forward(self, plan: Plan) -> Forward:
        spans = list(_spans_of(plan))
        self._prepare(plan, spans)
        drafts = self._propose(plan, spans)
        if drafts:
            plan = plan.with_drafts(drafts)
            spans = list(_spans_of(plan))
        sample = self._run_target(plan)
        followed = self._to_follow(plan, spans)
        if followed:
            self._run_draft(followed, pending=self.target.last_tokens, saves=plan.saves)
        return Forward(sample, drafts)

    def _prepare(self, plan: Plan, spans: list[Span]) -> None:
        """Do to the draft model's caches what the plan does to the target's, and learn the step's pages."""
        starts = {span.slot: span.start for span in spans}
        kept = [span for span in self._owed if starts.get(span.slot, span.end) == span.end]
        if kept:
            self._run_draft(kept)
        loads = [self._load_for_draft(load) for load in plan.loads]
        self.draft.prepare(Plan(transfers=plan.transfers, rollbacks=plan.rollbacks, loads=loads, backups=plan.backups))
        for load in loads:
            self._pages[load.slot] = load.cached_pages[0][:]
        token_pages = plan.token_pages[self._widest_table]
        offset = 0
        for slot, start, tokens in spans:
            first_without_a_page = offset + len(self._pages[slot]) * self._page_size - start
            offset += len(tokens)
            self._pages[slot] += token_pages[first_without_a_page : offset : self._page_size]

    def _load_for_draft(self, load: SlotLoad) -> SlotLoad:
        """With the target's noise, a draft model that resembles it draws the same token at any temperature."""
        given = load.sampling
        knobs = {name: value for name, value in given.knobs.items() if not KNOBS[name].adjusts_logits}
        sampling = Sampling(max_tokens=0, knobs=knobs, top_k=given.top_k, is_long=given.is_long)
        return replace(load, sampling=sampling, cached_pages=[load.cached_pages[self._widest_table]])

    def _propose(self, plan: Plan, spans: list[Span]) -> Drafts:
        counts = plan.draft_counts
        spans = [span._replace(tokens=span.tokens[: -counts[span.slot]]) for span in spans if span.slot in counts]
        pending: jax.Array | None = self.target.last_tokens
        passes = []
        while spans:
            passes.append((spans, self._run_draft(spans, pending=pending, samples=True)))
            spans = [Span(span.slot, span.end, [ON_DEVICE]) for span in spans if counts[span.slot] > len(passes)]
            pending = None
        self.draft.prepare(Plan(rollbacks=plan.backups))
        drafts: Drafts = {slot: [] for slot in counts}
        for spans, fetch in passes:
            for span, token in zip(spans, fetch().tokens, strict=True):
                drafts[span.slot].append(token if 0 <= token < self.vocab_size else 0)
        return drafts

    def _run_target(self, plan: Plan) -> Sample:
        return self.target.forward(plan)

    def _to_follow(self, plan: Plan, spans: list[Span]) -> list[Span]:
        """The step's tokens that the draft model has yet to compute."""
        if self.draft.cache.recurrent:  # It has gone back to before its drafts.
            return spans
        self._owed = [span.last(1) for span in spans if span.slot in plan.draft_counts]
        return [span for span in spans if span.slot not in plan.draft_counts]

    def _run_draft(
        self,
        spans: list[Span],
        *,
        pending: jax.Array | None = None,
        samples: bool = False,
        saves: list[tuple[int, int]] | None = None,
    ) -> Fetch:
        plan = Plan(token_pages=[[]], saves=saves or [])
        for slot, start, tokens in spans:
            pages = self._pages[slot]
            first = start - self.draft.position_offset
            positions = range(first, first + len(tokens))
            plan.slots.append(slot)
            plan.token_counts.append(len(tokens))
            plan.context_lengths.append(positions.stop)
            plan.token_ids += tokens
            plan.token_pages[0] += [pages[position // self._page_size] for position in positions]
            if samples:
                plan.add_row(len(plan.token_ids) - 1, SAMPLE, NO_SCORES)
        return self._compute_draft(plan, spans, pending)

    def _compute_draft(self, plan: Plan, spans: list[Span], pending: jax.Array | None) -> Fetch:
        return self.draft.compute(plan, pending=pending)(None)


def _spans_of(plan: Plan) -> Iterator[Span]:
    offset = 0
    for slot, count, length in zip(plan.slots, plan.token_counts, plan.context_lengths, strict=True):
        yield Span(slot, length - count, plan.token_ids[offset : offset + count])
        offset += count
