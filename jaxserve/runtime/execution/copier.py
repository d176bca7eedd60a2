"""Carries entries between the devices and the host's store. A host keeps its own devices' shares of each.

An entry holds what the model and any that drafts for it have in one place of their caches. One that is gone or damaged
is restored as NaN. Every host then sees its sequence break, and the scheduler has it computed afresh.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, cycle
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxserve.config.machine import usable_processors
from jaxserve.runtime.cache.page_store import Contents, EntrySizes, PageStore, Section
from jaxserve.runtime.execution.copy_programs import PAGES_AT_ONCE, in_transit
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Copy, Moves, Transfers

logger = logging.getLogger(__name__)

_NAN_BYTE = 0xFF
"""Filled with this, a number of any type that a cache may have is NaN."""
_MOST_READERS = 8
_ALIGNMENT = 64
"""XLA's CPU backend uses a buffer in place if it starts at a multiple of this."""

type _Field = Literal["pool", "recurrent"]


def entry_sizes(runners: Sequence[Runner]) -> EntrySizes:
    def size(field: _Field) -> int:
        arrays = jax.tree.leaves([getattr(runner.cache, field) for runner in runners])
        return sum(share.data.nbytes // array.shape[1] for array in arrays for share in _distinct_shares(array))

    return EntrySizes(page=size("pool"), state=size("recurrent"))


class Copier:
    def __init__(self, store: PageStore, runners: Sequence[Runner], limits: Limits) -> None:
        self.store = store
        readers = ThreadPoolExecutor(min(usable_processors(), _MOST_READERS), thread_name_prefix="restore")
        self._pages = _Kind("pool", store.pages, runners, readers, at_once=PAGES_AT_ONCE, saved_from=0)
        self._states = None
        if store.states:  # Snapshots lie after the slots.
            self._states = _Kind("recurrent", store.states, runners, readers, at_once=1, saved_from=limits.num_slots)

    def run(self, transfers: Transfers, on_progress: Callable[[], None]) -> None:
        """Waits for the store to be read, and not for it to be written."""
        if transfers.pages:
            self._pages.move(transfers.pages, on_progress)
        if transfers.states and self._states:
            self._states.move(transfers.states, on_progress)
        self.store.make_way()


class _Staging(NamedTuple):
    """The host's side of a few entries of one array."""

    abstract: jax.ShapeDtypeStruct
    buffers: list[np.ndarray]
    """One for each distinct share."""
    buffers_by_device: dict[jax.Device, np.ndarray]

    @classmethod
    def of(cls, array: jax.Array, count: int) -> "_Staging":
        abstract = in_transit(array, count)
        shape = array.sharding.shard_shape(abstract.shape)
        buffers = {str(share.index): _aligned(shape, array.dtype) for share in _distinct_shares(array)}
        by_device = {share.device: buffers[str(share.index)] for share in array.addressable_shards}
        return cls(abstract, list(buffers.values()), by_device)

    def send(self) -> jax.Array:
        shares = [jax.device_put(buffer, device) for device, buffer in self.buffers_by_device.items()]
        return jax.make_array_from_single_device_arrays(self.abstract.shape, self.abstract.sharding, shares)


class _Kind:
    """Pages, or recurrent states."""

    def __init__(
        self,
        field: _Field,
        section: Section,
        runners: Sequence[Runner],
        readers: ThreadPoolExecutor,
        *,
        at_once: int,
        saved_from: int,
    ) -> None:
        self._field = field
        self._section = section
        self._runners = [runner for runner in runners if getattr(runner.cache, field)]
        self._readers = readers
        self._at_once = at_once
        self._saved_from = saved_from

    def move(self, moves: Moves, on_progress: Callable[[], None]) -> None:
        self._section.shelf.touch(moves.used)
        saves = [(copies, self._read_devices(copies)) for copies in self._in_batches(moves.saves)]
        if moves.restores:  # Before the saves land, since those may evict what it needs.
            self._restore(moves.restores, on_progress)
        for copies, contents in saves:
            self._section.save(copies, contents)

    def _in_batches(self, copies: list[Copy]) -> Iterator[Sequence[Copy]]:
        """A few go singly, since padding would be copied too."""
        for batch in batched(copies, self._at_once):
            yield from [batch] if 2 * len(batch) > self._at_once else batched(batch, 1)

    def _read_devices(self, copies: Sequence[Copy]) -> Contents:
        count = 1 if len(copies) == 1 else self._at_once
        places = self._places(copies, count) + self._saved_from
        name = f"read_{self._field}_{count}"
        contents = [runner.programs[name](self._arrays_of(runner), places) for runner in self._runners]
        shares = [share.data for array in jax.tree.leaves(contents) for share in _distinct_shares(array)]
        for share in shares:
            share.copy_to_host_async()
        return lambda: zip(*(_as_entries(np.asarray(share)) for share in shares), strict=True)

    def _restore(self, copies: list[Copy], on_progress: Callable[[], None]) -> None:
        """The host fills one set of buffers while the devices take in the other."""
        self._section.wait_for(copy.key for copy in copies)
        stagings = cycle([self._new_staging(), self._new_staging()])
        num_lost = 0
        for number, (batch, staging) in enumerate(zip(batched(copies, self._at_once), stagings, strict=False)):
            buffers = [_as_entries(buffer) for arrays in staging for array in arrays for buffer in array.buffers]
            keys = [copy.key for copy in batch]
            num_lost += sum(self._readers.map(self._fill, keys, zip(*buffers, strict=True)))
            if number:
                jax.block_until_ready(list(map(self._arrays_of, self._runners)))
                on_progress()
            self._write_devices(self._places(batch, self._at_once), staging)
        if num_lost:
            logger.warning("%d entries of the page store were damaged or gone, and are computed again.", num_lost)

    def _new_staging(self) -> list[list[_Staging]]:
        new = partial(_Staging.of, count=self._at_once)
        return [list(map(new, jax.tree.leaves(self._arrays_of(runner)))) for runner in self._runners]

    def _fill(self, key: bytes, parts: Sequence[np.ndarray]) -> bool:
        """Returns whether the entry was lost."""
        if self._section.shelf.read(key, parts):
            return False
        for part in parts:
            part.fill(_NAN_BYTE)
        return True

    def _write_devices(self, places: np.ndarray, staging: list[list[_Staging]]) -> None:
        for runner, staged in zip(self._runners, staging, strict=True):
            arrays = self._arrays_of(runner)
            contents = jax.tree.unflatten(jax.tree.structure(arrays), [array.send() for array in staged])
            written = runner.programs[f"write_{self._field}"](arrays, places, contents)
            runner.cache = runner.cache._replace(**{self._field: written})

    def _places(self, copies: Sequence[Copy], count: int) -> np.ndarray:
        nowhere = jax.tree.leaves(self._arrays_of(self._runners[0]))[0].shape[1]
        return np.array([copy.place for copy in copies] + [nowhere] * (count - len(copies)), np.int32)

    def _arrays_of(self, runner: Runner) -> Any:
        return getattr(runner.cache, self._field)


def _distinct_shares(array: jax.Array) -> list[Any]:
    """Of this host's devices. One that several hold comes once."""
    return list({str(share.index): share for share in array.addressable_shards}.values())


def _as_entries(array: np.ndarray) -> np.ndarray:
    """A row of bytes for each."""
    return array.reshape(len(array), -1).view(np.uint8)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
