"""Decides what each step computes. It has no phases: every step spends a budget on catching sequences up.

Chunked prefill, prefix hits, preemption and recovery are all a sequence with fewer computed tokens than
tokens. Nothing here touches a device.

    add ──▶ waiting ──admit──▶ running ──plan, finish, plan, finish ...──▶ remove
               ▲                  │
               └─────preempt──────┘

`Turns` says whose turn it is, `Caches` holds the pages, `StepBudget` says what fits, `Speculator` who gets drafts, and
`Pictures` what the vision tower does.
"""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec.structs import replace

from jaxserve.protocol.messages import Adapter, Add, SequenceFailed, StepFinished
from jaxserve.protocol.prompt_parts import token_ids_of
from jaxserve.runtime.cache.caches import Caches, Delay
from jaxserve.runtime.cache.page_store import PageStore
from jaxserve.runtime.drafting.speculator import Speculator
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.pictures import Pictures, TowerStep
from jaxserve.runtime.scheduling.plan import Plan, SlotLoad, StepResult, Transfers
from jaxserve.runtime.scheduling.sequence import Sequence, sequences_of
from jaxserve.runtime.scheduling.step import Chunk, Draft, Step
from jaxserve.runtime.scheduling.step_budget import Share, StepBudget
from jaxserve.runtime.scheduling.turns import Turns


@dataclass(slots=True)
class _Preparations:
    """What the device must do before the next forward pass. See `Plan`."""

    adapters: dict[int, Adapter] = field(default_factory=dict)
    rollbacks: list[tuple[int, int]] = field(default_factory=list)
    loads: dict[int, SlotLoad] = field(default_factory=dict)

    def forget(self, slot: int) -> None:
        self.loads.pop(slot, None)
        self.rollbacks = [rollback for rollback in self.rollbacks if rollback[0] != slot]


