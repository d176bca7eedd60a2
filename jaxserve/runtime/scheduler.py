"""Decides what each step computes. It has no phases: every step spends a budget on catching sequences up.

Chunked prefill, prefix hits, preemption and recovery are all a sequence with fewer computed tokens than
tokens. Nothing here touches a device.
"""

import heapq
import math
from bisect import insort
from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from jaxserve.messages import Add, SequenceFailed, StepFinished
from jaxserve.runtime.buckets import Ladder
from jaxserve.runtime.page_pool import PagePool
from jaxserve.runtime.plan import SlotLoad, StepResult
from jaxserve.runtime.sequence import Sequence
from jaxserve.runtime.step import Chunk, Step


@dataclass(frozen=True, kw_only=True)
class Limits:
    num_pages: int
    page_size: int
    num_slots: int
    token_buckets: Ladder
    row_buckets: Ladder
    tolerated_padding: int
    """Padding that costs less than the extra step which cutting a prompt short would take."""
    prefix_caching: bool = True
    keys_per_token: float = math.inf
    """Attending to this many keys takes as long as the rest of a token's work."""


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.step_budget = limits.token_buckets.sizes[-1]
        self.pool = PagePool(limits.num_pages)
        self.sequences: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # In order of rank.
        self._waiting: list[tuple[tuple[int, int], Sequence]] = []  # A heap, which may hold removed sequences.
        self._free_slots = list(reversed(range(limits.num_slots)))
        self._loads: dict[int, SlotLoad] = {}
        self._arrivals = count()
        self._admitted: list[tuple[int, int, int]] = []
        self._preemptions = 0

    def add(self, request: Add) -> None:
        limits, prompt, sampling = self.limits, request.prompt, request.sampling
        # The last token is sampled and never computed, so it needs no page.
        if not prompt or len(prompt) + max(sampling.max_tokens - 1, 0) > limits.num_pages * limits.page_size:
            raise ValueError(f"{len(prompt)} + {sampling.max_tokens} tokens could never finish in this pool.")
        leader = None
        for state in request.sequences:
            sequence = self.sequences[state.id] = Sequence(
                id=state.id,
                rank=(request.priority, next(self._arrivals)),
                sampling=sampling,
                noise_key=state.noise_key,
                prompt_length=len(prompt),
                tokens=prompt + state.output,
                # Without prefix caching, pages are still shared among the choices of one request.
                cache_scope=b"" if limits.prefix_caching else str(request.sequences[0].id).encode(),
                prompt_logprobs=state.prompt_logprobs,
            )
            if leader and len(prompt) > limits.page_size:
                leader.followers.append(sequence)
            else:
                leader = sequence
                self._enqueue(sequence)

    def remove(self, sequence_id: int) -> None:
        """End a sequence, in whatever state it is. Removing it again does nothing."""
        if sequence := self.sequences.pop(sequence_id, None):
            self._evict(sequence)
            self._release_followers(sequence)
            if len(self._waiting) > 2 * len(self.sequences):
                self._waiting = sorted(entry for entry in self._waiting if entry[1].id in self.sequences)

    def plan(self) -> Step | None:
        """The next step, which may be planned while one earlier step is in flight."""
        self._grow()
        self._admit()
        step, page_size = Step(), self.limits.page_size
        for sequence, num_tokens in self._spend():
            step.add(sequence, num_tokens, page_size)
        if not step.chunks:
            return None
        step.plan.loads, self._loads = list(self._loads.values()), {}
        return step

    def finish(self, step: Step, result: StepResult, **statistics: Any) -> list[SequenceFailed | StepFinished]:
        """Take in the result of the oldest step in flight, and return what the front must hear."""
        report, failures = StepFinished(ids=[], tokens=[]), []
        for place, chunk in enumerate(step.chunks):
            sequence = chunk.sequence
            if chunk.epoch != sequence.epoch:
                continue
            try:
                if place in result.broken:
                    self.pool.retract(sequence.pages)
                    raise FloatingPointError("the model's activations or logits were NaN or infinite")
                self._advance(chunk, result, report)
            except Exception as error:
                failures.append(SequenceFailed(id=sequence.id, reason=f"{type(error).__name__}: {error}"))
                self.remove(sequence.id)
        statistics |= {
            "admitted": self._admitted,
            "preemptions": self._preemptions,
            "num_running": len(self.running),
            "pages_in_use": self.pool.num_held,
        }
        self._admitted, self._preemptions = [], 0
        return [*failures, replace(report, **statistics)]

    def check_idle(self) -> None:
        """Raise if anything is left over although there is nothing to plan and nothing in flight."""
        if self.sequences or len(self._free_slots) != self.limits.num_slots:
            raise RuntimeError(f"The scheduler is idle, yet holds {len(self.sequences)} sequences or lost a slot.")
        self.pool.check(held=[])

    def _grow(self) -> None:
        """Give each running sequence a page for its next token, taking from the lowest in rank if need be."""
        page_size = self.limits.page_size
        for sequence in self.running:  # Preemption shortens this list from its end.
            if sequence.length > len(sequence.pages) * page_size and _backlog(sequence):
                while not self.pool.num_available and sequence.pages:
                    self._preempt(self.running[-1])
                if sequence.pages:
                    sequence.pages.append(self.pool.allocate())

    def _admit(self) -> None:
        """Start waiting sequences, in order of rank, while the step has tokens left for them."""
        priority, spoken_for = None, 0
        while self._waiting:
            sequence = self._waiting[0][1]
            if sequence.id not in self.sequences:
                heapq.heappop(self._waiting)
                continue
            if sequence.rank[0] != priority:
                priority = sequence.rank[0]
                spoken_for = sum(_backlog(other) for other in self.running if other.rank[0] <= priority)
            if spoken_for >= self.step_budget:
                return
            if self._place(sequence):
                heapq.heappop(self._waiting)
                spoken_for += _backlog(sequence)
            elif self.running and self.running[-1].rank[0] > priority:
                self._preempt(self.running[-1])
            else:
                return

    def _place(self, sequence: Sequence) -> bool:
        """Give a sequence a slot and pages for all its tokens, if they are to be had."""
        if not self._free_slots:
            return False
        page_size, length = self.limits.page_size, len(sequence.tokens)
        # A token whose logits are needed has to be computed, even if its page is cached.
        reusable = (sequence.num_scored if sequence.is_scoring else length - 1) // page_size
        cached = self.pool.find(islice(sequence.digests_up_to(reusable, page_size), reusable))
        missing = -(-length // page_size) - len(cached)
        # Leaving every running sequence a page to grow into saves a preemption in the very next steps.
        if missing + self.pool.num_unheld(cached) + len(self.running) > self.pool.num_available:
            return False
        self.pool.share(cached)
        sequence.pages = cached + [self.pool.allocate() for _ in range(missing)]
        sequence.slot, sequence.length = self._free_slots.pop(), length
        sequence.num_published_pages, sequence.num_dispatched = len(cached), len(cached) * page_size
        insort(self.running, sequence, key=attrgetter("rank"))
        self._loads[sequence.slot] = SlotLoad(
            slot=sequence.slot,
            cached_pages=cached,
            sampling=sequence.sampling,
            noise_key=sequence.noise_key,
            prompt_length=sequence.prompt_length,
            tokens=sequence.tokens[:] if sequence.sampling.adjusts_logits else [],
        )
        if not sequence.epoch:
            self._admitted.append((sequence.id, length, sequence.num_dispatched))
        return True

    def _spend(self) -> list[tuple[Sequence, int]]:
        """Share out the step's tokens and rows of logits: decodes first, then the rest in order of rank."""
        decodes, behind = [], []
        for sequence in self.running:
            backlog = _backlog(sequence)
            if backlog == 1:
                decodes.append((sequence, 1))
            elif backlog:
                behind.append((sequence, backlog))
        shares = decodes[: self.step_budget]
        if shares:
            behind = self._affordable(behind, self.step_budget - len(shares))
        wanted = min(len(shares) + sum(backlog for _, backlog in behind), self.step_budget)
        total = self.limits.token_buckets.cut(wanted, keep=len(shares), tolerated_padding=self.limits.tolerated_padding)
        tokens, rows = total - len(shares), self.limits.row_buckets.sizes[-1] - len(shares)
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

    def _advance(self, chunk: Chunk, result: StepResult, report: StepFinished) -> None:
        sequence, _, end, scoring_rows, row = chunk
        sampling, page_size = sequence.sampling, self.limits.page_size
        for page in range(sequence.num_published_pages, end // page_size):
            self.pool.publish(sequence.pages[page], sequence.digests_up_to(page + 1, page_size)[page])
            sequence.num_published_pages += 1
        if sequence.followers and end >= sequence.prompt_length:
            self._release_followers(sequence)
        if scoring_rows:
            report.prompt_scores.append(
                (sequence.id, sequence.num_scored + 1, [result.scores[r] for r in scoring_rows])
            )
            sequence.num_scored += len(scoring_rows)
        if row is not None:
            token = result.tokens[row]
            if sampling.logprobs is not None:
                report.scores[len(report.tokens)] = result.scores[row]
            report.ids.append(sequence.id)
            report.tokens.append(token)
            sequence.tokens.append(token)
            if token in sampling.stop_ids or len(sequence.tokens) - sequence.prompt_length >= sampling.max_tokens:
                self.remove(sequence.id)
        elif end == sequence.prompt_length and not sampling.max_tokens:
            report.prefilled.append(sequence.id)
            self.remove(sequence.id)

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self._enqueue(sequence)
        self._preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and pages. The device runs steps in order, so both can be reused at once."""
        sequence.epoch += 1
        if sequence.pages:
            self.running.remove(sequence)
            self.pool.release(sequence.pages)
            self._free_slots.append(sequence.slot)
            self._loads.pop(sequence.slot, None)
            sequence.pages = []

    def _enqueue(self, sequence: Sequence) -> None:
        heapq.heappush(self._waiting, (sequence.rank, sequence))

    def _release_followers(self, sequence: Sequence) -> None:
        for follower in sequence.followers:
            self._enqueue(follower)
        sequence.followers = []


def _backlog(sequence: Sequence) -> int:
    """The tokens to compute before the sequence can sample again; none if its last token is on its way."""
    if sequence.length - sequence.prompt_length >= sequence.sampling.max_tokens > 0:
        return 0
    return sequence.length - sequence.num_dispatched
