"""What sequences hold of the devices' caches, and what they leave there for the sequences that follow.

A sequence has one page table for each group of attention layers, all filled from one pool. A windowed table lets go
of its pages as they fall out of sight:

    full table       | 7 | 2 | 9 | 4 | 1 |
    windowed table   | - | - | - | 5 | 8 |

Recurrent layers keep one state for each slot. The state cannot be wound back, so a prefix is reusable only up to a
*snapshot*: a copy of the state, taken when a step ended on that page's edge.

Full pages and snapshots are also copied to the host's store, and back when a sequence wants one that the devices lack.
Adapters' slots are kept as pages are: shared while in use, and then cached until another adapter needs the room.
"""

import enum
from itertools import takewhile
from typing import NamedTuple

from jaxserve.protocol.messages import Adapter
from jaxserve.runtime.cache.page_pool import PagePool
from jaxserve.runtime.cache.page_store import PageStore
from jaxserve.runtime.cache.store_tier import StoreTier
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import NO_ADAPTER, Transfers
from jaxserve.runtime.scheduling.sequence import Sequence

OUTPUT_SNAPSHOT_TOKENS = 256
"""With a store, the most of a recurrent model's output that a recovery computes again."""


class _Hit(NamedTuple):
    """The start of a sequence, as found in the prefix cache."""

    num_pages: int
    keys: list[list[bytes]]
    """In each table, of those pages that are still in sight."""
    num_known_pages: int
    """What `num_pages` would be with a snapshot at every page."""

    @property
    def keys_in_order(self) -> list[bytes]:
        """Of position, whichever table they are in."""
        longest = max(map(len, self.keys))
        return [table[-back] for back in range(longest, 0, -1) for table in self.keys if back <= len(table)]


class Placement(NamedTuple):
    """What the device must be told of a sequence that has got its pages."""

    snapshot: int | None
    new_adapters: dict[int, Adapter]
    """By adapter slot: its adapter, unless that is there already."""


class Delay(enum.Enum):
    """Why a sequence cannot start yet."""

    NO_ROOM = enum.auto()
    RESTORING = enum.auto()


