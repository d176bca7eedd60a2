"""Whose turn it is: which waiting sequence starts, which running one gives way, and who gets a step's tokens.

Priority comes first, and arrival last. Between them stand two rules of fairness:
- Tenants share the slots and the device's time equally, as far as each has a use for its share.
- A call that has half of what is running lets its tenant's other calls go first.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container
from itertools import count
from operator import attrgetter

from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.sequence import Sequence

_RANK = attrgetter("rank")


class Turns:
    def __init__(self, limits: Limits) -> None:
        self.running: list[Sequence] = []
        """In order of rank."""
        self._limits = limits
        self._clock = count(1)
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
        if not self._running_by_tenant[sequence.tenant]:
            del self._running_by_tenant[sequence.tenant]
        if sequence.call is not None:
            self._running_by_call[sequence.call] -= 1
            if not self._running_by_call[sequence.call]:
                del self._running_by_call[sequence.call]

    def next_to_start(self, *, but_for: Container[str]) -> Sequence | None:
        """`but_for` has tenants to pass over."""
        firsts = [self._first_of(line) for tenant, line in self._waiting.items() if tenant not in but_for]
        return min(firsts, key=self._standing, default=None)

    def backlog_ahead_of(self, waiting: Sequence) -> int:
        """The tokens that its tenant's running sequences compute before it gets any."""
        own = (other for other in self.running if other.tenant == waiting.tenant)
        return sum(other.backlog for other in own if other.priority <= waiting.priority)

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
        call_bound = max(self._running_by_call[waiting.call] + 1, self._limits.num_slots // 2)
        for other in reversed(self.running):
            if other.priority < waiting.priority:
                break
            if self._running_by_tenant[other.tenant] > tenant_bound:
                return other
            if other.tenant == waiting.tenant and self._running_by_call[other.call] > call_bound:
                return other
        return None

    def share_out(self, wanted: dict[Sequence, int], max_tokens: int) -> dict[Sequence, int]:
        """Cut what sequences want of a step, so that the lightest of N tenants keeps 1 / N of its speed."""
        if len(self._running_by_tenant) < 2:
            return wanted
        allowances = self._allowances(wanted, max_tokens)
        granted = {}
        for sequence in sorted(wanted, key=attrgetter("priority", "last_turn")):
            if allowances[sequence.tenant]:
                granted[sequence] = min(wanted[sequence], allowances[sequence.tenant])
                allowances[sequence.tenant] -= granted[sequence]
                sequence.last_turn = next(self._clock)
        return {sequence: granted[sequence] for sequence in wanted if sequence in granted}

    def whole_inputs(self, lengths: dict[Sequence, int], max_tokens: int) -> list[tuple[Sequence, int]]:
        """Fill a step with inputs that cannot be cut, in the order in which they started. The first always goes."""
        for sequence in lengths:
            sequence.last_turn = sequence.last_turn or next(self._clock)
        shares: list[tuple[Sequence, int]] = []
        left = max_tokens
        for sequence in sorted(lengths, key=attrgetter("priority", "last_turn")):
            if lengths[sequence] <= left or not shares:
                shares.append((sequence, lengths[sequence]))
                left -= lengths[sequence]
        return shares

    def _allowances(self, wanted: dict[Sequence, int], max_tokens: int) -> dict[str, int]:
        demands: Counter[str] = Counter()
        for sequence, num_tokens in wanted.items():
            demands[sequence.tenant] += num_tokens
        overhead = self._limits.tokens_per_weight_read
        best_priority = min((sequence.priority for sequence in wanted), default=0)
        foremost = {sequence.tenant for sequence in wanted if sequence.priority == best_priority}
        lightest_alone = overhead + min((demands[tenant] for tenant in foremost), default=0)
        left = min(len(demands) * lightest_alone - overhead, max_tokens)
        allowances: dict[str, int] = {}
        for tenant in sorted(demands, key=demands.__getitem__):
            equal_share = max(left // (len(demands) - len(allowances)), 1)
            allowances[tenant] = min(demands[tenant], equal_share)
            left -= allowances[tenant]
        return allowances

    def _standing(self, sequence: Sequence) -> tuple[int, int, tuple[int, int]]:
        return sequence.priority, self._running_by_tenant[sequence.tenant], sequence.rank

    def _first_of(self, line: list[Sequence]) -> Sequence:
        first = line[0]
        num_running = self._running_by_call[first.call]
        if not num_running or 2 * num_running < len(self.running):
            return first
        other = next((sequence for sequence in line if sequence.call != first.call), first)
        return other if other.priority == first.priority else first
