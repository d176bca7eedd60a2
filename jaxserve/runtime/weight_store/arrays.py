"""Carries arrays between this host's devices and the store. Each share lies there as it does on its device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.checkpoints.sinks import Arena, Region, Sink, own_places
from jaxserve.protocol.weights_manifest import has_room_for, write_at
from jaxserve.runtime.weight_store import mapping

PIECE_BYTES = 32 << 20
"""XLA stages a transfer in pinned memory of the same size, so a large share crosses the bus in pieces."""
_PIECES_A_DEVICE = 4
_ALIGNMENT = 64
"""A CPU device adopts an array that is aligned so."""


class _Share(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    devices: dict[int, jax.Device]
    """Those that hold it, by their places in the mesh."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def within(self, mapped: np.ndarray) -> np.ndarray:
        return mapped[self.offset : self.offset + self.size].view(self.dtype).reshape(self.shape)

    def pieces(self) -> Iterator[tuple[Region, int]]:
        """Unbroken runs of at most PIECE_BYTES, each with its offset in the store."""
        strides = [math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(self.shape))]
        axis = next(axis for axis, stride in enumerate(strides) if stride <= PIECE_BYTES)
        step = PIECE_BYTES // max(strides[axis], 1)
        for outer in np.ndindex(self.shape[:axis]):
            for first in range(0, self.shape[axis], step):
                last = min(first + step, self.shape[axis])
                region = *(slice(index, index + 1) for index in outer), slice(first, last)
                yield region, self.offset + int(math.sumprod((*outer, first), strides[: axis + 1]))


class StoredArrays:
    """Some arrays, one after another from `start` on. A share that several devices hold is there once."""

    def __init__(self, abstract: list[jax.ShapeDtypeStruct], start: int) -> None:
        self.start = self.end = start
        self._abstract = abstract
        self._shares = [list(self._lay_out(array)) for array in abstract]

    def move_in(self, arrays: list[jax.Array], descriptor: int, on_progress: Callable[[], None]) -> None:
        """From CPU devices. Each piece's memory is freed once it is written, so the arrays are of no further use."""
        mapped = mapping.map_read_only(descriptor)
        for share, source in self._sources(arrays):
            for region, offset in share.pieces():
                piece = np.asarray(source)[region]
                _write(descriptor, mapped, offset, piece)
                mapping.discard(piece)
                on_progress()

    def copy_in(self, arrays: list[jax.Array], descriptor: int, on_progress: Callable[[], None]) -> None:
        """From GPUs. Raises MemoryError if the host's memory runs short meanwhile."""
        mapped = mapping.map_read_only(descriptor)

        def copy(source: jax.Array, region: Region, offset: int) -> None:
            if not has_room_for(PIECE_BYTES):
                raise MemoryError("it ran short")
            # Never the weight itself, since an array holds on to what it has sent to the host.
            is_whole = source.nbytes <= PIECE_BYTES
            piece = jax.device_put(source, source.sharding, may_alias=False) if is_whole else source[region]
            _write(descriptor, mapped, offset, np.asarray(piece))

        tasks = [(source, *piece) for share, source in self._sources(arrays) for piece in share.pieces()]
        _run_all(copy, tasks, on_progress, at_once=2 * _PIECES_A_DEVICE)

    def adopt(self, mapped: np.ndarray) -> Iterator[jax.Array]:
        """For CPU devices, which use them where they lie."""
        for abstract, shares in zip(self._abstract, self._shares, strict=True):
            yield _put_whole(abstract, shares, mapped)

    def copy_out(self, mapped: np.ndarray, arena: Arena | None, on_progress: Callable[[], None]) -> Iterator[jax.Array]:
        """To GPUs, or with an arena, to memory of this process's own."""
        for abstract, shares in zip(self._abstract, self._shares, strict=True):
            if not arena and shares[0].size <= PIECE_BYTES:  # This compiles nothing.
                yield _put_whole(abstract, shares, mapped)
                continue
            sink = Sink(abstract, arena)
            sources = {place: share.within(mapped) for share in shares for place in share.devices}
            regions = [region for region, _ in shares[0].pieces()]
            tasks = [(place, region, source[region]) for region in regions for place, source in sources.items()]
            _run_all(sink.put, tasks, on_progress, at_once=_PIECES_A_DEVICE * len(sources))
            yield sink.finish()

    def _lay_out(self, abstract: jax.ShapeDtypeStruct) -> Iterator[_Share]:
        sharding: Any = abstract.sharding
        indices = sharding.addressable_devices_indices_map(abstract.shape)
        holders: dict[Any, dict[int, jax.Device]] = defaultdict(dict)
        for place, device in own_places(sharding.mesh).items():
            holders[indices[device]][place] = device
        for devices in holders.values():
            share = _Share(self.end, sharding.shard_shape(abstract.shape), np.dtype(abstract.dtype), devices)
            self.end += share.size + -share.size % _ALIGNMENT
            yield share

    def _sources(self, arrays: list[jax.Array]) -> Iterator[tuple[_Share, jax.Array]]:
        for array, shares in zip(arrays, self._shares, strict=True):
            on_device = {shard.device: shard.data for shard in array.addressable_shards}
            for share in shares:
                yield share, on_device[share.devices[min(share.devices)]]


def _write(descriptor: int, mapped: np.ndarray, offset: int, piece: np.ndarray) -> None:
    end = offset + piece.nbytes
    mapping.commit_huge_pages(descriptor, mapped, offset, end + -end % _ALIGNMENT)
    write_at(descriptor, offset, piece.reshape(-1).view(np.uint8).data)


def _put_whole(abstract: jax.ShapeDtypeStruct, shares: list[_Share], mapped: np.ndarray) -> jax.Array:
    on_devices = [jax.device_put(share.within(mapped), device) for share in shares for device in share.devices.values()]
    return jax.make_array_from_single_device_arrays(abstract.shape, abstract.sharding, on_devices)


def _run_all(work: Callable[..., None], tasks: list[Any], on_progress: Callable[[], None], *, at_once: int) -> None:
    with ThreadPoolExecutor(at_once) as pool:
        for _ in pool.map(lambda task: work(*task), tasks):
            on_progress()