class Caches:
    def __init__(self, limits: Limits, store: PageStore | None = None) -> None:
        self._store = store
        self._pages = StoreTier(limits.num_pages, store.pages if store else None)
        self._states = StoreTier(limits.num_snapshots, store.states if store else None)
        self.pool = self._pages.pool
        self.lacks_draft = self._pages.lacks_draft
        self.snapshots = self._states.pool
        self.adapter_slots = PagePool(limits.num_adapter_slots)
        self._limits = limits
        self._page_size = limits.page_size
        self._largest_step = limits.token_buckets.sizes[-1]
        self._salts = [table.to_bytes(2) for table in range(len(limits.windows))]
        self._windowed = [(table, window) for table, window in enumerate(limits.windows) if window]
        self._snapshot_interval = -(-2 * self._largest_step // limits.page_size) * limits.page_size
        self._refreshed_at = 0

    @property
    def has_unsaved(self) -> bool:
        return self._pages.has_unsaved or self._states.has_unsaved

    def place(self, sequence: Sequence, slot: int, *, neighbours: list[Sequence]) -> Placement | Delay:
        """Give a sequence what is cached of it and pages for the rest, if they are to be had."""
        adapter = sequence.sampling.adapter
        is_adapter_new = adapter is not None and self.adapter_slots.find(adapter.stamp) is None
        if is_adapter_new and not self.adapter_slots.num_available:
            return Delay.NO_ROOM
        length = len(sequence.tokens)
        hit = self._look_up(sequence)
        found = {key: self.pool.find(key) for key in hit.keys_in_order}
        cached = [page for page in found.values() if page is not None]
        stored = [key for key, page in found.items() if page is None]
        # Leaving every running sequence a page to grow into saves a preemption in the very next steps.
        wanted = self._limits.pages_for(length) + len(neighbours) * len(self._salts)
        if wanted - len(cached) + self.pool.num_unheld(cached) > self.pool.num_available:
            return Delay.NO_ROOM

        self.pool.share(cached)
        allowed = self._restores_allowed(sequence, neighbours) if stored else 0
        restored = self._pages.bring_back(stored[:allowed])
        if len(restored) < len(stored):  # They wait in the prefix cache for the rest.
            self.pool.release(cached + restored)
            return Delay.RESTORING
        self._pages.note_use(list(found))

        sequence.adapter_slot = self._hold_adapter(adapter) if adapter else NO_ADAPTER
        sequence.first_pages = [hit.num_pages - len(table) for table in hit.keys]
        sequence.tables = [[0] * (hit.num_pages - len(table)) + [self.pool[key] for key in table] for table in hit.keys]
        sequence.length = length
        sequence.num_dispatched = hit.num_pages * self._page_size
        sequence.num_cached_pages = sequence.num_published_pages = hit.num_pages
        sequence.skips_cache = False
        # Worth a snapshot: where this prompt leaves an earlier one, and where a repeat of it would resume.
        edges = hit.num_known_pages, (sequence.prompt_length - 1) // self._page_size
        sequence.marks = [edge * self._page_size for edge in edges]
        self.grow(sequence)
        new_adapters = {sequence.adapter_slot: adapter} if adapter and is_adapter_new else {}
        return Placement(self._find_state(sequence, slot), new_adapters)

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

    def nears_output_snapshot(self, sequence: Sequence, num_tokens: int) -> bool:
        """Whether one is due within so many tokens. A step with drafts cannot take it."""
        if not (self._store and self._limits.num_snapshots):
            return False
        return sequence.num_dispatched % OUTPUT_SNAPSHOT_TOKENS + num_tokens >= OUTPUT_SNAPSHOT_TOKENS

    def reserve_snapshot(self, sequence: Sequence, end: int) -> int | None:
        """Where to copy the state after a step that ends at `end`, if anywhere. The caller releases it."""
        if not (self._takes_snapshots(sequence) and self.snapshots.num_available):
            return None
        is_due_in_output = self._store and end > sequence.prompt_length and not end % OUTPUT_SNAPSHOT_TOKENS
        is_due = is_due_in_output or end in sequence.marks or not end % self._snapshot_interval
        return self.snapshots.allocate() if is_due else None

    def commit(self, sequence: Sequence, end: int, snapshot: int | None) -> None:
        """The first `end` tokens are computed and finite: offer them to others, and let go of what is out of sight."""
        for page in range(sequence.num_published_pages, end // self._page_size):
            digest = sequence.digests_up_to(page + 1, self._page_size)[page]
            for table, salt in zip(sequence.tables, self._salts, strict=True):
                self._pages.publish(table[page], digest + salt)
            sequence.num_published_pages += 1
        if snapshot is not None:
            self._states.publish(snapshot, sequence.digests[end // self._page_size - 1])
        for index, window in self._windowed:
            if (first := self._first_in_sight(end, window)) > sequence.first_pages[index]:
                self.pool.release(sequence.tables[index][sequence.first_pages[index] : first])
                sequence.first_pages[index] = first

    def retract(self, sequence: Sequence) -> None:
        """Withdraw from the prefix cache and the store whatever a sequence that met NaN may have read it from."""
        self._pages.retract([digest + salt for digest in sequence.digests for salt in self._salts])
        self._states.retract(sequence.digests)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.held_pages)
        sequence.tables, sequence.first_pages = [], []
        if sequence.adapter_slot != NO_ADAPTER:
            self.adapter_slots.release([sequence.adapter_slot])

    def take_transfers(self, running: list[Sequence]) -> Transfers | None:
        """The copies to and from the store since the last call. Any allocation of a page or a snapshot may add one."""
        if not self._store:
            return None
        shelf = self._store.pages.shelf
        if shelf.num_writes - self._refreshed_at > shelf.capacity // 4:  # Or a long stream's first pages would age out.
            self._refreshed_at = shelf.num_writes
            for sequence in running:
                self._pages.keep_fresh(self._published_keys(sequence))
        transfers = Transfers(self._pages.take_moves(), self._states.take_moves())
        return transfers if any(transfers) else None

    def check_idle(self) -> None:
        for pool in self.pool, self.snapshots, self.adapter_slots:
            pool.check(held=[])

    def _hold_adapter(self, adapter: Adapter) -> int:
        slot = self.adapter_slots.find(adapter.stamp)
        if slot is None:
            slot = self.adapter_slots.allocate()
            self.adapter_slots.publish(slot, adapter.stamp)
        else:
            self.adapter_slots.share([slot])
        return slot

    def _restores_allowed(self, sequence: Sequence, neighbours: list[Sequence]) -> int:
        """While streams run, a step restores a quarter of the pages that it could compute, so their gaps stay even."""
        is_paused_stream = len(sequence.tokens) > sequence.prompt_length
        if is_paused_stream or not any(other.is_streaming for other in neighbours):
            return self._limits.num_pages
        pages_in_a_step = -(-self._largest_step // (4 * self._page_size)) * len(self._salts)
        return max(pages_in_a_step - self._pages.num_restores, 0)

    def _find_state(self, sequence: Sequence, slot: int) -> int | None:
        """The snapshot at the end of its cached pages. If only the store has that, it goes straight to the slot."""
        if not (self._limits.num_snapshots and sequence.num_cached_pages):
            return None
        digest = sequence.digests[sequence.num_cached_pages - 1]
        self._states.note_use([digest])
        snapshot = self.snapshots.find(digest)
        if snapshot is None:
            self._states.restore_into(slot, digest)
        else:  # It is read before any later one is written, so it need not be held.
            self.snapshots.touch(snapshot)
        return snapshot

    def _published_keys(self, sequence: Sequence) -> list[bytes]:
        tables = zip(sequence.first_pages, self._salts, strict=True)
        end = sequence.num_published_pages
        return [digest + salt for first, salt in tables for digest in sequence.digests[first:end]]

    def _takes_snapshots(self, sequence: Sequence) -> bool:
        return bool(self._limits.num_snapshots and (self._limits.prefix_caching or sequence.followers or self._store))

    def _first_in_sight(self, position: int, window: int | None) -> int:
        return max(position - window + 1, 0) // self._page_size if window else 0

    def _look_up(self, sequence: Sequence) -> _Hit:
        # A token whose logits are needed has to be computed, even if its page is cached.
        reusable = (sequence.num_scored if sequence.is_scoring else len(sequence.tokens) - 1) // self._page_size
        digests = sequence.digests_up_to(reusable, self._page_size)
        tables = list(zip(self._limits.windows, self._salts, strict=True))

        def keys_in_sight(end: int, window: int | None, salt: bytes) -> list[bytes]:
            return [digest + salt for digest in digests[self._first_in_sight(end * self._page_size, window) : end]]

        def longest_up_to(end: int) -> int:
            for window, salt in tables:
                keys = keys_in_sight(end, window, salt)
                are_kept = self._pages.are_kept(keys, reads_store=sequence.reads_store)
                num_missing = len(keys) - sum(takewhile(bool, are_kept))
                if num_missing:
                    return end - num_missing
            return end

        def last_snapshot_up_to(end: int) -> int:
            are_kept = self._states.are_kept(digests[:end][::-1], reads_store=sequence.reads_store)
            return next((end - back for back, is_kept in enumerate(are_kept) if is_kept), 0)

        end = 0 if sequence.skips_cache else reusable
        known = None
        while True:
            while (shorter := longest_up_to(end)) < end:
                end = shorter
            known = end if known is None else known
            if not self._limits.num_snapshots or (shorter := last_snapshot_up_to(end)) == end:
                break
            end = shorter
        return _Hit(end, [keys_in_sight(end, window, salt) for window, salt in tables], known)