class Scheduler:
    def __init__(self, limits: Limits, store: PageStore | None = None) -> None:
        self.limits = limits
        self.max_step_tokens = limits.step_tokens
        self.caches = Caches(limits, store)
        self.sequences: dict[int, Sequence] = {}
        self._turns = Turns(limits)
        self.running = self._turns.running
        self._speculator = Speculator(limits, self.caches)
        self._pictures = Pictures(limits)
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._arrivals = count()
        self._preparations = _Preparations()
        # For the next report.
        self._admitted: list[tuple[int, int, int]] = []
        self._preemptions = 0

    def add(self, request: Add) -> None:
        prompt_length = len(token_ids_of(request.prompt))
        max_tokens = request.sampling.max_tokens
        most_computed = prompt_length + max(max_tokens - 1, 0)  # The last token is sampled, and never computed.
        if not prompt_length or self.limits.pages_for(most_computed) > self.limits.num_pages:
            raise ValueError(f"{prompt_length} + {max_tokens} tokens could never finish in this pool.")
        leader = None
        for sequence in sequences_of(request, self.limits, self._arrivals):
            self.sequences[sequence.id] = sequence
            if leader and prompt_length > self.limits.page_size:
                leader.followers.append(sequence)
            else:
                leader = sequence
                self._turns.enqueue(sequence)

    def remove(self, sequence_id: int) -> None:
        """End a sequence, in whatever state it is. Removing it again does nothing."""
        sequence = self.sequences.pop(sequence_id, None)
        if sequence:
            self._evict(sequence)
            self._turns.dequeue(sequence)
            self._release_followers(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Send a running sequence back to wait. What the steps in flight make of it is dropped."""
        self._evict(sequence)
        self._turns.enqueue(sequence)
        self._preemptions += 1

    def plan(self) -> Step | None:
        """The next step, which may be planned while one earlier step is in flight."""
        self._grow()
        self._admit()
        drafts = self._speculator.choose(self.running, self.max_step_tokens)
        tower = self._pictures.encode(self.running, self.max_step_tokens)
        shares = self._spend_budget(drafts)
        if not (shares or drafts or tower.encodings):
            return None
        step = self._begin_step(tower)
        for sequence, num_tokens in shares:
            self._add_chunk(step, sequence, num_tokens)
        step.transfers = self.take_transfers()
        self._speculator.add_to(step, drafts, self.running)
        return step

    def take_transfers(self) -> Transfers | None:
        """A step brings its own. These are for when there is none."""
        return self.caches.take_transfers(self.running)

    def finish(self, step: Step, result: StepResult, **statistics: Any) -> list[SequenceFailed | StepFinished]:
        """Take in the result of the oldest step in flight, and return what the front must hear."""
        report = StepFinished(ids=[], tokens=[], pictures_encoded=step.tower.num_finished)
        failures = []
        for place, chunk in enumerate(step.chunks):
            if not chunk.is_live:
                continue
            try:
                if place in result.broken:
                    self._distrust_cache(chunk.sequence)
                elif chunk.draft:
                    self._verify(chunk, result, report)
                else:
                    self._advance(chunk, result, report)
            except Exception as error:
                failures.append(SequenceFailed(id=chunk.sequence.id, reason=f"{type(error).__name__}: {error}"))
                self.remove(chunk.sequence.id)
        self.caches.snapshots.release([snapshot for _, snapshot in step.plan.saves + step.plan.backups])
        return [*failures, replace(report, **statistics, **self._take_statistics())]

    def check_idle(self) -> None:
        """Raise if anything is left over although there is nothing to plan and nothing in flight."""
        if self.sequences or len(self._free_slots) != self.limits.num_slots:
            raise RuntimeError(f"The scheduler is idle, yet holds {len(self.sequences)} sequences or lost a slot.")
        self.caches.check_idle()
        self._pictures.pool.check(held=[])

    # Planning a step.

    def _grow(self) -> None:
        """Give each running sequence pages for its next step, taking from the last in standing if need be."""
        short_of_pages = [each for each in self.running if each.length > each.capacity and each.backlog]
        for sequence in short_of_pages:
            while sequence.is_running and not self.caches.grow(sequence):
                self.preempt(self._turns.last_in_standing())

    def _admit(self) -> None:
        """Start waiting sequences, each in its turn, until its tenant has a whole step's tokens to compute."""
        busy_tenants: set[str] = set()
        group = None
        backlog_ahead = 0
        while sequence := self._turns.next_to_start(but_for=busy_tenants):
            if group != (sequence.tenant, sequence.priority):
                group = (sequence.tenant, sequence.priority)
                backlog_ahead = self._turns.backlog_ahead_of(sequence)
            if backlog_ahead >= self.max_step_tokens:
                busy_tenants.add(sequence.tenant)
                continue
            while (delay := self._try_to_start(sequence)) is Delay.NO_ROOM:
                loser = self._turns.gives_way_to(sequence)
                if loser is None:
                    return
                self.preempt(loser)
            if delay is Delay.RESTORING:
                busy_tenants.add(sequence.tenant)
            else:
                backlog_ahead += sequence.backlog

    def _try_to_start(self, sequence: Sequence) -> Delay | None:
        """Give a sequence a slot and pages, if they are to be had."""
        if not self._free_slots:
            return Delay.NO_ROOM
        placement = self.caches.place(sequence, self._free_slots[-1], neighbours=self.running)
        if isinstance(placement, Delay):
            return placement
        slot = self._free_slots.pop()
        self._preparations.loads[slot] = sequence.take_slot(slot, placement.snapshot)
        self._preparations.adapters |= placement.new_adapters
        self._turns.start(sequence)
        if not sequence.epoch:
            self._admitted.append((sequence.id, sequence.length, sequence.num_dispatched))
        return None

    def _spend_budget(self, drafts: dict[Sequence, Draft]) -> list[Share]:
        """The tokens that each sequence without drafts computes: decodes first, then prefills in order of rank."""
        backlogs = {sequence: backlog for sequence in self.running if (backlog := sequence.backlog)}
        if self.limits.whole_input_tokens:
            return self._turns.whole_inputs(backlogs, self.max_step_tokens)
        for sequence in drafts | self._speculator.unsettled:
            backlogs.pop(sequence, None)
        backlogs = self._pictures.within_reach(backlogs)
        decodes: list[Share] = []
        prefills: list[Share] = []
        for sequence, fair_share in self._turns.share_out(backlogs, self.max_step_tokens).items():
            if backlogs[sequence] == 1:
                decodes.append((sequence, 1))
            else:
                prefills.append((sequence, self.caches.until_next_snapshot(sequence, fair_share)))

        budget = StepBudget(self.limits, self.max_step_tokens)
        shares = budget.spend_on_decodes(decodes)
        for sequence, draft in drafts.items():
            budget.spend_on_drafts(sequence, len(draft.guesses))
        room = budget.tokens_left
        return shares + self._pictures.keep_whole(budget.spend_on_prefills(prefills), room)

    def _add_chunk(self, step: Step, sequence: Sequence, num_tokens: int) -> None:
        unscored = self._pictures.rest_of_picture(sequence, num_tokens) if sequence.pictures else 0
        step.add(sequence, num_tokens, self.caches.reserve_snapshot(sequence, sequence.num_dispatched + num_tokens))
        if unscored:
            step.look_ahead(sequence, unscored)
        if sequence.pictures:
            self._pictures.show(step.plan, sequence)

    def _begin_step(self, tower: TowerStep) -> Step:
        plan = Plan(
            encodings=tower.encodings,
            adapters=self._preparations.adapters,
            rollbacks=self._preparations.rollbacks,
            loads=list(self._preparations.loads.values()),
            token_pages=[[] for _ in self.limits.windows],
        )
        self._preparations = _Preparations()
        return Step(plan, self.limits.page_size, tower=tower)

    # Taking in a step's result.

    def _distrust_cache(self, sequence: Sequence) -> None:
        """A sequence has met NaN. That is its own doing only if it computed everything itself."""
        self.caches.retract(sequence)
        self._pictures.retract(sequence)
        if not sequence.num_cached_pages:
            raise FloatingPointError("the model's activations or logits were NaN or infinite")
        sequence.skips_cache = True
        self.preempt(sequence)

    def _advance(self, chunk: Chunk, result: StepResult, report: StepFinished) -> None:
        sequence = chunk.sequence
        self.caches.commit(sequence, chunk.end, chunk.snapshot)
        if sequence.followers and chunk.end >= sequence.prompt_length:
            self._release_followers(sequence)
        if chunk.scoring_rows:
            scores = [result.scores[row] for row in chunk.scoring_rows]
            report.prompt_scores.append((sequence.id, sequence.num_scored + 1, scores))
            sequence.num_scored += len(scores)
        if chunk.sampling_row is not None:
            self._emit(sequence, chunk.sampling_row, result, report)
        elif chunk.end == sequence.prompt_length and not sequence.sampling.max_tokens:
            report.prefilled.append(sequence.id)
            if sequence.sampling.embeds:
                report.embeddings[sequence.id] = result.embeddings[sequence.slot]
            self.remove(sequence.id)

    def _verify(self, chunk: Chunk, result: StepResult, report: StepFinished) -> None:
        """Keep the drafts that were right, and the token sampled after the last of them."""
        assert chunk.draft and chunk.sampling_row is not None
        accepted = self._speculator.judge(chunk, result)
        report.drafts.append((len(chunk.draft.guesses), accepted))
        for row in range(chunk.sampling_row, chunk.sampling_row + accepted + 1):
            self._emit(chunk.sequence, row, result, report)
            if not chunk.is_live:
                return
        self._preparations.rollbacks += self._speculator.settle(chunk, accepted)

    def _emit(self, sequence: Sequence, row: int, result: StepResult, report: StepFinished) -> None:
        """Extend a sequence by a row's token, which may end it."""
        token = result.tokens[row]
        sampling = sequence.sampling
        if sampling.logprobs is not None:
            report.scores[len(report.tokens)] = result.scores[row]
        report.ids.append(sequence.id)
        report.tokens.append(token)
        sequence.tokens.append(token)
        num_generated = len(sequence.tokens) - sequence.prompt_length
        if token in sampling.stop_ids or num_generated >= sampling.max_tokens:
            self.remove(sequence.id)

    def _take_statistics(self) -> dict[str, Any]:
        statistics = {
            "admitted": self._admitted,
            "preemptions": self._preemptions,
            "num_running": len(self.running),
            "pages_in_use": self.caches.pool.num_held,
        }
        self._admitted = []
        self._preemptions = 0
        return statistics

    # Letting go of a sequence.

    def _evict(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and pages. The device runs steps in order, so both can be reused at once."""
        sequence.epoch += 1
        if sequence.is_running:
            self._turns.stop(sequence)
            self.caches.release(sequence)
            self._pictures.release(sequence)
            self._free_slots.append(sequence.slot)
            self._preparations.forget(sequence.slot)

    def _release_followers(self, sequence: Sequence) -> None:
        for follower in sequence.followers:
            if follower.id in self.sequences:
                self._turns.enqueue(follower)
        sequence.followers = []
