"""Decides which sequences get drafts in a step, and where each stands once its drafts have been judged.

Until then a sequence is *unsettled*. Its next step is planned as if every draft will be kept, and the device corrects
that step: see runtime/execution/recent_tokens.py. The same correction is made here when the result comes.
"""

from jaxserve.runtime.cache.caches import Caches
from jaxserve.runtime.drafting.draft_pages import DraftPages
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import ON_DEVICE, StepResult
from jaxserve.runtime.scheduling.sequence import Sequence
from jaxserve.runtime.scheduling.step import Chunk, Draft, Step


class Speculator:
    def __init__(self, limits: Limits, caches: Caches) -> None:
        self._limits = limits
        self._caches = caches
        may_rest = limits.speculation and limits.speculation.may_rest
        self._draft_pages = DraftPages(limits, caches.lacks_draft) if may_rest else None
        self._latest: dict[Sequence, Chunk] = {}
        """The chunks that it added to the latest step, but for those whose drafts have been judged."""

    @property
    def unsettled(self) -> dict[Sequence, Draft]:
        """These get part of the next step from `choose`, or none."""
        return {sequence: chunk.draft for sequence, chunk in self._latest.items() if chunk.draft and chunk.is_live}

    def choose(self, running: list[Sequence], max_tokens: int) -> dict[Sequence, Draft]:
        """Each of these sequences is to catch up in this step, and compute any drafts too. All decodes still fit."""
        settings = self._limits.speculation
        if not settings:
            return {}
        unsettled = self.unsettled
        if unsettled and len(running) == 1 and settings.waits_when_alone:
            return {}
        if not unsettled and len(running) >= settings.room:
            return {}
        backlogs = {sequence: sequence.backlog for sequence in running}
        capacity = self._capacity(backlogs, max_tokens)
        spent = list(backlogs.values()).count(1)

        drafts = {}
        for sequence in unsettled:  # First, so that no stream sits out a step for the sake of another's drafts.
            extra = _beyond_a_decode(backlogs[sequence])
            if backlogs[sequence] and not sequence.has_slow_masks and spent + extra <= capacity:
                drafts[sequence] = Draft([], sequence.num_dispatched, None)
                spent += extra

        least_chance = self._least_chance(running)
        for sequence, backlog in backlogs.items():
            unjudged = unsettled.get(sequence)
            least_backlog = backlog - len(unjudged.guesses) if unjudged else backlog
            if not backlog or least_backlog > settings.most_behind or (unjudged and sequence not in drafts):
                continue
            extra = 0 if sequence in drafts else _beyond_a_decode(backlog)
            most = min(settings.room, capacity) - spent - extra
            draft = self._draft(sequence, unjudged, most, least_chance)
            if draft:
                drafts[sequence] = draft
                spent += extra + len(draft.guesses)
        return drafts

    def add_to(self, step: Step, drafts: dict[Sequence, Draft], running: list[Sequence]) -> None:
        """Complete a step with what `choose` chose."""
        unsettled = self.unsettled
        self._latest = {}
        for sequence, draft in drafts.items():
            self._latest[sequence] = step.add_with_draft(sequence, draft, after=unsettled.get(sequence))
        if self._draft_pages:
            self._draft_pages.share_out(step, self._least_chance(running))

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

    def settle(self, chunk: Chunk, accepted: int) -> list[tuple[int, int]]:
        """Take back the drafts that were not kept. Returns any rollback that the next step must begin with."""
        sequence = chunk.sequence
        draft = chunk.draft
        assert draft
        rejected = len(draft.guesses) - accepted
        rollbacks = [(sequence.slot, draft.backup)] if rejected and draft.backup is not None else []
        computed = draft.start if rollbacks else len(sequence.tokens) - 1
        sequence.length -= rejected
        self._caches.commit(sequence, computed - 1, None)  # A draft model computes the last one in its next step.

        following = self._latest.get(sequence, chunk)
        if following is chunk:
            self._latest.pop(sequence, None)
            sequence.num_dispatched = computed
            return rollbacks
        following.end -= rejected
        if following.draft:
            following.draft.start = computed
        may_go_back = following.draft and following.draft.backup is not None
        sequence.num_dispatched = computed if may_go_back else sequence.length - 1
        return []

    def _draft(self, sequence: Sequence, unjudged: Draft | None, most: int, least_chance: float) -> Draft | None:
        """A sequence's guesses, if it has any and there is room in the caches for them."""
        snapshots = self._caches.snapshots
        needs_snapshot = self._limits.num_snapshots > 0 and not unjudged
        if most <= 0 or (needs_snapshot and not snapshots.num_available):
            return None
        pending = [*unjudged.guesses, ON_DEVICE] if unjudged else [ON_DEVICE] * (sequence.length - len(sequence.tokens))
        guesses = sequence.guess(pending, most, least_chance)
        if not guesses or (self._draft_pages and self._draft_pages.is_behind(sequence)):
            return None
        # The step after these drafts is unsettled, and takes no snapshot either.
        if self._caches.nears_output_snapshot(sequence, sequence.backlog + len(guesses) + 1):
            return None
        if not self._caches.grow(sequence, len(guesses)):
            return None
        backup = snapshots.allocate() if needs_snapshot else None
        if unjudged and unjudged.backup is not None:  # The step reads it before it writes it.
            backup = unjudged.backup
            snapshots.share([backup])
        return Draft(guesses, sequence.num_dispatched, backup)

    def _least_chance(self, running: list[Sequence]) -> float:
        assert self._limits.speculation
        return self._limits.speculation.least_chance(len(running), self._limits.tokens_per_weight_read)

    def _capacity(self, backlogs: dict[Sequence, int], max_tokens: int) -> int:
        """The tokens that decodes, replays and drafts may take. Prompts keep half of a step."""
        max_rows = self._limits.row_buckets.sizes[-1]
        if any(backlog > 1 and not sequence.is_streaming for sequence, backlog in backlogs.items()):
            return min(max_tokens // 2, max_rows - 1)
        return min(max_tokens, max_rows)


def _beyond_a_decode(backlog: int) -> int:
    """What it takes to catch a sequence up, given that every decode has been paid for."""
    return backlog if backlog > 1 else 0
