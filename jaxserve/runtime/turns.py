"""Whose turn it is: the order in which waiting sequences start, and which running one gives way.

Priority comes first, and arrival last. Between them stand two rules of fairness:
- Tenants share the slots equally, as far as each has a use for its share.
- A call that has half of what is running lets its tenant's other calls go first.
"""

from bisect import bisect_left, insort
from collections import Counter
from operator import attrgetter

from jaxserve.runtime.sequence import Sequence

_RANK = attrgetter("rank")


class Turns:
    def __init__(self, num_slots: int) -> None:
        self.running: list[Sequence] = []
        """In order of rank."""
        self._num_slots = num_slots
        self._waiting: dict[str, list[Sequence]] = {}
        """By tenant, each in order of rank."""
        self._running_by_tenant: Counter[str] = Counter()
        self._running_by_call: Counter[int | None] = Counter()

    def enqueue(self, sequence: Sequence) -> None:
        insort(self._waiting.setdefault(sequence.tenant, []), sequence, key=_RANK)

    def dequeue(self, sequence: Sequence) -> None:
        """Does nothing to a sequence that is not waiting."""
        line = self._waiting.get(sequence.tenant, [])
        place = bisect_left(line, sequence.rank, key=_RANK)
        if place < len(line) and line[place] is sequence:
            del line[place]
            if not line:
                del self._waiting[sequence.tenant]

    def start(self, sequence: Sequence) -> None:
        self.dequeue(sequence)
        insort(self.running, sequence, key=_RANK)
        self._running_by_tenant[sequence.tenant] += 1
        if sequence.call is not None:
            self._running_by_call[sequence.call] += 1

    def stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._running_by_tenant[sequence.tenant] -= 1
        if sequence.call is not None:
            self._running_by_call[sequence.call] -= 1
            if not self._running_by_call[sequence.call]:
                del self._running_by_call[sequence.call]

    def next_to_start(self) -> Sequence | None:
        return min(map(self._first_of, self._waiting.values()), key=self._standing, default=None)

    def last_in_standing(self) -> Sequence:
        """The running sequence that gives up its pages when the pool runs out."""
        return max(self.running, key=self._standing)

    def gives_way_to(self, waiting: Sequence) -> Sequence | None:
        """A running sequence that has less right to its slot than this one."""
        if not self.running:
            return None
        if self.running[-1].priority > waiting.priority:
            return self.last_in_standing()
        # Each bound leaves the loser with no less than the winner, so that neither takes the slot back.
        tenant_bound = self._running_by_tenant[waiting.tenant] + 1
        call_bound = max(self._running_by_call[waiting.call] + 1, self._num_slots // 2)
        for other in reversed(self.running):
            if other.priority < waiting.priority:
                break
            if self._running_by_tenant[other.tenant] > tenant_bound:
                return other
            if other.tenant == waiting.tenant and self._running_by_call[other.call] > call_bound:
                return other
        return None

    def _standing(self, sequence: Sequence) -> tuple[int, int, tuple[int, int]]:
        return sequence.priority, self._running_by_tenant[sequence.tenant], sequence.rank

    def _first_of(self, line: list[Sequence]) -> Sequence:
        first = line[0]
        num_running = self._running_by_call[first.call]
        if not num_running or 2 * num_running < len(self.running):
            return first
        other = next((sequence for sequence in line if sequence.call != first.call), first)
        return other if other.priority == first.priority else first
