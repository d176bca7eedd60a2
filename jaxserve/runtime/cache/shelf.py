"""A cache of equal-sized entries in a file that several processes share, and that any of them may die writing.

It takes no lock, so a core that is stopped or killed holds up no other. Its index is only a hint: an entry counts once
its checksum, which covers its key, agrees with its bytes. A key belongs to one *set* of places, and takes the one there
that was used longest ago.

    | writes so far | tags | times of use | checksums | marks |      | entry | entry | entry | ...
"""

import mmap
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

_WAYS = 64
"""The places in a set. With this many, hardly an entry is evicted before the shelf is two thirds full."""
_BYTES_OF_INDEX = 8 + 8 + 16 + 1
_SLACK = 8 + mmap.ALLOCATIONGRANULARITY
"""For the count of writes, and for ending the index on a block's edge."""
_NO_TAG = 0
_NEVER_USED = 0
_WITHDRAWN = 1
"""A time of use, for a place whose memory is committed and holds nothing."""


def _whole_blocks(size: int) -> int:
    return -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY


class Shelf:
    def __init__(self, descriptor: int, *, start: int, size: int, entry_bytes: int, namespace: bytes) -> None:
        """It takes `size` bytes of the file. Entries of another namespace are never found."""
        self._stride = _whole_blocks(entry_bytes)
        self.capacity = capacity = (size - _SLACK) // (self._stride + _BYTES_OF_INDEX)
        self.entry_bytes = entry_bytes
        self._descriptor = os.dup(descriptor)  # A write may still be under way when the file's owner closes it.
        weakref.finalize(self, os.close, self._descriptor)
        self._namespace = namespace
        self._seed = xxhash.xxh3_64_intdigest(namespace)
        self._num_sets = max(capacity // _WAYS, 1)
        self._num_ways = capacity // self._num_sets
        index_bytes = _whole_blocks(8 + capacity * _BYTES_OF_INDEX)
        self._entries_start = start + index_bytes

        index = mmap.mmap(descriptor, index_bytes, offset=start)
        self._num_writes = np.frombuffer(index, np.int64, 1)
        self._tags = np.frombuffer(index, np.uint64, capacity, offset=8)
        self._used_at = np.frombuffer(index, np.int64, capacity, offset=8 + 8 * capacity)
        self._checksums = np.frombuffer(index, "V16", capacity, offset=8 + 16 * capacity)
        self._marks = np.frombuffer(index, np.bool_, capacity, offset=8 + 32 * capacity)

    @staticmethod
    def least_size(entry_bytes: int) -> int:
        return _whole_blocks(_SLACK + _whole_blocks(entry_bytes) + _BYTES_OF_INDEX)

    @property
    def num_writes(self) -> int:
        """By all processes, give or take those that raced."""
        return int(self._num_writes[0])

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return (self.places_of(keys) >= 0).tolist()

    def marks_of(self, keys: Sequence[bytes]) -> list[bool]:
        """The bit that each was written with. No checksum covers it."""
        return self._marks[self.places_of(keys)].tolist()

    def touch(self, keys: Sequence[bytes]) -> None:
        """Count them as just used, and the first as the latest, since a prefix is useless without its start."""
        places = self.places_of(keys)
        places = places[places >= 0]
        self._used_at[places] = time.monotonic_ns() - np.arange(len(places))

    def withdraw(self, keys: Sequence[bytes]) -> None:
        places = self.places_of(keys)
        self._empty(places[places >= 0])

    def clear(self) -> None:
        self._empty(np.flatnonzero(self._tags))

    def write(self, key: bytes, parts: Sequence[Any], *, mark: bool = False, may_grow: bool = True) -> None:
        """`parts` are buffers that add up to an entry. Without `may_grow`, it takes committed memory or is dropped."""
        tag = self._tag_of(key)
        place = self._place_for(tag, may_grow=may_grow)
        if place is None:
            return
        if self._tags[place] != tag:
            self._tags[place] = _NO_TAG
        self._used_at[place] = time.monotonic_ns()
        checksum = self._checksum(key, parts)
        os.pwritev(self._descriptor, parts, self.offset_of(place))
        self._checksums[place] = checksum
        self._marks[place] = mark
        self._tags[place] = tag
        self._num_writes += 1

    def read(self, key: bytes, parts: Sequence[Any]) -> bool:
        """Fill the buffers. Returns False, and leaves rubbish in them, if the entry is gone or damaged."""
        [place] = self.places_of([key])
        if place < 0:
            return False
        os.preadv(self._descriptor, parts, self.offset_of(place))
        is_sound = self._checksum(key, parts) == self._checksums[place].tobytes()
        if not is_sound:
            self.withdraw([key])
        return is_sound

    def shed(self, num_bytes: int) -> int:
        """Give the memory of the oldest entries back to the system. Returns the bytes that were freed."""
        committed = np.flatnonzero(self._used_at)
        oldest = committed[np.argsort(self._used_at[committed])][: -(-num_bytes // self._stride)]
        for place in oldest:
            self._tags[place] = _NO_TAG
            self._used_at[place] = _NEVER_USED
            with mmap.mmap(self._descriptor, self._stride, offset=self.offset_of(place)) as entry:
                entry.madvise(mmap.MADV_REMOVE)
        return len(oldest) * self._stride

    def places_of(self, keys: Sequence[bytes]) -> np.ndarray:
        """-1 for a key that is not here."""
        tags = np.fromiter(map(self._tag_of, keys), np.uint64, len(keys))
        sets = (tags % self._num_sets).astype(np.intp)
        tags_by_set = self._tags[: self._num_sets * self._num_ways].reshape(self._num_sets, self._num_ways)
        matches = tags_by_set[sets] == tags[:, None]
        return np.where(matches.any(1), sets * self._num_ways + matches.argmax(1), -1)

    def offset_of(self, place: int) -> int:
        return self._entries_start + int(place) * self._stride

    def _empty(self, places: np.ndarray) -> None:
        self._tags[places] = _NO_TAG
        self._used_at[places] = _WITHDRAWN

    def _tag_of(self, key: bytes) -> int:
        return xxhash.xxh3_64_intdigest(key, self._seed) or 1

    def _place_for(self, tag: int, *, may_grow: bool) -> int | None:
        first = tag % self._num_sets * self._num_ways
        ways = slice(first, first + self._num_ways)
        used_at = self._used_at[ways].copy()
        candidates = np.flatnonzero(self._tags[ways] == tag)
        if not len(candidates):
            candidates = np.arange(self._num_ways) if may_grow else np.flatnonzero(used_at != _NEVER_USED)
        return first + int(candidates[used_at[candidates].argmin()]) if len(candidates) else None

    def _checksum(self, key: bytes, parts: Sequence[Any]) -> bytes:
        checksum = xxhash.xxh3_128(self._namespace + key)
        for part in parts:
            checksum.update(part)
        return checksum.digest()
