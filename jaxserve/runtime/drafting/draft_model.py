"""Drafts from a second, cheaper model.

It has a pool of its own with the target's page numbers, so the prefix cache, preemption and the store cover it with
no accounting. Nothing that goes wrong in it can change a token. Its drafts reach its own next pass, and the target,
through the ring of recent tokens on the device, so all this is dispatched without a wait:

    its passes, one for each draft ──▶ the target's forward pass ──▶ it follows the step's tokens ──▶ the target samples
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from jaxserve.models.decoder import Decoder
from jaxserve.protocol.messages import Sampling
from jaxserve.runtime.drafting.proposer import Proposer
from jaxserve.runtime.execution.shapes import Shapes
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
        self._owed: set[int] = set()
        """The slots whose last step had drafts. The draft model has not computed the last of them."""
        self._replay_ends: dict[int, int] = {}
        """By unsettled slot of this step: the planned position of its first token that is no replay."""

    @staticmethod
    def target_shapes(shapes: Shapes, draft: Decoder) -> Shapes:
        shapes = Proposer.target_shapes(shapes, draft)
        limits = shapes.limits
        assert limits.speculation
        # To catch up, it needs a sequence's earlier pages, and no state from before them.
        may_rest = None in limits.windows and not draft.cache_layout.num_recurrent_layers
        settings = dataclasses.replace(limits.speculation, may_rest=may_rest)
        return dataclasses.replace(shapes, limits=dataclasses.replace(limits, speculation=settings))

    def forward(self, plan: Plan) -> Forward:
        spans = list(_spans_of(plan))
        self._replay_ends = {
            span.slot: span.start + plan.unsettled[span.slot] for span in spans if span.slot in plan.unsettled
        }
        self.draft.recent = self.target.recent
        self._prepare(plan, spans)
        if plan.catch_ups:
            self._run_draft([Span(slot, start, tokens) for slot, start, tokens, _ in plan.catch_ups])
        spans = self._own_spans(plan, spans)
        drafts = self._propose(plan, spans)
        self.target.recent = self.draft.recent
        sample = self._run_target(plan)
        followed = self._to_follow(plan, spans)
        if followed:
            self._run_draft(followed, saves=plan.saves)
        return Forward(sample, drafts)

    def _prepare(self, plan: Plan, spans: list[Span]) -> None:
        """Do to the draft model's caches what the plan does to the target's, and learn the step's pages."""
        loads = [self._load_for_draft(load) for load in plan.loads]
        self.draft.prepare(replace(plan, adapters={}, loads=loads))
        for load in loads:
            self._pages[load.slot] = load.cached_pages[0][:]
        for catch_up in plan.catch_ups:
            self._pages[catch_up.slot] = catch_up.pages[:]
        token_pages = plan.token_pages[self._widest_table]
        ends = dict(zip(plan.slots, accumulate(plan.token_counts), strict=True))
        for span in spans:
            pages = self._pages[span.slot]
            first_without_a_page = ends[span.slot] - span.end + len(pages) * self._page_size
            pages += token_pages[first_without_a_page : ends[span.slot] : self._page_size]

    def _load_for_draft(self, load: SlotLoad) -> SlotLoad:
        """With the target's noise, a draft model that resembles it draws the same token at any temperature."""
        given = load.sampling
        knobs = {name: value for name, value in given.knobs.items() if not KNOBS[name].adjusts_logits}
        sampling = Sampling(max_tokens=0, knobs=knobs, top_k=given.top_k, is_long=given.is_long)
        return replace(load, sampling=sampling, cached_pages=[load.cached_pages[self._widest_table]])

    def _own_spans(self, plan: Plan, spans: list[Span]) -> list[Span]:
        """What the draft model has to compute of the step's tokens, and of those before them."""
        if self.draft.cache.recurrent:
            return spans
        replaying = {slot for slot, _ in plan.rollbacks if slot not in plan.unsettled}
        self._owed.difference_update(plan.left_out, replaying, [load.slot for load in plan.loads])
        own = []
        owed = []
        for span in spans:
            span = span.last(len(span.tokens) - plan.unsettled.get(span.slot, 0))  # Only a recurrent state replays.
            if span.slot in self._owed and span.slot in plan.draft_counts:
                span = Span(span.slot, span.start - 1, [ON_DEVICE, *span.tokens])
            elif span.slot in self._owed:  # A full step has no room for one more.
                owed.append(Span(span.slot, span.start - 1, [ON_DEVICE]))
            own.append(span)
        self._owed.difference_update(plan.slots)
        if owed:
            self._run_draft(owed)
        return own

    def _propose(self, plan: Plan, spans: list[Span]) -> Callable[[], Drafts]:
        counts = plan.draft_counts
        spans = [span._replace(tokens=span.tokens[: -counts[span.slot]]) for span in spans if span.slot in counts]
        passes = []
        while spans:
            passes.append((spans, self._run_draft(spans, samples=True)))
            spans = [Span(span.slot, span.end, [ON_DEVICE]) for span in spans if counts[span.slot] > len(passes)]
        self.draft.prepare(Plan(rollbacks=plan.backups))

        @cache
        def wait_for_drafts() -> Drafts:
            drafts: Drafts = {slot: [] for slot in counts}
            for spans, fetch in passes:
                for span, token in zip(spans, fetch().tokens, strict=True):
                    drafts[span.slot].append(min(max(token, 0), self.vocab_size - 1))  # As the target reads it.
            return drafts

        return wait_for_drafts

    def _run_target(self, plan: Plan) -> Sample:
        return self.target.forward(plan)

    def _to_follow(self, plan: Plan, spans: list[Span]) -> list[Span]:
        """The step's tokens that the draft model has yet to compute."""
        if self.draft.cache.recurrent:  # It has gone back to before its drafts.
            return spans
        self._owed.update(plan.draft_counts)
        return [span for span in spans if span.slot not in plan.draft_counts]

    def _run_draft(
        self, spans: list[Span], *, samples: bool = False, saves: list[tuple[int, int]] | None = None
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
            if slot in self._replay_ends:
                replayed = max(self._replay_ends[slot] - start, 0)
                plan.unsettled[slot] = replayed if self.draft.cache.recurrent else 0
            if samples:
                plan.add_row(len(plan.token_ids) - 1, SAMPLE, NO_SCORES)
        return self._compute_draft(plan, spans)

    def _compute_draft(self, plan: Plan, spans: list[Span]) -> Fetch:
        return self.draft.compute(plan)(None)


def _spans_of(plan: Plan) -> Iterator[Span]:
    """But for the slots that are left out."""
    left_out = set(plan.left_out)
    offset = 0
    for slot, count, length in zip(plan.slots, plan.token_counts, plan.context_lengths, strict=True):
        if slot not in left_out:
            yield Span(slot, length - count, plan.token_ids[offset : offset + count])
        offset += count
