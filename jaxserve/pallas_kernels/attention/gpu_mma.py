"""A block of one warpgroup, which loads its own pages and multiplies with mma. It runs on every card."""

import math
from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.pallas_kernels.attention.gpu_block import Block
from jaxserve.pallas_kernels.attention.gpu_loads import Ref, swizzled
from jaxserve.pallas_kernels.attention.gpu_plan import Work
from jaxserve.pallas_kernels.attention.gpu_softmax import Softmax
from jaxserve.pallas_kernels.attention.gpu_tiles import MMA_ROWS, WARPS, WIDEST_IN_REGISTERS, Tile


def scratch(tile: Tile, work: Work, dtype: DTypeLike) -> dict[str, Any]:
    keys, head_dim = work.chunk_keys, work.geometry.head_dim
    buffers = {"weights_ref": swizzled((tile.rows, keys), dtype, math.gcd(64, keys))}
    if head_dim > WIDEST_IN_REGISTERS:
        buffers["queries_ref"] = swizzled((tile.rows, head_dim), dtype, 64)
    return buffers


def attend(block: Block, *, weights_ref: Ref, queries_ref: Ref = None) -> None:
    ring, dtype = block.ring, block.queries.dtype
    count, head_dim = block.queries.shape
    m_warps = min(WARPS, count // MMA_ROWS)
    lhs = plgpu.Layout.MMA_LHS(dtype, m_warps=m_warps)
    rhs = plgpu.Layout.MMA_RHS(dtype, m_warps=m_warps)
    rows = block.rows(0, count, plgpu.Layout.MMA_ACC(dtype, m_warps=m_warps))
    ring.fill()
    if queries_ref is None:
        queries = plgpu.load(block.queries, layout=lhs, optimized=False)
    else:
        queries_ref[...] = plgpu.load(block.queries, layout=rows.layout, optimized=False)

    def queries_in(strip: slice) -> Array:
        return queries[:, strip] if queries_ref is None else plgpu.load(queries_ref.at[:, strip], layout=lhs)

    def attend_chunk(chunk: Array, softmax: Softmax[Array]) -> Softmax[Array]:
        refill = chunk + ring.stages
        next_pages = ring.locate(refill)
        ring.receive_keys(chunk)
        keys_ref, values_ref = ring.buffers(chunk)

        # Both products take their right operand in strips: a whole one can fill half of a thread's registers.
        products = rows.zeros(ring.chunk_keys)
        for strip in _strips(head_dim, 64):
            keys = plgpu.load(keys_ref.at[:, strip].transpose((1, 0)), layout=rhs)
            products = plgpu.mma(products, queries_in(strip), keys)
        softmax, weights = rows.weigh(softmax, products, ring.first_key(chunk))

        weights_ref[...] = weights.astype(dtype)  # No cast leads from the accumulator's layout to an operand's.
        weights = plgpu.load(weights_ref, layout=lhs)
        ring.receive_values(chunk)
        sums = softmax.sums
        for strip in _strips(ring.chunk_keys, 32 if queries_ref is None else 16):
            sums = plgpu.mma(sums, weights[:, strip], plgpu.load(values_ref.at[strip], layout=rhs))
        pl.when(refill < ring.num_chunks)(lambda: ring.fetch(refill, next_pages))
        return softmax._replace(sums=sums)

    block.attend_spans(rows, 0, attend_chunk)


def _strips(size: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]
