"""Decides what each step computes. It has no phases: every step spends a budget on catching sequences up.

Chunked prefill, prefix hits, preemption and recovery are all a sequence with fewer computed tokens than
tokens. Nothing here touches a device.
"""

import math
from itertools import count
from typing import Any

from msgspec.structs import replace

from jaxserve.messages import Add, SequenceFailed, StepFinished
from jaxserve.runtime.caches import Caches
from jaxserve.runtime.drafts import Drafter
from jaxserve.runtime.limits import Limits
from jaxserve.runtime.plan import Plan, SlotLoad, StepResult
from jaxserve.runtime.sequence import Sequence
from jaxserve.runtime.speculator import Speculator
from jaxserve.runtime.step import Chunk, Draft, Step
from jaxserve.runtime.turns import Turns


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.step_budget = limits.token_buckets.sizes[-1]
        self.caches = Caches(limits)
        self.sequences: dict[int, Sequence] = {}
        self._turns = Turns(limits)
        self.running = self._turns.running
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._loads: dict[int, SlotLoad] = {}
        self._speculator = Speculator(limits, self.caches)
        self._is_verifying = False
        self._arrivals = count()
        self._admitted: list[tuple[int, int, int]] = []
        self._preemptions = 0

    def add(self, request: Add) -> None:
        limits, prompt, sampling = self.limits, request.prompt, request.sampling
        # The last token is sampled and never computed, so it needs no page.
        if not prompt or limits.pages_for(len(prompt) + max(sampling.max_tokens - 1, 0)) > limits.num_pages:
            raise ValueError(f"{len(prompt)} + {sampling.max_tokens} tokens could never finish in this pool.")
        leader = None
        prompt_digests: list[bytes] = []
        for state in request.sequences:
            sequence = self.sequences[state.id] = Sequence(
                id=state.id,
                rank=(request.priority, next(self._arrivals)),
                tenant=request.tenant,
                call=request.call,
                sampling=sampling,
                noise_key=state.noise_key,
                prompt_length=len(prompt),
                tokens=prompt + state.output if state.output else prompt,
                digests=[] if state.output else prompt_digests,
                # Without prefix caching, pages are still shared among the choices of one request.
                cache_scope=sampling.cache_scope + (b"" if limits.prefix_caching else b"%d" % request.sequences[0].id),
                prompt_logprobs=state.prompt_logprobs,
                drafter=Drafter(limits.speculation) if limits.speculation and sampling.may_draft else None,
            )
            if leader and len(prompt) > limits.page_size:
                leader.followers.append(sequence)
            else:
                leader = sequence
                self._turns.enqueue(sequence)

    def remove(self, sequence_id: int) -> None:
        """End a sequence, in whatever state it is. Removing it again does nothing."""
        if sequence := self.sequences.pop(sequence_id, None):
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
        if self._is_verifying:  # Where a sequence stands depends on how many of its drafts are kept.
            return None
        self._grow()
        self._admit()
        step, page_size = Step(Plan(token_pages=[[] for _ in self.limits.windows])), self.limits.page_size
        drafts = self._speculator.propose(self.running, self.step_budget)
        for sequence, num_tokens in self._spend(drafts):
            snapshot = self.caches.reserve_snapshot(sequence, sequence.num_dispatched + num_tokens)
            step.add(sequence, num_tokens, page_size, snapshot)
        for sequence, draft in drafts.items():
            step.add_with_draft(sequence, draft, page_size)
        if not step.chunks:
            return None
        self._is_verifying = bool(drafts)
        step.plan.adapters, self.caches.new_adapters = self.caches.new_adapters, {}
        step.plan.transfers, self.caches.transfers = self.caches.transfers, []
        step.plan.rollbacks, self._speculator.rollbacks = self._speculator.rollbacks, []
        step.plan.loads, self._loads = list(self._loads.values()), {}
        return step

    def finish(self, step: Step, result: StepResult, **statistics: Any) -> list[SequenceFailed | StepFinished]:
        """Take in the result of the oldest step in flight, and return what the front must hear."""
        report, failures = StepFinished(ids=[], tokens=[]), []
        for place, chunk in enumerate(step.chunks):
            sequence = chunk.sequence
            if not chunk.is_live:
                continue
            try:
                if place in result.broken:
                    self.caches.retract(sequence)
                    raise FloatingPointError("the model's activations or logits were NaN or infinite")
                (self._verify if chunk.draft else self._advance)(chunk, result, report)
            except Exception as error:
                failures.append(SequenceFailed(id=sequence.id, reason=f"{type(error).__name__}: {error}"))
                self.remove(sequence.id)
        self.caches.snapshots.release([snapshot for _, snapshot in step.plan.saves + step.plan.backups])
        self._is_verifying &= not step.plan.draft_counts
        statistics |= {
            "admitted": self._admitted,
            "preemptions": self._preemptions,
            "num_running": len(self.running),
            "pages_in_use": self.caches.pool.num_held,
        }
        self._admitted, self._preemptions = [], 0
        return [*failures, replace(report, **statistics)]

    def check_idle(self) -> None:
        """Raise if anything is left over although there is nothing to plan and nothing in flight."""
        if self.sequences or len(self._free_slots) != self.limits.num_slots:
            raise RuntimeError(f"The scheduler is idle, yet holds {len(self.sequences)} sequences or lost a slot.")
        self.caches.check_idle()

    def _grow(self) -> None:
        """Give each running sequence pages for its next step, taking from the last in standing if need be."""
        for sequence in [each for each in self.running if each.length > each.capacity and each.backlog]:
            while sequence.tables and not self.caches.grow(sequence):
                self.preempt(self._turns.last_in_standing())

    def _admit(self) -> None:
        """Start waiting sequences, each in its turn, until its tenant has a whole step's tokens to compute."""
        busy_tenants: set[str] = set()
        group, spoken_for = None, 0
        while sequence := self._turns.next_to_start(but_for=busy_tenants):
            if group != (sequence.tenant, sequence.priority):
                group = sequence.tenant, sequence.priority
                spoken_for = self._backlog_ahead_of(sequence)
            if spoken_for >= self.step_budget:
                busy_tenants.add(sequence.tenant)
                continue
            while not self._place(sequence):
                loser = self._turns.gives_way_to(sequence)
                if loser is None:
                    return
                self.preempt(loser)
            spoken_for += sequence.backlog

    def _backlog_ahead_of(self, sequence: Sequence) -> int:
        own = (other for other in self.running if other.tenant == sequence.tenant)
        return sum(other.backlog for other in own if other.priority <= sequence.priority)

    def _place(self, sequence: Sequence) -> bool:
        """Give a sequence a slot and pages, if they are to be had."""
        if not self._free_slots or not (hit := self.caches.place(sequence, neighbours=len(self.running))):
            return False
        sequence.slot, sequence.length_when_placed = self._free_slots.pop(), sequence.length
        self._turns.start(sequence)
        self._loads[sequence.slot] = SlotLoad(
            slot=sequence.slot,
            cached_pages=[table[: hit.num_pages] for table in sequence.tables],
            snapshot=hit.snapshot,
            adapter_slot=sequence.adapter_slot,
            sampling=sequence.sampling,
            noise_key=sequence.noise_key,
            prompt_length=sequence.prompt_length,
            tokens=sequence.tokens[:] if sequence.sampling.adjusts_logits else [],
        )
        if not sequence.epoch:
            sequence.tokens, sequence.digests = sequence.tokens[:], sequence.digests[:]
            self._admitted.append((sequence.id, sequence.length, sequence.num_dispatched))
        return True

    def _spend(self, drafts: dict[Sequence, Draft]) -> list[tuple[Sequence, int]]:
        """Share out the tokens and rows of logits that drafts leave: decodes first, then the rest in order of rank."""
        backlogs = {sequence: backlog for sequence in self.running if (backlog := sequence.backlog)}
        for sequence in drafts:
            del backlogs[sequence]
        decodes, behind = [], []
        for sequence, num_tokens in self._turns.share_out(backlogs, self.step_budget).items():
            if backlogs[sequence] == 1:
                decodes.append((sequence, 1))
            else:
                behind.append((sequence, self.caches.until_next_snapshot(sequence, num_tokens)))
        shares = decodes[: self.step_budget]
        taken = len(shares) + sum(sequence.backlog + len(draft.tokens) for sequence, draft in drafts.items())
        if taken:
            behind = self._affordable(behind, self.step_budget - taken)
        wanted = min(taken + sum(backlog for _, backlog in behind), self.step_budget)
        tokens = (
            self.limits.token_buckets.cut(wanted, keep=taken, tolerated_padding=self.limits.tolerated_padding) - taken
        )
        rows = self.limits.row_buckets.sizes[-1] - len(shares) - sum(1 + len(draft.tokens) for draft in drafts.values())
        for sequence, backlog in behind:
            if not tokens or not rows:
                break
            share = min(backlog, tokens, rows) if sequence.is_scoring else min(backlog, tokens)
            shares.append((sequence, share))
            tokens -= share
            rows -= share if sequence.is_scoring else 1
        return shares

    def _affordable(self, behind: list[tuple[Sequence, int]], spare: float) -> list[tuple[Sequence, int]]:
        """A token deep in a long prompt costs several, so fewer are taken while streams wait for the step to end."""
        shares = []
        for sequence, backlog in behind:
            if spare <= 0:
                break
            price = 1 + sequence.num_dispatched / self.limits.keys_per_token
            shares.append((sequence, share := min(backlog, math.ceil(spare / price))))
            spare -= share * price
        return shares

    def _verify(self, chunk: Chunk, result: StepResult, report: StepFinished) -> None:
        """Keep the drafts that were right, and the token sampled after the last of them."""
        assert chunk.draft and chunk.sampling_row is not None
        accepted = self._speculator.judge(chunk, result)
        report.drafts.append((len(chunk.draft.tokens), accepted))
        if all(self._emit(chunk.sequence, chunk.sampling_row + n, result, report) for n in range(accepted + 1)):
            self._speculator.settle(chunk, accepted)

    def _advance(self, chunk: Chunk, result: StepResult, report: StepFinished) -> None:
        sequence, _, end, scoring_rows, row, snapshot, _ = chunk
        sampling = sequence.sampling
        self.caches.commit(sequence, end, snapshot)
        if sequence.followers and end >= sequence.prompt_length:
            self._release_followers(sequence)
        if scoring_rows:
            report.prompt_scores.append(
                (sequence.id, sequence.num_scored + 1, [result.scores[r] for r in scoring_rows])
            )
            sequence.num_scored += len(scoring_rows)
        if row is not None:
            self._emit(sequence, row, result, report)
        elif end == sequence.prompt_length and not sampling.max_tokens:
            report.prefilled.append(sequence.id)
            if sampling.embeds:
                report.embeddings[sequence.id] = result.embeddings[sequence.slot]
            self.remove(sequence.id)

    def _emit(self, sequence: Sequence, row: int, result: StepResult, report: StepFinished) -> bool:
        """Extend a sequence by a row's token. Returns whether it goes on."""
        token, sampling = result.tokens[row], sequence.sampling
        if sampling.logprobs is not None:
            report.scores[len(report.tokens)] = result.scores[row]
        report.ids.append(sequence.id)
        report.tokens.append(token)
        sequence.tokens.append(token)
        if token in sampling.stop_ids or len(sequence.tokens) - sequence.prompt_length >= sampling.max_tokens:
            self.remove(sequence.id)
            return False
        return True

    def _evict(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and pages. The device runs steps in order, so both can be reused at once."""
        sequence.epoch += 1
        if sequence.tables:
            self._turns.stop(sequence)
            self.caches.release(sequence)
            self._free_slots.append(sequence.slot)
            self._loads.pop(sequence.slot, None)

    def _release_followers(self, sequence: Sequence) -> None:
        for follower in sequence.followers:
            if follower.id in self.sequences:
                self._turns.enqueue(follower)
        sequence.followers = []
