"""The Mosaic GPU kernel that multiplies tiles of rows by packed or plain matrices. See docs/internals/gpu-matmul.md.

A block computes the transposed product, weights @ rows.T. As the left operand, each weight is unpacked by one thread
only, and as the right operand, a tile may have as few as 8 rows.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.matmul import gpu_mma, gpu_wgmma
from jaxserve.pallas_kernels.matmul.gpu_loads import BY_GROUP, Block, Ref, Ring, tiled_stages
from jaxserve.pallas_kernels.matmul.gpu_plan import BAND, LONGEST_CHUNK, Blocking
from jaxserve.pallas_kernels.matmul.gpu_sums import per_output, per_row, scaled, store, zeros
from jaxserve.pallas_kernels.matmul.gpu_unpack import Unpacker, integer_base, shuffle_inputs
from jaxserve.pallas_kernels.matmul.matrix import Matrix, MatrixForm, RowTiles
from jaxserve.pallas_kernels.matmul.xla import quantise_activations


@partial(jax.jit, static_argnames=("form", "blocking", "result_dtype", "tma", "interpret"))
def multiply_tiles(
    inputs: Float[Array, "tiles height inputs"],
    matrix: Matrix,
    tiles: RowTiles,
    *,
    form: MatrixForm,
    blocking: Blocking,
    result_dtype: Any,
    tma: bool,
    interpret: Any,
) -> Float[Array, "tiles height outputs"]:
    """Multiply each used tile by its own matrix, transposed. The results of the others are uninitialised."""
    num_tiles, height, _ = inputs.shape
    splits = blocking.segments if blocking.is_split else 1
    across = pl.cdiv(form.outputs, blocking.width)

    def multiply(operands: dict[str, Ref], results_ref: Ref, **buffers: Any) -> None:
        rest, tile = _divmod(lax.axis_index("matmul_block"), blocking.abreast)
        rest, split = _divmod(rest, splits)
        rest, column = _divmod(rest, across)
        tile += rest * blocking.abreast
        index = operands["matrices"][jnp.minimum(tile, num_tiles - 1)]
        last_index = len(matrix.values) - 1
        block = Block(
            operands=operands,
            form=form,
            blocking=blocking,
            height=height,
            tile=tile,
            matrix=jnp.minimum(jnp.maximum(index, 0), last_index),  # As in XLA. A stray read would poison the process.
            first_output=jnp.minimum(column * blocking.width, form.outputs - blocking.width),
        )

        @pl.when(tile < jnp.minimum(operands["num_used"][0], num_tiles))
        def _() -> None:
            stop = _first_chunk(block, split + blocking.segments // splits)
            ring = Ring(block=block, first=_first_chunk(block, split), stop=stop, **buffers)
            _run_block(ring, split, partial(_store_new, results_ref.at[split, tile], block, column))

    operands = _operands(inputs, matrix, tiles, blocking)
    results_dtype = jnp.float32 if blocking.is_split else result_dtype
    results = plgpu.kernel(
        multiply,
        out_type=jax.ShapeDtypeStruct((splits, num_tiles, height, form.outputs), results_dtype),
        scratch_types=_buffers(operands, form, blocking, height, tma=tma),
        grid=(pl.cdiv(num_tiles, blocking.abreast) * across * splits * blocking.abreast,),
        grid_names=("matmul_block",),
        num_threads=gpu_wgmma.CONSUMERS + 1 if blocking.wgmma else None,
        thread_name="warpgroup" if blocking.wgmma else None,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        interpret=interpret,
    )(operands)
    if not blocking.is_split:
        return results[0]
    return _rounded(reduce(operator.add, results), result_dtype)  # In a block's order, which `sum` need not keep.


def _operands(inputs: Array, matrix: Matrix, tiles: RowTiles, blocking: Blocking) -> dict[str, Array]:
    """Scales either apply to each chunk, or are *final*, and multiply a segment's sums."""
    chunk = blocking.chunk
    by_chunk = blocking.sums_each_chunk or (matrix.scales is not None and matrix.scales.shape[1] > 1)
    operands = {
        "values": matrix.values.reshape(-1, matrix.values.shape[-1]),
        "scales": matrix.scales if by_chunk else None,
        "final_scales": matrix.output_scales if by_chunk else matrix.scales,
        "zeros": matrix.zeros,
        "matrices": tiles.matrices.astype(jnp.int32),
        "num_used": tiles.num_used.astype(jnp.int32).reshape(1),
    }
    if matrix.activations:
        codes, row_scales = quantise_activations(_rounded(inputs, inputs.dtype), matrix, tiles.matrices[:, None])
        padding = (0, 0), (0, 0), (0, -inputs.shape[1] % 32)  # TMA copies multiples of 128 bytes.
        operands["row_scales" if by_chunk else "final_row_scales"] = jnp.pad(row_scales.swapaxes(1, 2), padding)
        operands["inputs"] = _in_chunks(codes, chunk).view(jnp.float8_e4m3fn if matrix.code == "fp8" else jnp.int8)
    elif matrix.code:
        operands["inputs"] = shuffle_inputs(_in_chunks(inputs, chunk), matrix.code)
        operands["base"] = jnp.asarray([integer_base(matrix.code, inputs.dtype)])
    else:
        operands["inputs"] = _in_chunks(inputs, chunk)
    return {name: array for name, array in operands.items() if array is not None}


