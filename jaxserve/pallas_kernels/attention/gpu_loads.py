"""Streams a split's pages from the pool through a ring of shared-memory buffers, by TMA or by cp.async.

An FP8 pool's bytes stream through the ring as they are, and each chunk is then widened into a buffer of its own.
A pool of latents has one plane, which is loaded once and serves as both keys and values.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.pallas_kernels.attention.batch import Pool, locate_layer, planes_per_layer
from jaxserve.pallas_kernels.attention.gpu_plan import Split, Work
from jaxserve.pallas_kernels.attention.gpu_tiles import MMA_ROWS, Tile
from jaxserve.pallas_kernels.attention.pool_types import FP8, from_pool

type Ref = Any

_NARROWEST_SWIZZLE = 32
"""In bytes. Reads of narrower pieces have bank conflicts."""


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, width: int) -> Any:
    """Shared memory for matrices, in 8 x `width` pieces that tensor cores read without bank conflicts."""
    size = width * jnp.dtype(dtype).itemsize
    swizzle = [plgpu.SwizzleTransform(size)] if size >= _NARROWEST_SWIZZLE else []  # type: ignore[abstract]
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, *swizzle))


def _piece_width(head_dim: int, *, tma: bool) -> int:
    # cp.async shares a page between four warps, so a page of 16 needs an even number of pieces across.
    return math.gcd(64, head_dim if tma else head_dim // 2)


def ring_scratch(tile: Tile, work: Work, *, dtype: DTypeLike, pool: Pool, tma: bool) -> dict[str, Any]:
    """The buffers of a `PageRing`."""
    keys, head_dim, planes = work.chunk_keys, work.geometry.head_dim, planes_per_layer(pool.shape)
    buffer = swizzled((tile.stages, keys, head_dim), pool.dtype, _piece_width(head_dim, tma=tma))
    scratch: dict[str, Any] = {"planes": (buffer,) * planes}
    if pool.dtype == FP8:
        widened_stages = tile.stages if tile.wgmma else 1  # A warpgroup that only loads works ahead of the others.
        widened = swizzled((widened_stages, keys, head_dim), dtype, math.gcd(64, head_dim))
        scratch["widened"] = (widened,) * (planes if tile.wgmma else 1)
    if tma:
        copies = planes * keys // math.gcd(keys, work.geometry.page_size)
        scratch["barriers"] = plgpu.Barrier(num_arrivals=copies, num_barriers=tile.stages)
    return scratch


@dataclass(frozen=True, kw_only=True)
class PageRing:
    """One block's view of the pool. Chunk `i` of its split lands in stage `i % stages` of each of `planes`.

    Chunks begin at multiples of their length, wherever the split does, so that a key always has the same neighbours.
    """

    pool: Ref
    """Flattened to [rows, head_dim]. Row numbers fit 32 bits, and Mosaic scales them to addresses in 64."""
    pool_shape: tuple[int, ...]
    page_table: Ref
    layer: Array
    head: Array
    split: Split[Array]
    planes: tuple[Ref, ...]
    """Keys and values, or latents."""
    value_dim: int
    barriers: Ref | None = None
    """TMA signals these. cp.async has none."""
    widened: tuple[Ref, ...] | None = None
    """With an FP8 pool, the received chunks in the queries' type. If there is one, values take the place of keys."""
    compute_capability: int

    @property
    def stages(self) -> int:
        return self.planes[0].shape[0]

    @property
    def chunk_keys(self) -> int:
        return self.planes[0].shape[1]

    @property
    def num_chunks(self) -> Array:
        return self.chunk_at(self.split.key_stop - 1) + 1

    @property
    def _keys_per_copy(self) -> int:
        return math.gcd(self.chunk_keys, self.pool_shape[4])

    def chunk_at(self, key: Array) -> Array:
        return lax.div(key, self.chunk_keys) - lax.div(self.split.key_start, self.chunk_keys)

    def first_key(self, chunk: Array) -> Array:
        return (lax.div(self.split.key_start, self.chunk_keys) + chunk) * self.chunk_keys

    def stage(self, chunk: Array) -> Array:
        return lax.rem(chunk, self.stages)

    def fill(self) -> None:
        """Fetch the first chunk of each stage."""
        pl.loop(0, jnp.minimum(self.stages, self.num_chunks))(lambda chunk: self.fetch(chunk, self.locate(chunk)))

    def locate(self, chunk: Array) -> list[Array]:
        """The pages that `fetch` copies. They are read apart from it so that arithmetic can hide the read."""
        return [self.page_table[self.split.slot, lax.div(key, self.pool_shape[4])] for key in self._first_keys(chunk)]

    def fetch(self, chunk: Array, pages: list[Array]) -> None:
        """Start to copy a chunk into its stage, which must no longer be in use."""
        _, num_pages, num_planes, kv_heads, page_size, _ = self.pool_shape
        entry, first_plane = locate_layer(self.pool_shape, self.layer)
        size, stage = self._keys_per_copy, self.stage(chunk)
        if self.barriers is None:
            copy = partial(plgpu.copy_gmem_to_smem, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.commit_smem()  # Orders the reads of the stage's last chunk before TMA's writes.
            copy = partial(plgpu.copy_gmem_to_smem, barrier=self.barriers.at[stage])
        for index, (page, key) in enumerate(zip(pages, self._first_keys(chunk), strict=True)):
            offset = 0 if size == page_size else lax.rem(key, page_size)
            page_start = (entry * num_pages + page) * num_planes + first_plane
            for plane, buffer in enumerate(self.planes):
                row = ((page_start + plane) * kv_heads + self.head) * page_size + offset
                source = self.pool.at[pl.ds(pl.multiple_of(row, size), size)]
                copy(source, buffer.at[stage, pl.ds(index * size, size)])

    def receive_keys(self, chunk: Array) -> None:
        """Wait for a chunk, and make its keys fit to use. With cp.async, the ring must have been refilled."""
        self._wait(chunk)
        if self.widened is not None:
            self._widen(self.planes[0], self.widened[0], chunk)

    def receive_values(self, chunk: Array) -> None:
        """Then make its values fit to use. Without wgmma, this may spoil its keys."""
        if self.widened is not None and len(self.planes) == 2:
            self._widen(self.planes[1], self.widened[-1], chunk)
        start = self.split.key_start - self.first_key(chunk)
        stop = self.split.key_stop - self.first_key(chunk)
        _, values_ref = self.buffers(chunk)
        pl.when((start > 0) | (stop < self.chunk_keys))(lambda: _clear_outside(values_ref, start, stop))

    def buffers(self, chunk: Array) -> tuple[Ref, Ref]:
        """A received chunk's keys and values, in the queries' type."""
        planes = self.widened or self.planes
        stage = lax.rem(chunk, planes[0].shape[0])
        return planes[0].at[stage], planes[-1].at[stage, :, : self.value_dim]

    def _widen(self, source: Ref, target: Ref, chunk: Array) -> None:
        # Each thread takes 8 bytes of a row, and a warp 8 rows of 32.
        tiling = plgpu.Tiling(((32, 32), (8, 32), (8,)))
        layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
        is_swizzled = _piece_width(self.pool_shape[5], tma=self.barriers is not None) >= _NARROWEST_SWIZZLE
        stored = plgpu.load(source.at[self.stage(chunk)], layout=layout, optimized=is_swizzled)
        target[lax.rem(chunk, target.shape[0])] = _fp8_to_float16(stored, self.compute_capability).astype(target.dtype)

    def _wait(self, chunk: Array) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[self.stage(chunk)])
            return
        # cp.async waits until only so many copies are in flight. Near the end, fewer follow this chunk's.
        later_copies = (self.stages - 1) * len(self.planes) * self.chunk_keys // self._keys_per_copy
        ring_is_full = chunk + self.stages <= self.num_chunks
        lax.cond(ring_is_full, lambda: plgpu.wait_gmem_to_smem(later_copies), lambda: plgpu.wait_gmem_to_smem(0))

    def _first_keys(self, chunk: Array) -> list[Array]:
        """The first key of each copy. Outside the split they repeat, so that no other page is ever touched."""
        size, last = self._keys_per_copy, self.split.key_stop - 1
        keys = [self.first_key(chunk) + offset for offset in range(0, self.chunk_keys, size)]
        return [jnp.minimum(jnp.maximum(key, self.split.key_start), last - lax.rem(last, size)) for key in keys]


def _clear_outside(values_ref: Ref, start: Array, stop: Array) -> None:
    """Zero the values that are not the split's. Their weights are zero, but they may be NaN."""
    layout = plgpu.Layout.MMA_ACC(values_ref.dtype, m_warps=1)

    @pl.loop(jnp.where(start > 0, 0, lax.div(stop, MMA_ROWS)), values_ref.shape[0] // MMA_ROWS)
    def _(band: Array) -> None:
        band_ref = values_ref.at[pl.ds(band * MMA_ROWS, MMA_ROWS)]
        values = plgpu.load(band_ref, layout=layout)
        keys = band * MMA_ROWS + plgpu.broadcasted_iota(jnp.int32, values.shape, 0, layout=layout)
        band_ref[...] = jnp.where((keys >= start) & (keys < stop), values, jnp.zeros_like(values))


def _fp8_to_float16(stored: Array, compute_capability: int) -> Array:
    if compute_capability < 89:  # These cards have no instruction for it.
        return from_pool(stored, jnp.float16)
    return lax.bitcast_convert_type(stored, jnp.float8_e4m3fn).astype(jnp.float16)
