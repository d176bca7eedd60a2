"""The host's copies of pages that the pool had no room to keep. It keeps its own devices' shares of them."""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import batched, groupby
from typing import Any

import jax
import numpy as np

from jaxserve.runtime.plan import Transfer

PAGES_AT_ONCE = 16
_MOST_ON_THEIR_WAY = 4


class HostPages:
    def __init__(self, programs: Mapping[str, Callable[..., Any]], pool: jax.Array, count: int) -> None:
        self._read, self._write = programs["read_pages"], programs["write_pages"]
        self._shape = (PAGES_AT_ONCE, pool.shape[0], *pool.shape[2:])
        layers, self._nowhere, *rest = pool.sharding.shard_shape(pool.shape)
        # Memory is committed as it is written.
        self._pages = {share.device: np.empty((count, layers, *rest), pool.dtype) for share in pool.addressable_shards}
        self._on_their_way: deque[tuple[list[int], jax.Array]] = deque()

    def run(self, transfers: list[Transfer], pool: jax.Array) -> jax.Array:
        """Carry the transfers out in order, and return the pool."""
        for to_host, run in groupby(transfers, lambda transfer: transfer.to_host):
            # If a page is the target of two in a row, the later one counts.
            latest = {transfer.host_page if to_host else transfer.page: transfer for transfer in run}
            for batch in batched(latest.values(), PAGES_AT_ONCE):
                padding, places = PAGES_AT_ONCE - len(batch), [transfer.host_page for transfer in batch]
                pages = np.array([transfer.page for transfer in batch] + [self._nowhere] * padding, np.int32)
                if to_host:
                    contents = self._read(pool, pages)
                    contents.copy_to_host_async()
                    self._on_their_way.append((places, contents))
                    self._land(leaving=_MOST_ON_THEIR_WAY)
                else:
                    self._land(leaving=0)
                    places += places[:1] * padding
                    shares = [jax.device_put(kept[places], device) for device, kept in self._pages.items()]
                    contents = jax.make_array_from_single_device_arrays(self._shape, pool.sharding, shares)
                    pool = self._write(pool, pages, contents)
        return pool

    def _land(self, *, leaving: int) -> None:
        while len(self._on_their_way) > leaving:
            places, contents = self._on_their_way.popleft()
            for share in contents.addressable_shards:
                self._pages[share.device][places] = np.asarray(share.data)[: len(places)]
