"""What sequences hold of the devices' caches, and what they leave there for the sequences that follow.

A sequence has one page table for each group of attention layers, all filled from one pool. A windowed table lets go
of its pages as they fall out of sight:

    full table       | 7 | 2 | 9 | 4 | 1 |
    windowed table   | - | - | - | 5 | 8 |

Recurrent layers keep one state for each slot. The state cannot be wound back, so a prefix is reusable only up to a
*snapshot*: a copy of the state, taken when a step ended on that page's edge.
"""

from typing import NamedTuple

from jaxserve.runtime.limits import Limits
from jaxserve.runtime.page_pool import PagePool
from jaxserve.runtime.sequence import Sequence


class Hit(NamedTuple):
    """The start of a sequence, as found in the prefix cache."""

    num_pages: int
    tables: list[list[int]]
    """Of those pages, the ones that are still in sight."""
    snapshot: int | None
    num_known_pages: int
    """What `num_pages` would be with a snapshot at every page."""


class Caches:
    def __init__(self, limits: Limits) -> None:
        self.pool, self.snapshots = PagePool(limits.num_pages), PagePool(limits.num_snapshots)
        self._limits, self._page_size, self._largest_step = limits, limits.page_size, limits.token_buckets.sizes[-1]
        self._salts = [table.to_bytes(2) for table in range(len(limits.windows))]
        self._windowed = [(table, window) for table, window in enumerate(limits.windows) if window]
        self._snapshot_interval = -(-2 * self._largest_step // limits.page_size) * limits.page_size

    def place(self, sequence: Sequence, *, neighbours: int) -> Hit | None:
        """Give a sequence what is cached of it and pages for the rest, if they are to be had."""
        length, hit = len(sequence.tokens), self._look_up(sequence)
        cached = [page for table in hit.tables for page in table]
        # Leaving every running sequence a page to grow into saves a preemption in the very next steps.
        wanted = self._limits.pages_for(length) + neighbours * len(self._salts)
        if wanted - len(cached) + self.pool.num_unheld(cached) > self.pool.num_available:
            return None
        self.pool.share(cached)
        if hit.snapshot is not None:  # It is read before any later one is written, so it need not be held.
            self.snapshots.touch(hit.snapshot)
        sequence.first_pages = [hit.num_pages - len(table) for table in hit.tables]
        sequence.tables = [[0] * first + table for first, table in zip(sequence.first_pages, hit.tables, strict=True)]
        sequence.length, sequence.num_dispatched = length, hit.num_pages * self._page_size
        sequence.num_published_pages = hit.num_pages
        # Worth a snapshot: where this prompt leaves an earlier one, and where a repeat of it would resume.
        edges = hit.num_known_pages, (sequence.prompt_length - 1) // self._page_size
        sequence.marks = [edge * self._page_size for edge in edges]
        self.grow(sequence)
        return hit

    def grow(self, sequence: Sequence) -> bool:
        """Give a sequence the pages that its next step may write. Returns False if the pool ran out first."""
        for table, window in zip(sequence.tables, self._limits.windows, strict=True):
            end = min(sequence.length, sequence.num_dispatched + self._largest_step) if window else sequence.length
            while len(table) * self._page_size < end:
                if not self.pool.num_available:
                    return False
                table.append(self.pool.allocate())
        sequence.capacity = min(map(len, sequence.tables)) * self._page_size
        return True

    def until_next_snapshot(self, sequence: Sequence, backlog: int) -> int:
        """How many of its next `backlog` tokens one step may compute without passing a place for a snapshot."""
        if not self._takes_snapshots(sequence):
            return backlog
        start, interval = sequence.num_dispatched, self._snapshot_interval
        return min(backlog, interval - start % interval, *(mark - start for mark in sequence.marks if mark > start))

    def reserve_snapshot(self, sequence: Sequence, end: int) -> int | None:
        """Where to copy the state after a step that ends at `end`, if anywhere. The caller releases it."""
        is_due = self._takes_snapshots(sequence) and (end in sequence.marks or not end % self._snapshot_interval)
        return self.snapshots.allocate() if is_due and self.snapshots.num_available else None

    def commit(self, sequence: Sequence, end: int, snapshot: int | None) -> None:
        """The first `end` tokens are computed and finite: offer them to others, and let go of what is out of sight."""
        for page in range(sequence.num_published_pages, end // self._page_size):
            digest = sequence.digests_up_to(page + 1, self._page_size)[page]
            for table, salt in zip(sequence.tables, self._salts, strict=True):
                self.pool.publish(table[page], digest + salt)
            sequence.num_published_pages += 1
        if snapshot is not None:
            self.snapshots.publish(snapshot, sequence.digests[end // self._page_size - 1])
        for index, window in self._windowed:
            if (first := self._first_in_sight(end, window)) > sequence.first_pages[index]:
                self.pool.release(sequence.tables[index][sequence.first_pages[index] : first])
                sequence.first_pages[index] = first

    def retract(self, sequence: Sequence) -> None:
        """Withdraw from the prefix cache whatever a sequence that met NaN may have read it from."""
        self.pool.retract(sequence.held_pages)
        self.snapshots.retract([found for found in map(self.snapshots.find, sequence.digests) if found is not None])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.held_pages)
        sequence.tables, sequence.first_pages = [], []

    def _takes_snapshots(self, sequence: Sequence) -> bool:
        return bool(self._limits.num_snapshots and (self._limits.prefix_caching or sequence.followers))

    def _first_in_sight(self, position: int, window: int | None) -> int:
        return max(position - window + 1, 0) // self._page_size if window else 0

    def _look_up(self, sequence: Sequence) -> Hit:
        # A token whose logits are needed has to be computed, even if its page is cached.
        reusable = (sequence.num_scored if sequence.is_scoring else len(sequence.tokens) - 1) // self._page_size
        digests, find = sequence.digests_up_to(reusable, self._page_size), self.pool.find
        tables = list(zip(self._limits.windows, self._salts, strict=True))

        def in_sight(end: int, window: int | None) -> range:
            return range(self._first_in_sight(end * self._page_size, window), end)

        def longest_up_to(end: int) -> int:
            for window, salt in tables:
                missing = next((page for page in in_sight(end, window) if find(digests[page] + salt) is None), None)
                if missing is not None:
                    return missing
            return end

        end, known, snapshot = reusable, None, None
        while True:
            while (shorter := longest_up_to(end)) < end:
                end = shorter
            known = end if known is None else known
            if not end or not self._limits.num_snapshots:
                break
            if (snapshot := self.snapshots.find(digests[end - 1])) is not None:
                break
            while end and self.snapshots.find(digests[end - 1]) is None:
                end -= 1
        pages = [[self.pool[digests[page] + salt] for page in in_sight(end, window)] for window, salt in tables]
        return Hit(end, pages, snapshot, known)
