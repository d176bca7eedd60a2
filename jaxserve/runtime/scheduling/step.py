"""A step in the making or in flight: its plan, and which sequence each part of it belongs to."""

from dataclasses import dataclass, field

from msgspec import Struct

from jaxserve.runtime.scheduling.pictures import TowerStep
from jaxserve.runtime.scheduling.plan import NO_SCORES, ON_DEVICE, SAMPLE, Plan, Transfers
from jaxserve.runtime.scheduling.sequence import Sequence


class Draft(Struct):
    guesses: list[int]
    """The host's. The step's result says which drafts were computed in their place."""
    start: int
    """The sequence's computed tokens before this step."""
    backup: int | None
    """The snapshot that holds its recurrent state from then."""


class Chunk(Struct):
    sequence: Sequence
    epoch: int
    end: int
    """The sequence's computed tokens once this step ends. It falls if the step before rejects a draft."""
    scoring_rows: range | None
    sampling_row: int | None
    snapshot: int | None
    draft: Draft | None
    """Its tokens are computed after `end`, each with a sampling row of its own after the first."""

    @property
    def is_live(self) -> bool:
        """False once its sequence has been preempted or removed."""
        return self.epoch == self.sequence.epoch


@dataclass
class Step:
    plan: Plan
    page_size: int
    chunks: list[Chunk] = field(default_factory=list)
    transfers: Transfers | None = None
    tower: TowerStep = field(default_factory=TowerStep)

    def add(self, sequence: Sequence, count: int, snapshot: int | None, draft: Draft | None = None) -> None:
        """Compute the sequence's next `count` tokens in this step, and sample if that catches it up."""
        plan = self.plan
        tokens = sequence.tokens
        sampling = sequence.sampling
        start = sequence.num_dispatched
        end = sequence.num_dispatched = start + count
        shift = len(plan.token_ids) - start
        plan.slots.append(sequence.slot)
        plan.token_counts.append(count)
        plan.context_lengths.append(end)
        if count == 1:
            plan.token_ids.append(tokens[start] if start < len(tokens) else ON_DEVICE)
            for number, table in enumerate(sequence.tables):
                plan.token_pages[number].append(table[start // self.page_size])
        else:
            known = [ON_DEVICE] * count if sequence.slot in plan.unsettled else tokens[start:end]
            self._add_tokens(sequence, known, range(start, end))
        if snapshot is not None:
            plan.saves.append((sequence.slot, snapshot))

        scoring_rows = sampling_row = None
        if sequence.prompt_logprobs is not None:
            scored = range(max(start, sequence.num_scored), min(end, sequence.prompt_length - 1))
            scoring_rows = range(len(plan.row_tokens), len(plan.row_tokens) + len(scored))
            for position in scored:
                plan.add_row(position + shift, tokens[position + 1], sequence.prompt_logprobs)
        if end == sequence.length and sampling.max_tokens:
            sequence.length += 1
            sampling_row = len(plan.row_tokens)
            plan.add_row(end - 1 + shift, SAMPLE, NO_SCORES if sampling.logprobs is None else sampling.logprobs)
        elif end == sequence.length and sampling.embeds:
            plan.embedded_rows[sequence.slot] = len(plan.row_tokens)
            plan.add_row(end - 1 + shift, 0, NO_SCORES)
        self.chunks.append(Chunk(sequence, sequence.epoch, end, scoring_rows, sampling_row, snapshot, draft))

    def look_ahead(self, sequence: Sequence, count: int) -> None:
        """Compute more tokens of the sequence that was added last, only so that its others can attend to them."""
        start = sequence.num_dispatched
        self.plan.token_counts[-1] += count
        self.plan.context_lengths[-1] += count
        self._add_tokens(sequence, sequence.tokens[start : start + count], range(start, start + count))

    def add_with_draft(self, sequence: Sequence, draft: Draft, *, after: Draft | None) -> Chunk:
        """Catch the sequence up, and follow its last token with any guesses. `after` is its draft in flight."""
        plan = self.plan
        if after:
            plan.unsettled[sequence.slot] = sequence.backlog - 1
            if after.backup is not None:
                plan.rollbacks.append((sequence.slot, after.backup))
        self.add(sequence, sequence.backlog, None, draft if draft.guesses else None)
        if draft.guesses:
            self._add_guesses(sequence, draft)
        return self.chunks[-1]

    def drafting_ids(self) -> list[int]:
        """The sequences whose part of this step has drafts, or depends on some."""
        slots = self.plan.draft_counts | self.plan.unsettled
        return [chunk.sequence.id for chunk in self.chunks if chunk.sequence.slot in slots] if slots else []

    def _add_guesses(self, sequence: Sequence, draft: Draft) -> None:
        plan = self.plan
        count = len(draft.guesses)
        plan.draft_counts[sequence.slot] = count
        plan.token_counts[-1] += count
        plan.context_lengths[-1] += count
        for token in range(len(plan.token_ids), len(plan.token_ids) + count):
            plan.add_row(token, SAMPLE, plan.row_alternatives[-1])
        self._add_tokens(sequence, draft.guesses, range(sequence.num_dispatched, sequence.num_dispatched + count))
        sequence.length += count
        sequence.num_dispatched += count
        if draft.backup is not None:
            plan.backups.append((sequence.slot, draft.backup))
            sequence.num_dispatched = draft.start

    def _add_tokens(self, sequence: Sequence, tokens: list[int], positions: range) -> None:
        self.plan.token_ids += tokens
        page_size = self.page_size
        for pages, table in zip(self.plan.token_pages, sequence.tables, strict=True):
            pages += [table[position // page_size] for position in positions]
