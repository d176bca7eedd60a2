"""A step in the making or in flight: its plan, and which sequence each part of it belongs to."""

from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.runtime.plan import NO_SCORES, ON_DEVICE, SAMPLE, Plan
from jaxserve.runtime.sequence import Sequence


class Draft(NamedTuple):
    tokens: list[int]
    start: int
    """The sequence's computed tokens before this step."""
    backup: int | None
    """The snapshot that holds its recurrent state from then."""


class Chunk(NamedTuple):
    sequence: Sequence
    epoch: int
    end: int
    """The sequence's computed tokens once this step ends."""
    scoring_rows: range | None
    sampling_row: int | None
    snapshot: int | None
    draft: Draft | None = None
    """Its tokens are computed after `end`, each with a sampling row of its own after the first."""

    @property
    def is_live(self) -> bool:
        """False once its sequence has been preempted or removed."""
        return self.epoch == self.sequence.epoch


@dataclass
class Step:
    plan: Plan
    chunks: list[Chunk] = field(default_factory=list)

    def add(self, sequence: Sequence, count: int, page_size: int, snapshot: int | None) -> None:
        """Compute the sequence's next `count` tokens in this step, and sample if that catches it up."""
        plan, tokens, sampling = self.plan, sequence.tokens, sequence.sampling
        start = sequence.num_dispatched
        end = sequence.num_dispatched = start + count
        shift = len(plan.token_ids) - start
        plan.slots.append(sequence.slot)
        plan.token_counts.append(count)
        plan.context_lengths.append(end)
        if count == 1:
            plan.token_ids.append(tokens[start] if start < len(tokens) else ON_DEVICE)
            for pages, table in zip(plan.token_pages, sequence.tables, strict=True):
                pages.append(table[start // page_size])
        else:
            plan.token_ids += tokens[start:end]
            for pages, table in zip(plan.token_pages, sequence.tables, strict=True):
                pages.extend(table[position // page_size] for position in range(start, end))
        if snapshot is not None:
            plan.saves.append((sequence.slot, snapshot))

        scoring_rows = sampling_row = None
        if sequence.prompt_logprobs is not None:
            scored = range(max(start, sequence.num_scored), min(end, sequence.prompt_length - 1))
            scoring_rows = range(len(plan.row_tokens), len(plan.row_tokens) + len(scored))
            plan.row_tokens += [position + shift for position in scored]
            plan.row_targets += [tokens[position + 1] for position in scored]
            plan.row_alternatives += [sequence.prompt_logprobs] * len(scored)
        if end == sequence.length and sampling.max_tokens:
            sequence.length += 1
            sampling_row = len(plan.row_tokens)
            plan.row_tokens.append(end - 1 + shift)
            plan.row_targets.append(SAMPLE)
            plan.row_alternatives.append(NO_SCORES if sampling.logprobs is None else sampling.logprobs)
        elif end == sequence.length and sampling.embeds:
            plan.embedded_rows[sequence.slot] = len(plan.row_tokens)
            plan.row_tokens.append(end - 1 + shift)
            plan.row_targets.append(0)
            plan.row_alternatives.append(NO_SCORES)
        self.chunks.append(Chunk(sequence, sequence.epoch, end, scoring_rows, sampling_row, snapshot))

    def add_with_draft(self, sequence: Sequence, draft: Draft, page_size: int) -> None:
        """Catch the sequence up, and follow its last token with guesses."""
        self.add(sequence, sequence.backlog, page_size, None)
        plan, (drafts, _, backup) = self.plan, draft
        chunk = self.chunks[-1] = self.chunks[-1]._replace(draft=draft)
        plan.draft_counts[sequence.slot] = len(drafts)
        plan.token_counts[-1] += len(drafts)
        plan.context_lengths[-1] += len(drafts)
        plan.row_tokens += range(len(plan.token_ids), len(plan.token_ids) + len(drafts))
        plan.row_targets += [SAMPLE] * len(drafts)
        plan.row_alternatives += plan.row_alternatives[-1:] * len(drafts)
        plan.token_ids += drafts
        for pages, table in zip(plan.token_pages, sequence.tables, strict=True):
            pages.extend(table[position // page_size] for position in range(chunk.end, chunk.end + len(drafts)))
        if backup is not None:
            plan.backups.append((sequence.slot, backup))

    def read_back_drafts(self) -> None:
        """Once the step is dispatched, its plan has the drafts that a model on the device made."""
        end = len(self.plan.token_ids)
        for place in range(-1, -len(self.plan.draft_counts) - 1, -1):
            draft = self.chunks[place].draft
            assert draft
            draft.tokens[:] = self.plan.token_ids[end - len(draft.tokens) : end]
            end -= self.plan.token_counts[place]
