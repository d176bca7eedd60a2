"""Decides which sequences get drafts in a step, and where each stands once its drafts have been judged."""

from jaxserve.runtime.cache.caches import Caches
from jaxserve.runtime.drafting.drafts import Speculation
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import StepResult
from jaxserve.runtime.scheduling.sequence import Sequence
from jaxserve.runtime.scheduling.step import Chunk, Draft


class Speculator:
    def __init__(self, limits: Limits, caches: Caches) -> None:
        self._limits = limits
        self._caches = caches

    def choose(self, running: list[Sequence], max_tokens: int) -> dict[Sequence, Draft]:
        """Each of these sequences is to catch up in this step, and compute its drafts too. All decodes still fit."""
        settings = self._limits.speculation
        if not settings or len(running) >= settings.room:
            return {}
        is_recurrent = self._limits.num_snapshots > 0
        backlogs = {sequence: sequence.backlog for sequence in running}
        room = self._room(settings, backlogs, max_tokens)
        drafts = {}
        for sequence, backlog in backlogs.items():
            if is_recurrent and not self._caches.snapshots.num_available:
                break
            replayed = backlog if backlog > 1 else 0
            guesses = sequence.guess(room - replayed) if 0 < backlog <= settings.longest_replay else []
            if guesses and self._caches.grow(sequence, len(guesses)):
                backup = self._caches.snapshots.allocate() if is_recurrent else None
                drafts[sequence] = Draft(guesses, sequence.num_dispatched, backup)
                room -= replayed + len(guesses)
        return drafts

    def judge(self, chunk: Chunk, result: StepResult) -> int:
        """How many drafts, from the first on, are what was sampled in their place."""
        assert chunk.draft and chunk.sampling_row is not None
        sequence = chunk.sequence
        accepted = 0
        for draft in result.drafts[sequence.slot]:
            if draft != result.tokens[chunk.sampling_row + accepted]:
                break
            accepted += 1
        if sequence.drafter:
            sequence.drafter.learn(drafted=len(chunk.draft.guesses), accepted=accepted)
        return accepted

    def settle(self, sequence: Sequence, draft: Draft, accepted: int) -> list[tuple[int, int]]:
        """Move a sequence past the drafts that it kept. Returns any rollback that the next step must begin with."""
        sequence.length += accepted
        sequence.num_dispatched += accepted
        rollbacks = []
        if draft.backup is not None and accepted < len(draft.guesses):  # Its recurrent state has seen too much.
            rollbacks.append((sequence.slot, draft.backup))
            sequence.num_dispatched = draft.start
        self._caches.commit(sequence, sequence.num_dispatched, None)
        return rollbacks

    def _room(self, settings: Speculation, backlogs: dict[Sequence, int], max_tokens: int) -> int:
        """The tokens that are left for drafts, once decodes and prompts have theirs."""
        max_rows = self._limits.row_buckets.sizes[-1]
        if any(backlog > 1 and not sequence.is_streaming for sequence, backlog in backlogs.items()):
            max_tokens //= 2
            max_rows -= 1
        num_decodes = list(backlogs.values()).count(1)
        return min(settings.room, max_tokens, max_rows) - num_decodes