def _in_chunks(tiles: Array, chunk: int) -> Array:
    """The tiles' rows, with zeros where the last chunk of the weights overlaps the one before."""
    rows = tiles.reshape(-1, tiles.shape[-1])
    overlap = -rows.shape[1] % chunk
    if not overlap:
        return rows
    whole, rest = jnp.split(rows, [rows.shape[1] + overlap - chunk], axis=1)
    return jnp.concatenate([whole, jnp.zeros((len(rows), overlap), rows.dtype), rest], axis=1)


def _rounded(array: Array, dtype: Any) -> Array:
    """`array.astype(dtype)`, which XLA would skip for some shapes if a later conversion undid it."""
    if dtype == jnp.float16:  # `reduce_precision` would lose its subnormals.
        return lax.optimization_barrier(array.astype(dtype))
    return lax.reduce_precision(array.astype(jnp.float32), 8, jnp.finfo(dtype).nmant).astype(dtype)


def _buffers(operands: dict[str, Array], form: MatrixForm, blocking: Blocking, height: int, *, tma: bool) -> Any:
    """A ring's shared memory and barriers."""
    length = blocking.stages
    columns = blocking.chunk * operands["values"].shape[1] // form.inputs
    strip = math.gcd(blocking.strip, form.inputs)  # wgmma needs both operands swizzled alike.
    stages = {
        "values": tiled_stages(operands["values"], (length, blocking.width, columns), columns, tma=tma),
        "inputs": tiled_stages(operands["inputs"], (length, height, blocking.chunk), strip, tma=tma),
    }
    buffers: dict[str, Any] = {"stages": stages}
    if blocking.wgmma:
        for name in (name for name in BY_GROUP if name in operands):
            size = operands[name].shape[-1] if name == "row_scales" else blocking.width
            stages[name] = plgpu.SMEM((length, blocking.chunk // blocking.span, size), operands[name].dtype)
        buffers["emptied"] = plgpu.Barrier(num_arrivals=gpu_wgmma.CONSUMERS, num_barriers=length)
    if tma:
        buffers["filled"] = plgpu.Barrier(num_arrivals=len(stages), num_barriers=length)
    return buffers


def _first_chunk(block: Block, segment: Array) -> Array:
    """Where a segment starts. It is the same input for every length of chunk."""
    chunk = block.blocking.chunk
    longest_chunks = lax.div(segment * pl.cdiv(block.form.inputs, LONGEST_CHUNK), block.blocking.segments)
    return jnp.minimum(longest_chunks * (LONGEST_CHUNK // chunk), pl.cdiv(block.form.inputs, chunk))


def _run_block(ring: Ring, first_segment: Array, finish: Callable[[Array, pl.Slice], None]) -> None:
    block = ring.block
    unpack = None
    if block.form.code and not block.form.activations:
        unpack = Unpacker(block.form.code, ring.stages["inputs"].dtype, block.operands["base"][0])
    if block.blocking.wgmma:
        warpgroup = lax.axis_index("warpgroup")
        size = block.blocking.width // gpu_wgmma.CONSUMERS
        own = pl.ds(warpgroup * size, size)
        sum_chunks = partial(gpu_wgmma.sum_chunks, ring, unpack=unpack, own=own)
        gpu_wgmma.specialise(ring, warpgroup, lambda: finish(_sum_segments(block, first_segment, sum_chunks, own), own))
    else:
        own = pl.ds(0, block.blocking.width)
        gpu_mma.start(ring)
        finish(_sum_segments(block, first_segment, partial(gpu_mma.sum_chunks, ring, unpack=unpack), own), own)


def _sum_segments(
    block: Block, first: Array, sum_chunks: Callable[[Array, Array], Array], own: pl.Slice
) -> Float[Array, "own height"]:
    def sum_segment(segment: Array) -> Array:
        sums = sum_chunks(_first_chunk(block, segment), _first_chunk(block, segment + 1))
        if "final_scales" not in block.operands:
            return sums
        final_scales = per_output(block.vectors("final_scales").at[0, own])
        row_scales = None
        if "final_row_scales" in block.operands:
            row_scales = per_row(block.vectors("final_row_scales").at[0, : block.height])
        # The zero makes the product round, as it does if it is stored. Else it would fuse with the total's addition.
        return scaled(sums, final_scales, row_scales) + 0.0

    if block.blocking.is_split or block.blocking.segments == 1:
        return sum_segment(first)
    nothing = zeros((int(own.size), block.height), jnp.float32)
    return lax.fori_loop(0, block.blocking.segments, lambda segment, total: total + sum_segment(segment), nothing)


def _store_new(results_ref: Ref, block: Block, column: Array, sums: Array, own: pl.Slice) -> None:
    """The last block of a row overlaps its neighbour, if the outputs do not divide evenly, and skips those bands."""
    for band in range(0, own.size, BAND):
        first = block.first_output + own.start + band
        is_new = first >= column * block.blocking.width
        pl.when(is_new)(partial(store, results_ref.at[:, pl.ds(first, BAND)], sums[band : band + BAND]))


def _divmod(number: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, divisor), lax.rem(number, divisor)
