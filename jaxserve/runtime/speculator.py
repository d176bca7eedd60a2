"""Decides which sequences get drafts in a step, and where each stands once its drafts have been judged."""

from jaxserve.runtime.caches import Caches
from jaxserve.runtime.limits import Limits
from jaxserve.runtime.plan import StepResult
from jaxserve.runtime.sequence import Sequence
from jaxserve.runtime.step import Chunk, Draft


class Speculator:
    def __init__(self, limits: Limits, caches: Caches) -> None:
        self._limits, self._caches = limits, caches
        self.rollbacks: list[tuple[int, int]] = []
        """For the next plan."""

    def propose(self, running: list[Sequence], budget: int) -> dict[Sequence, Draft]:
        """Each of these sequences is to catch up in this step, and compute its drafts too. All decodes still fit."""
        limits, settings, snapshots = self._limits, self._limits.speculation, self._caches.snapshots
        if not settings or len(running) >= settings.room:
            return {}
        backlogs, rows = {sequence: sequence.backlog for sequence in running}, limits.row_buckets.sizes[-1]
        if any(backlog > 1 and not sequence.is_streaming for sequence, backlog in backlogs.items()):
            budget, rows = budget // 2, rows - 1  # The rest is the prompts'.
        room, drafts = min(settings.room, budget, rows) - list(backlogs.values()).count(1), {}
        for sequence, backlog in backlogs.items():
            if limits.num_snapshots and not snapshots.num_available:
                break
            replayed = backlog if backlog > 1 else 0
            most = min(room - replayed, sequence.prompt_length + sequence.sampling.max_tokens - sequence.length - 1)
            if sequence.drafter and sequence.may_draft and 0 < backlog <= settings.longest_replay and most > 0:
                pending = sequence.length - len(sequence.tokens)
                tokens = sequence.drafter.propose(sequence.tokens, pending=pending, most=most)
                if tokens and self._caches.grow(sequence, len(tokens)):
                    backup = snapshots.allocate() if limits.num_snapshots else None
                    drafts[sequence] = Draft(tokens, sequence.num_dispatched, backup)
                    room -= replayed + len(tokens)
        return drafts

    def judge(self, chunk: Chunk, result: StepResult) -> int:
        """How many drafts, from the first on, are what was sampled in their place."""
        sequence, row = chunk.sequence, chunk.sampling_row
        assert chunk.draft and row is not None
        drafts = chunk.draft.tokens
        accepted = next((n for n, draft in enumerate(drafts) if draft != result.tokens[row + n]), len(drafts))
        if sequence.drafter:
            sequence.drafter.learn(drafted=len(drafts), accepted=accepted)
        return accepted

    def settle(self, chunk: Chunk, accepted: int) -> None:
        sequence, draft = chunk.sequence, chunk.draft
        assert draft
        sequence.length += accepted
        sequence.num_dispatched += accepted
        if draft.backup is not None and accepted < len(draft.tokens):
            self.rollbacks.append((sequence.slot, draft.backup))  # The state has seen too much.
            sequence.num_dispatched = draft.start
        self._caches.commit(sequence, sequence.num_dispatched, None)
