"""The host's copies of pages that the pool had no room to keep. It keeps its own devices' shares of them."""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import batched, groupby
from typing import Any

import jax
import numpy as np

from jaxserve.runtime.scheduling.plan import Transfer

PAGES_AT_ONCE = 16
_MOST_ON_THEIR_WAY = 4

type Pool = tuple[jax.Array, ...]


def in_transit(array: jax.Array) -> jax.ShapeDtypeStruct:
    """The pages of one of the pool's arrays that move at once, as [pages, layers, ...]."""
    layers, _, *page = array.shape
    return jax.ShapeDtypeStruct((PAGES_AT_ONCE, layers, *page), array.dtype, sharding=array.sharding)


class _HostArray:
    """The host's pages of one of the pool's arrays."""

    def __init__(self, array: jax.Array, count: int) -> None:
        self._in_transit = in_transit(array)
        layers, _, *page = array.sharding.shard_shape(array.shape)
        devices = [share.device for share in array.addressable_shards]
        # Memory is committed as it is written.
        self._pages = {device: np.empty((count, layers, *page), array.dtype) for device in devices}

    def keep(self, places: list[int], contents: jax.Array) -> None:
        for share in contents.addressable_shards:
            self._pages[share.device][places] = np.asarray(share.data)[: len(places)]

    def send(self, places: list[int]) -> jax.Array:
        shares = [jax.device_put(pages[places], device) for device, pages in self._pages.items()]
        return jax.make_array_from_single_device_arrays(self._in_transit.shape, self._in_transit.sharding, shares)


class HostPages:
    def __init__(self, programs: Mapping[str, Callable[..., Any]], pool: Pool, count: int) -> None:
        self._read = programs["read_pages"]
        self._write = programs["write_pages"]
        self._arrays = [_HostArray(array, count) for array in pool]
        self._nowhere = pool[0].shape[1]
        self._on_their_way: deque[tuple[list[int], Pool]] = deque()

    def run(self, transfers: list[Transfer], pool: Pool) -> Pool:
        """Carry the transfers out in order, and return the pool."""
        for to_host, run in groupby(transfers, lambda transfer: transfer.to_host):
            # If a page is the target of two in a row, the later one counts.
            latest = {transfer.host_page if to_host else transfer.page: transfer for transfer in run}
            for batch in batched(latest.values(), PAGES_AT_ONCE):
                padding = PAGES_AT_ONCE - len(batch)
                places = [transfer.host_page for transfer in batch]
                pages = np.array([transfer.page for transfer in batch] + [self._nowhere] * padding, np.int32)
                if to_host:
                    contents = jax.copy_to_host_async(self._read(pool, pages))
                    self._on_their_way.append((places, contents))
                    self._land(leaving=_MOST_ON_THEIR_WAY)
                else:
                    self._land(leaving=0)
                    places += places[:1] * padding
                    contents = tuple(array.send(places) for array in self._arrays)
                    pool = self._write(pool, pages, contents)
        return pool

    def _land(self, *, leaving: int) -> None:
        while len(self._on_their_way) > leaving:
            places, contents = self._on_their_way.popleft()
            for array, pages in zip(self._arrays, contents, strict=True):
                array.keep(places, pages)
