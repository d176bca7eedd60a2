"""Decides what moves between one of the devices' pools and the host's store. Nothing here copies a byte.

    published ──▶ unsaved ──as soon as there is room in transit──▶ the store ──a sequence wants it──▶ the pool

An entry stays in both. One that the store has since lost is saved again when it is next used, or evicted.
"""

from collections.abc import Iterable
from itertools import batched, islice

import numpy as np

from jaxserve.runtime.cache.page_pool import PagePool
from jaxserve.runtime.cache.page_store import Section
from jaxserve.runtime.scheduling.plan import Copy, Moves

_KEYS_AT_ONCE = 64


class StoreTier:
    """A pool, and the part of the store behind it, if there is one."""

    def __init__(self, size: int, section: Section | None) -> None:
        self.pool = PagePool(size, self._note_eviction)
        self.lacks_draft = np.zeros(size, bool)
        """By page: whether a draft model rested while it was written."""
        self._section = section
        self._unsaved: dict[bytes, None] = {}
        self._evicted: list[Copy] = []
        self._restores: dict[int, bytes] = {}
        self._used: list[bytes] = []

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    @property
    def num_restores(self) -> int:
        """Since the last `take_moves`."""
        return len(self._restores)

    def publish(self, place: int, key: bytes) -> None:
        if self.pool.find(key) is None:
            self.pool.publish(place, key)
            if self._section:
                self._unsaved[key] = None

    def are_kept(self, keys: list[bytes], *, reads_store: bool) -> Iterable[bool]:
        """Whether each is in the pool or the store. The store is asked only as far as the caller reads."""
        for some in batched(keys, _KEYS_AT_ONCE):
            in_pool = [self.pool.find(key) is not None for key in some]
            if self._section and reads_store and not all(in_pool):
                yield from map(any, zip(in_pool, self._section.holds(some), strict=True))
            else:
                yield from in_pool

    def bring_back(self, keys: list[bytes]) -> list[int]:
        """Give entries of the store places in the pool, which the caller now holds."""
        places = []
        for key in keys:
            place = self.pool.allocate()
            self.pool.publish(place, key)
            self._restores[place] = key
            places.append(place)
        if self._section and keys:
            self.lacks_draft[places] = self._section.shelf.marks_of(keys)
        return places

    def restore_into(self, place: int, key: bytes) -> None:
        """The same, to a place that is not the pool's."""
        self._restores[place] = key

    def note_use(self, keys: list[bytes]) -> None:
        """Keep these in the store for longer, and save those of the pool that it has lost."""
        if self._section and keys:
            self._used += keys
            for key, is_held in zip(keys, self._section.holds(keys), strict=True):
                if not is_held and self.pool.find(key) is not None:
                    self._unsaved[key] = None

    def keep_fresh(self, keys: list[bytes]) -> None:
        """Only keep them in the store for longer."""
        self._used += keys

    def retract(self, keys: list[bytes]) -> None:
        self.pool.retract(keys)
        if self._section:
            for key in keys:
                self._unsaved.pop(key, None)
            withdrawn = set(keys)
            self._evicted = [copy for copy in self._evicted if copy.key not in withdrawn]
            self._section.withdraw(keys)

    def take_moves(self) -> Moves | None:
        """Since the last call. They must be dispatched before any later step."""
        if not (self._section and (self._unsaved or self._evicted or self._restores or self._used)):
            return None
        room = max(self._section.room, 0)
        saves = []
        if self._evicted:  # This is their last chance.
            are_held = self._section.holds([copy.key for copy in self._evicted])
            saves = [copy for copy, is_held in zip(self._evicted, are_held, strict=True) if not is_held][:room]
        for key in list(islice(self._unsaved, room - len(saves))):
            del self._unsaved[key]
            place = self.pool[key]
            if self._restores.get(place) != key:
                saves.append(self._copy_of(place, key))
        moves = Moves(saves, [Copy(place, key) for place, key in self._restores.items()], self._used)
        self._evicted = []
        self._restores = {}
        self._used = []
        return moves

    def _note_eviction(self, place: int, key: bytes) -> None:
        if not self._section:
            return
        self._unsaved.pop(key, None)
        if self._restores.get(place) == key:  # It was never filled.
            del self._restores[place]
        else:
            self._evicted.append(self._copy_of(place, key))

    def _copy_of(self, place: int, key: bytes) -> Copy:
        return Copy(place, key, bool(self.lacks_draft[place]))
