"""The host's copies of full pages and of recurrent states. They outlive a core, and the host's replicas share them.

    | a shelf of pages | a shelf of states, if the model has any |

Memory is committed as entries are written, and given back if the machine runs short. One thread does all the writing,
in order, so no step waits for it.
"""

import logging
import math
import mmap
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock
from typing import Any, NamedTuple

from jaxserve.config.machine import available_memory, host_memory
from jaxserve.runtime.cache.shelf import Shelf
from jaxserve.runtime.scheduling.plan import Copy

logger = logging.getLogger(__name__)

TRANSIT_BYTES = 256 << 20
"""The most that a device holds, of each kind, of copies that are on their way to the store."""

_LEAST_RESERVE = 256 << 20
_MOST_RESERVE = 8 << 30
_SECONDS_BETWEEN_LOOKS = 0.5
_BYTES_BETWEEN_LOOKS = 64 << 20

type Contents = Callable[[], Iterable[Sequence[Any]]]
"""Waits for some entries' bytes, and gives the buffers of each."""


class EntrySizes(NamedTuple):
    """In bytes. A model without recurrent layers has a state of 0."""

    page: int
    state: int


class _Memory:
    """What the store may still take, if a tenth of the machine is to stay free."""

    def __init__(self) -> None:
        self._reserve = min(max(host_memory() // 10, _LEAST_RESERVE), _MOST_RESERVE)
        self._spare = 0
        self._taken = 0
        self._looked_at = -math.inf

    def spare(self) -> int:
        if time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS or self._taken >= _BYTES_BETWEEN_LOOKS:
            self._spare = available_memory() - self._reserve
            self._taken = 0
            self._looked_at = time.monotonic()
        return self._spare - self._taken

    def take(self, num_bytes: int) -> None:
        self._taken += num_bytes


class Section:
    """One shelf as one core sees it: an entry that is still on its way there counts as held."""

    def __init__(self, shelf: Shelf, writer: ThreadPoolExecutor, memory: _Memory, *, most_in_transit: int) -> None:
        self.shelf = shelf
        self._writer = writer
        self._memory = memory
        self._most_in_transit = most_in_transit
        self._in_transit: Counter[bytes] = Counter()
        self._counting = Lock()

    @property
    def room(self) -> int:
        """How many more entries may be sent on their way."""
        return self._most_in_transit - len(self._in_transit)

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        is_in_transit = [key in self._in_transit for key in keys]  # First, since an entry may land meanwhile.
        return [coming or landed for coming, landed in zip(is_in_transit, self.shelf.holds(keys), strict=True)]

    def save(self, copies: Sequence[Copy], contents: Contents) -> None:
        """Returns at once. Only a host that lags behind its leader has no room, and does without the entries."""
        if self.room > 0:
            with self._counting:
                self._in_transit.update(copy.key for copy in copies)
            self._writer.submit(self._write, copies, contents)

    def wait_for(self, keys: Iterable[bytes]) -> None:
        if any(key in self._in_transit for key in keys):
            self._writer.submit(lambda: None).result()

    def withdraw(self, keys: Sequence[bytes]) -> None:
        self.wait_for(keys)
        self.shelf.withdraw(keys)

    def _write(self, copies: Sequence[Copy], contents: Contents) -> None:
        size = self.shelf.entry_bytes
        try:
            for copy, parts in zip(copies, contents(), strict=False):  # The contents may be padded.
                may_grow = self._memory.spare() >= size
                self.shelf.write(copy.key, parts, mark=copy.lacks_draft, may_grow=may_grow)
                self._memory.take(size * may_grow)
        except Exception as error:  # A step that failed takes the copies behind it along, and is reported itself.
            logger.debug("%d entries did not reach the store: %r", len(copies), error)
        finally:
            with self._counting:
                self._in_transit -= Counter(copy.key for copy in copies)


class PageStore:
    def __init__(self, descriptor: int, sizes: EntrySizes, *, budget: int, namespace: bytes, num_devices: int) -> None:
        """The first core sizes the file, by `budget`. All else follows from its size, so no header can be damaged."""
        kinds = [entry_bytes for entry_bytes in sizes if entry_bytes]
        if not os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, max(budget, len(kinds) * Shelf.least_size(max(kinds))))
        share = os.fstat(descriptor).st_size // len(kinds)
        share -= share % mmap.ALLOCATIONGRANULARITY
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._memory = _Memory()
        self._sections = []
        for number, entry_bytes in enumerate(kinds):
            shelf = Shelf(descriptor, start=number * share, size=share, entry_bytes=entry_bytes, namespace=namespace)
            most_in_transit = max(TRANSIT_BYTES * num_devices // entry_bytes, 1)
            self._sections.append(Section(shelf, self._writer, self._memory, most_in_transit=most_in_transit))
        self.pages = self._sections[0]
        self.states = self._sections[1] if sizes.state else None

    def landed(self) -> Future[None]:
        """Done once all that is on its way now has arrived."""
        return self._writer.submit(lambda: None)

    def clear(self) -> None:
        for section in self._sections:
            section.shelf.clear()

    def make_way(self) -> None:
        """Give memory back if the machine is short of it. The kernel cannot take it by itself, and would kill."""
        self._writer.submit(self._shed)

    def _shed(self) -> None:
        for section in reversed(self._sections):
            shortfall = -self._memory.spare()
            if shortfall > 0 and hasattr(mmap, "MADV_REMOVE"):
                self._memory.take(-section.shelf.shed(shortfall))
