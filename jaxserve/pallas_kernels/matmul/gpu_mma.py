"""Sums chunks with `mma`, which every card has. A block is one warpgroup, which both loads and multiplies."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.matmul.gpu_loads import Ref, Ring
from jaxserve.pallas_kernels.matmul.gpu_sums import per_output, per_row, scaled, sum_dtype, zeros
from jaxserve.pallas_kernels.matmul.gpu_unpack import Unpacker, view

type Vectors = dict[str, list[Array]]
"""A chunk's scales and zeros: a vector for each span."""

_SLAB = 16


def start(ring: Ring) -> None:
    pl.loop(ring.first, jnp.minimum(ring.first + ring.length, ring.stop))(ring.fetch)


def sum_chunks(ring: Ring, first: Array, stop: Array, unpack: Unpacker | None) -> Float[Array, "width height"]:
    block = ring.block
    blocking = block.blocking
    shape = blocking.width, block.height
    dtype = ring.stages["inputs"].dtype
    operand_layout = plgpu.Layout.MMA_LHS(dtype)

    def read_vectors(chunk: Array) -> Vectors:
        """Too few for cp.async, these go straight to registers, a chunk before they are needed."""
        groups = [block.group(chunk, place) for place in range(0, blocking.chunk, blocking.span)]
        names = [name for name in ("scales", "zeros") if name in block.operands]
        return {name: [per_output(block.vectors(name).at[group]) for group in groups] for name in names}

    def read_weights(ref: Ref, vectors: Vectors) -> Array:
        layout = plgpu.Layout.MMA_LHS(ref.dtype)
        values = plgpu.load(ref, layout=layout)
        if unpack:
            return unpack(values, vectors.get("scales", []), vectors.get("zeros", []), operand_layout)
        return values if values.dtype == dtype else view(values, layout, dtype, operand_layout)

    def multiply(sums: Array, weights: Array, inputs_ref: Ref) -> Array:
        for place in range(0, blocking.chunk, blocking.strip):
            strip = slice(place, place + blocking.strip)
            rows = plgpu.load(inputs_ref.at[:, strip].transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(dtype))
            sums = plgpu.mma(sums, weights[:, strip], rows)
        return sums

    def add_apart(sums: Array, weights: Array, inputs_ref: Ref, scales: Array, group: Array) -> Array:
        """A few rows at a time, since registers cannot hold a whole second set of sums."""
        parts = []
        for row in range(0, block.height, _SLAB):
            slab = slice(row, min(row + _SLAB, block.height))
            row_scales = per_row(block.vectors("row_scales").at[group, slab])
            of_chunk = multiply(zeros(sums[:, slab].shape, sum_dtype(dtype)), weights, inputs_ref.at[slab])
            parts.append(sums[:, slab] + scaled(of_chunk, scales, row_scales))
        return jnp.concatenate(parts, axis=1)

    def add_chunk(chunk: Array, carry: tuple[Array, Vectors]) -> tuple[Array, Vectors]:
        sums, vectors = carry
        next_vectors = read_vectors(chunk + 1)
        stage = ring.wait(chunk)
        weights = read_weights(stage["values"], vectors)
        if blocking.sums_each_chunk:
            sums = add_apart(sums, weights, stage["inputs"], vectors["scales"][0], block.group(chunk))
        else:
            sums = multiply(sums, weights, stage["inputs"])
        _refill(ring, chunk)
        return sums, next_vectors

    nothing = zeros(shape, jnp.float32 if blocking.sums_each_chunk else sum_dtype(dtype))
    sums, _ = lax.fori_loop(first, stop, add_chunk, (nothing, read_vectors(first)))
    return sums.astype(jnp.float32)


def _refill(ring: Ring, chunk: Array) -> None:
    @pl.when(ring.is_refilled_after(chunk))
    def _() -> None:
        if ring.filled is not None:
            plgpu.commit_smem()  # Orders the reads of this chunk before TMA's writes.
        ring.fetch(chunk + ring.length)
