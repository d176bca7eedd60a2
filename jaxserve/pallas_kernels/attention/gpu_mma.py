"""A block of one warpgroup, which loads its own pages and multiplies with mma. It runs on every card."""

import math
from typing import Any

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.pallas_kernels.attention.gpu_block import Block
from jaxserve.pallas_kernels.attention.gpu_loads import Ref, swizzled
from jaxserve.pallas_kernels.attention.gpu_softmax import Softmax
from jaxserve.pallas_kernels.attention.gpu_tiles import MMA_ROWS, WARPS, Tile


def scratch(tile: Tile, keys: int, dtype: DTypeLike) -> dict[str, Any]:
    return {"weights_ref": swizzled((tile.rows, keys), dtype, math.gcd(64, keys))}


def attend(block: Block, *, weights_ref: Ref) -> None:
    ring, dtype = block.ring, block.queries.dtype
    count, head_dim = block.queries.shape
    m_warps = min(WARPS, count // MMA_ROWS)
    lhs = plgpu.Layout.MMA_LHS(dtype, m_warps=m_warps)
    rhs = plgpu.Layout.MMA_RHS(dtype, m_warps=m_warps)
    rows = block.rows(0, count, plgpu.Layout.MMA_ACC(dtype, m_warps=m_warps))
    ring.fill()
    queries = plgpu.load(block.queries, layout=lhs, optimized=False)

    def attend_chunk(chunk: Array, softmax: Softmax[Array]) -> Softmax[Array]:
        refill = chunk + ring.stages
        next_pages = ring.locate(refill)
        ring.receive(chunk)
        keys_ref, values_ref = ring.buffers(chunk)

        # Both products take their right operand in strips: a whole one can fill half of a thread's registers.
        products = rows.zeros(ring.chunk_keys)
        for strip in _strips(head_dim, 64):
            keys = plgpu.load(keys_ref.at[:, strip].transpose((1, 0)), layout=rhs)
            products = plgpu.mma(products, queries[:, strip], keys)
        softmax, weights = rows.weigh(softmax, products, ring.first_key(chunk))

        weights_ref[...] = weights.astype(dtype)  # No cast leads from the accumulator's layout to an operand's.
        weights = plgpu.load(weights_ref, layout=lhs)
        sums = softmax.sums
        for strip in _strips(ring.chunk_keys, 32):
            sums = plgpu.mma(sums, weights[:, strip], plgpu.load(values_ref.at[strip], layout=rhs))
        pl.when(refill < ring.num_chunks)(lambda: ring.fetch(refill, next_pages))
        return softmax._replace(sums=sums)

    block.attend_spans(rows, 0, attend_chunk)


def _strips(size: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]
