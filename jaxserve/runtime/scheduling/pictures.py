"""Decides what the tower does in each step, and keeps the books of its outputs.

A sequence goes no further than the first picture whose outputs it does not hold. It gets them from the cache, or from
the tower, which works on one picture at a time and for a bounded part of each step. It lets go of them as soon as its
tokens there are dispatched, and they stay cached under the picture's digest until another needs the room.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from jaxserve.runtime.cache.page_pool import PagePool
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Encoding, Plan, Sight
from jaxserve.runtime.scheduling.prompt_pictures import Placed
from jaxserve.runtime.scheduling.sequence import Sequence
from jaxserve.runtime.scheduling.step_budget import Share

_SHARE_BESIDE_STREAMS = 0.5
"""Of a full step's work, what the tower may add to a step for which streams are waiting."""


@dataclass
class TowerStep:
    """The tower's part of a step."""

    encodings: list[Encoding] = field(default_factory=list)
    sequence_ids: list[int] = field(default_factory=list)
    num_finished: int = 0
    work: int = 0


@dataclass
class _Job:
    sequence: Sequence
    placed: Placed
    pages: list[int]
    units_done: int = 0


class Pictures:
    def __init__(self, limits: Limits) -> None:
        self._tower = limits.tower
        self.pool = PagePool(limits.tower.num_pages if limits.tower else 0)
        self._held: dict[Sequence, dict[Placed, list[int]]] = {}
        self._job: _Job | None = None
        self._tokens_per_weight_read = limits.tokens_per_weight_read
        self._clock = itertools.count(1)

    def encode(self, running: list[Sequence], max_tokens: int) -> TowerStep:
        """Get hold of the pictures that lie within a step's reach, for each sequence in its turn."""
        step = TowerStep()
        if not self._tower:
            return step
        wanting = [each for each in running if each.pictures and each.num_dispatched < each.pictures.end]
        if not wanting:
            return step
        most_work = self._allowance(running, max_tokens) * self._tower.text_token_work
        self._carry_on(step, most_work)
        for sequence in _in_turn(wanting, running):
            held = self._held.setdefault(sequence, {})
            for placed in _ahead_of(sequence, max_tokens):
                if placed not in held and not self._hold_cached(sequence, placed) and not self._job:
                    if len(placed.page_keys) > self.pool.num_available:
                        return step  # Later sequences would only keep it waiting longer.
                    self._job = _Job(sequence, placed, [self.pool.allocate() for _ in placed.page_keys])
                    sequence.last_tower_turn = next(self._clock)
                    self._carry_on(step, most_work)
                if placed not in held:
                    break
        return step

    def within_reach(self, backlogs: dict[Sequence, int]) -> dict[Sequence, int]:
        """As much of each backlog as has its pictures ready. A chunk may hold only one that is seen both ways."""
        if not self._tower:
            return backlogs
        reachable = {}
        for sequence, backlog in backlogs.items():
            for number, placed in enumerate(_ahead_of(sequence, backlog)):
                if placed not in self._held.get(sequence, ()) or (number and self._tower.is_two_way):
                    backlog = placed.start - sequence.num_dispatched
                    break
            if backlog > 0:
                reachable[sequence] = backlog
        return reachable

    def keep_whole(self, prefills: list[Share], room: int) -> list[Share]:
        """Move each cut out of any picture that is seen both ways: to its end if there is `room`, or to its start.

        Sequences that stand at such a picture go first, and the first of them always fits, as the buckets allow for.
        """
        if not (self._tower and self._tower.is_two_way):
            return prefills
        stands_at_a_picture = {sequence: any(_ahead_of(sequence, 1)) for sequence, _ in prefills}
        shares: dict[Sequence, int] = {}
        for sequence, wanted in sorted(prefills, key=lambda share: not stands_at_a_picture[share[0]]):
            whole = wanted + self.rest_of_picture(sequence, wanted)
            if stands_at_a_picture[sequence] and not shares:
                room = max(room, 1 + self.rest_of_picture(sequence, 1))
            count = min(whole, room)
            if self.rest_of_picture(sequence, count):
                count = max(next(iter(_ahead_of(sequence, count))).start - sequence.num_dispatched, 0)
            room -= count
            # Each token that is scored takes a row. So the rest of the picture is computed, and then again later.
            shares[sequence] = min(count, wanted) if sequence.is_scoring else count
        return [(sequence, shares[sequence]) for sequence, _ in prefills if shares[sequence]]

    def rest_of_picture(self, sequence: Sequence, count: int) -> int:
        """The tokens after a sequence's next `count` that those attend to."""
        if not (sequence.pictures and self._tower and self._tower.is_two_way and count):
            return 0
        end = sequence.num_dispatched + count
        return next((placed.end - end for placed in sequence.pictures.between(end - 1, end)), 0)

    def show(self, plan: Plan, sequence: Sequence) -> None:
        """Tell the device of the pictures in the chunk that this sequence has just added to a plan."""
        count, end = plan.token_counts[-1], plan.context_lengths[-1]
        start = end - count
        pictures = sequence.pictures
        if not pictures or start >= pictures.end:
            return
        cells = np.full(count, -1)
        two_way = 0, 0
        for placed in pictures.between(start, end):
            first, last = max(placed.start, start), min(placed.end, end)
            own = placed.cells_in(self._held[sequence][placed])
            cells[first - start : last - start] = own[first - placed.start : last - placed.start]
            two_way = placed.start, placed.end
            if placed.end <= sequence.num_dispatched:
                self.pool.release(self._held[sequence].pop(placed))
        shifts = pictures.rope_shifts
        rope_shifts = [] if shifts is None else shifts.take(range(start, end), 1, mode="clip").tolist()
        plan.sights.append(Sight(len(plan.slots) - 1, cells.tolist(), rope_shifts, two_way))

    def retract(self, sequence: Sequence) -> None:
        """Withdraw from the cache the pictures of a sequence that met NaN."""
        for placed in sequence.pictures.placed if sequence.pictures else ():
            self.pool.retract(placed.page_keys)

    def release(self, sequence: Sequence) -> None:
        for pages in self._held.pop(sequence, {}).values():
            self.pool.release(pages)
        if self._job and self._job.sequence is sequence:
            self.pool.release(self._job.pages)
            self._job = None

    def _allowance(self, running: list[Sequence], max_tokens: int) -> float:
        """How long the tower may take, in tokens of text. Among tenants, that is as long as the lightest's own step."""
        demands: Counter[str] = Counter()
        for sequence in running:
            demands[sequence.tenant] += sequence.backlog
        allowance = max_tokens * (_SHARE_BESIDE_STREAMS if any(each.is_streaming for each in running) else 1)
        return min(allowance, self._tokens_per_weight_read + min(demands.values())) if len(demands) > 1 else allowance

    def _hold_cached(self, sequence: Sequence, placed: Placed) -> bool:
        keys = placed.page_keys
        if any(self.pool.find(key) is None for key in keys):
            return False
        pages = self._held[sequence][placed] = [self.pool[key] for key in keys]
        self.pool.share(pages)
        return True

    def _carry_on(self, step: TowerStep, most_work: float) -> None:
        """Take the tower's picture as far as the step allows. Its first unit in a step may be of any size."""
        job, tower = self._job, self._tower
        if not (job and tower):
            return
        num_tokens = job.placed.num_tokens
        num_units = tower.num_units(num_tokens)
        first = job.units_done
        while job.units_done < num_units:
            work = tower.unit_work(job.units_done, num_tokens)
            if step.work and step.work + work > most_work:
                break
            step.work += work
            job.units_done += 1
        if job.units_done > first:
            news = {} if first else {"picture": job.placed.picture, "pages": job.pages}
            step.encodings.append(Encoding(first_unit=first, end_unit=job.units_done, **news))  # type: ignore[arg-type]
            step.sequence_ids.append(job.sequence.id)
        if job.units_done == num_units:
            for page, key in zip(job.pages, job.placed.page_keys, strict=True):
                self.pool.publish(page, key)
            self._held[job.sequence][job.placed] = job.pages
            self._job = None
            step.num_finished += 1


def _in_turn(wanting: list[Sequence], running: list[Sequence]) -> list[Sequence]:
    """By priority, then the tenant that has waited longest for the tower, and then as they are."""
    last_turns: dict[str, int] = {}
    for sequence in running:
        last_turns[sequence.tenant] = max(last_turns.get(sequence.tenant, 0), sequence.last_tower_turn)
    return sorted(wanting, key=lambda sequence: (sequence.priority, last_turns[sequence.tenant]))


def _ahead_of(sequence: Sequence, count: int) -> list[Placed]:
    """The pictures that a sequence's next `count` tokens touch."""
    start = sequence.num_dispatched
    pictures = sequence.pictures
    return list(pictures.between(start, start + count)) if pictures and start < pictures.end else []
