"""What sequences hold of the devices' caches, and what they leave there for the sequences that follow.

A sequence has one page table for each group of attention layers, all filled from one pool. A windowed table lets go
of its pages as they fall out of sight:

    full table       | 7 | 2 | 9 | 4 | 1 |
    windowed table   | - | - | - | 5 | 8 |

Recurrent layers keep one state for each slot. The state cannot be wound back, so a prefix is reusable only up to a
*snapshot*: a copy of the state, taken when a step ended on that page's edge.

If the host has pages, one that is evicted from the pool is copied there, and back when a sequence wants it. Adapters'
slots are kept as pages are: shared while in use, and then cached until another adapter needs the room.
"""

from typing import NamedTuple

from jaxserve.protocol.messages import Adapter
from jaxserve.runtime.cache.page_pool import PagePool
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import NO_ADAPTER, Transfer
from jaxserve.runtime.scheduling.sequence import Sequence


class _Hit(NamedTuple):
    """The start of a sequence, as found in the prefix cache."""

    num_pages: int
    digests: list[list[bytes]]
    """In each table, of those pages that are still in sight."""
    snapshot: int | None
    num_known_pages: int
    """What `num_pages` would be with a snapshot at every page."""


class Placement(NamedTuple):
    """What the device must be told of a sequence that has got its pages."""

    num_cached_pages: int
    snapshot: int | None
    new_adapters: dict[int, Adapter]
    """By adapter slot: its adapter, unless that is there already."""


class Caches:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.num_pages, self._spill)
        self.host = PagePool(limits.num_host_pages)
        self.snapshots = PagePool(limits.num_snapshots)
        self.adapter_slots = PagePool(limits.num_adapter_slots)
        self._transfers: list[Transfer] = []
        self._limits = limits
        self._page_size = limits.page_size
        self._largest_step = limits.token_buckets.sizes[-1]
        self._salts = [table.to_bytes(2) for table in range(len(limits.windows))]
        self._windowed = [(table, window) for table, window in enumerate(limits.windows) if window]
        self._snapshot_interval = -(-2 * self._largest_step // limits.page_size) * limits.page_size

    def place(self, sequence: Sequence, *, neighbours: int) -> Placement | None:
        """Give a sequence what is cached of it and pages for the rest, if they are to be had."""
        adapter = sequence.sampling.adapter
        is_adapter_new = adapter is not None and self.adapter_slots.find(adapter.stamp) is None
        if is_adapter_new and not self.adapter_slots.num_available:
            return None
        length = len(sequence.tokens)
        hit = self._look_up(sequence)
        found = {digest: self.pool.find(digest) for table in hit.digests for digest in table}
        cached = [page for page in found.values() if page is not None]
        # Leaving every running sequence a page to grow into saves a preemption in the very next steps.
        wanted = self._limits.pages_for(length) + neighbours * len(self._salts)
        if wanted - len(cached) + self.pool.num_unheld(cached) > self.pool.num_available:
            return None
        sequence.adapter_slot = self._hold_adapter(adapter) if adapter else NO_ADAPTER
        self.pool.share(cached)
        self._bring_back([digest for digest, page in found.items() if page is None])
        if hit.snapshot is not None:  # It is read before any later one is written, so it need not be held.
            self.snapshots.touch(hit.snapshot)
        sequence.first_pages = [hit.num_pages - len(table) for table in hit.digests]
        sequence.tables = [
            [0] * (hit.num_pages - len(table)) + [self.pool[digest] for digest in table] for table in hit.digests
        ]
        sequence.length = length
        sequence.num_dispatched = hit.num_pages * self._page_size
        sequence.num_published_pages = hit.num_pages
        # Worth a snapshot: where this prompt leaves an earlier one, and where a repeat of it would resume.
        edges = hit.num_known_pages, (sequence.prompt_length - 1) // self._page_size
        sequence.marks = [edge * self._page_size for edge in edges]
        self.grow(sequence)
        new_adapters = {sequence.adapter_slot: adapter} if adapter and is_adapter_new else {}
        return Placement(hit.num_pages, hit.snapshot, new_adapters)

    def grow(self, sequence: Sequence, drafts: int = 0) -> bool:
        """Give a sequence the pages that its next step may write. Returns False if the pool ran out first."""
        for table, window in zip(sequence.tables, self._limits.windows, strict=True):
            end = sequence.length + drafts
            end = min(end, sequence.num_dispatched + self._largest_step) if window else end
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
        for pages in self.pool, self.host:
            pages.retract(digest + salt for digest in sequence.digests for salt in self._salts)
        self.snapshots.retract(sequence.digests)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.held_pages)
        sequence.tables, sequence.first_pages = [], []
        if sequence.adapter_slot != NO_ADAPTER:
            self.adapter_slots.release([sequence.adapter_slot])

    def take_transfers(self) -> list[Transfer]:
        """The copies to and from the host since the last call, in order. Any allocation of a page may add one."""
        transfers = self._transfers
        self._transfers = []
        return transfers

    def check_idle(self) -> None:
        for pool in self.pool, self.host, self.snapshots, self.adapter_slots:
            pool.check(held=[])

    def _hold_adapter(self, adapter: Adapter) -> int:
        slot = self.adapter_slots.find(adapter.stamp)
        if slot is None:
            slot = self.adapter_slots.allocate()
            self.adapter_slots.publish(slot, adapter.stamp)
        else:
            self.adapter_slots.share([slot])
        return slot

    def _spill(self, page: int, digest: bytes) -> None:
        if (kept := self.host.find(digest)) is not None:
            self.host.touch(kept)
        elif self.host.num_available:
            host_page = self.host.allocate()
            self._transfers.append(Transfer(True, page, host_page))
            self.host.publish(host_page, digest)
            self.host.release([host_page])

    def _bring_back(self, digests: list[bytes]) -> None:
        host_pages = [self.host[digest] for digest in digests]
        self.host.share(host_pages)  # The pages that make room for these must not take their places.
        pages = [self.pool.allocate() for _ in digests]
        for page, host_page, digest in zip(pages, host_pages, digests, strict=True):
            self._transfers.append(Transfer(False, page, host_page))
            self.pool.publish(page, digest)
        self.host.release(host_pages)

    def _is_kept(self, digest: bytes) -> bool:
        return self.pool.find(digest) is not None or self.host.find(digest) is not None

    def _takes_snapshots(self, sequence: Sequence) -> bool:
        return bool(self._limits.num_snapshots and (self._limits.prefix_caching or sequence.followers))

    def _first_in_sight(self, position: int, window: int | None) -> int:
        return max(position - window + 1, 0) // self._page_size if window else 0

    def _look_up(self, sequence: Sequence) -> _Hit:
        # A token whose logits are needed has to be computed, even if its page is cached.
        reusable = (sequence.num_scored if sequence.is_scoring else len(sequence.tokens) - 1) // self._page_size
        digests = sequence.digests_up_to(reusable, self._page_size)
        tables = list(zip(self._limits.windows, self._salts, strict=True))

        def in_sight(end: int, window: int | None) -> range:
            return range(self._first_in_sight(end * self._page_size, window), end)

        def longest_up_to(end: int) -> int:
            for window, salt in tables:
                missing = next(
                    (page for page in in_sight(end, window) if not self._is_kept(digests[page] + salt)), None
                )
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
        needed = [[digests[page] + salt for page in in_sight(end, window)] for window, salt in tables]
        return _Hit(end, needed, snapshot, known)
