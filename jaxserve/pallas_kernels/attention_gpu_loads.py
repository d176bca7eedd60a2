"""Streams a split's pages from the pool through a ring of shared-memory buffers, by TMA or by cp.async."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.pallas_kernels.attention_gpu_plan import Split
from jaxserve.pallas_kernels.gpu_tiles import Tile

type Ref = Any


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, width: int) -> Any:
    """Shared memory for 16-bit matrices, in 8 x `width` pieces that tensor cores read without bank conflicts."""
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def ring_scratch(tile: Tile, *, page_size: int, head_dim: int, dtype: DTypeLike, tma: bool) -> dict[str, Any]:
    """The buffers of a `PageRing`."""
    # cp.async shares a page between four warps, so a page of 16 needs an even number of pieces across.
    buffer = swizzled((tile.stages, tile.keys, head_dim), dtype, math.gcd(64, head_dim if tma else head_dim // 2))
    scratch = {"keys": buffer, "values": buffer}
    if tma:
        copies = 2 * tile.keys // math.gcd(tile.keys, page_size)
        scratch["barriers"] = plgpu.Barrier(num_arrivals=copies, num_barriers=tile.stages)
    return scratch


@dataclass(frozen=True, kw_only=True)
class PageRing:
    """One block's view of the pool. Chunk `i` of its split lands in stage `i % stages` of `keys` and `values`."""

    pool: Ref
    """Flattened to [rows, head_dim]. Row numbers fit 32 bits, and Mosaic scales them to addresses in 64."""
    pool_shape: tuple[int, ...]
    page_table: Ref
    layer: Array
    head: Array
    split: Split[Array]
    tile: Tile
    keys: Ref
    values: Ref
    barriers: Ref | None = None
    """TMA signals these. cp.async has none."""

    @property
    def num_chunks(self) -> Array:
        return lax.div(self.split.key_stop - self.split.key_start + self.tile.keys - 1, self.tile.keys)

    @property
    def _keys_per_copy(self) -> int:
        return math.gcd(self.tile.keys, self.pool_shape[4])

    def locate(self, chunk: Array) -> list[Array]:
        """The pages that `fetch` copies. They are read apart from it so that arithmetic can hide the read."""
        return [self.page_table[self.split.slot, lax.div(key, self.pool_shape[4])] for key in self._first_keys(chunk)]

    def fetch(self, chunk: Array, pages: list[Array]) -> None:
        """Start to copy a chunk into its stage, which must no longer be in use."""
        _, num_pages, _, kv_heads, page_size, _ = self.pool_shape
        size, stage = self._keys_per_copy, lax.rem(chunk, self.tile.stages)
        if self.barriers is None:
            copy = partial(plgpu.copy_gmem_to_smem, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.commit_smem()  # Orders the reads of the stage's last chunk before TMA's writes.
            copy = partial(plgpu.copy_gmem_to_smem, barrier=self.barriers.at[stage])
        for index, (page, key) in enumerate(zip(pages, self._first_keys(chunk), strict=True)):
            offset = 0 if size == page_size else lax.rem(key, page_size)
            for half, buffer in enumerate((self.keys, self.values)):
                row = (((self.layer * num_pages + page) * 2 + half) * kv_heads + self.head) * page_size + offset
                source = self.pool.at[pl.ds(pl.multiple_of(row, size), size)]
                copy(source, buffer.at[stage, pl.ds(index * size, size)])

    def wait(self, chunk: Array) -> Array:
        """Wait for a chunk and return its stage. The chunks for the other stages must have been fetched."""
        stage = lax.rem(chunk, self.tile.stages)
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[stage])
            return stage
        # cp.async waits until only so many copies are in flight. Near the end, fewer follow this chunk's.
        later_copies = (self.tile.stages - 1) * 2 * self.tile.keys // self._keys_per_copy
        ring_is_full = chunk + self.tile.stages <= self.num_chunks
        lax.cond(ring_is_full, lambda: plgpu.wait_gmem_to_smem(later_copies), lambda: plgpu.wait_gmem_to_smem(0))
        return stage

    def _first_keys(self, chunk: Array) -> list[Array]:
        """The first key of each copy. Past the split's end they repeat, so that no other page is ever touched."""
        size, last = self._keys_per_copy, self.split.key_stop - 1
        start = self.split.key_start + chunk * self.tile.keys
        return [jnp.minimum(start + offset, last - lax.rem(last, size)) for offset in range(0, self.tile.keys, size)]
