"""The Mosaic GPU kernel that multiplies tiles of rows by packed or plain matrices. See docs/internals/gpu-kernels.md.

A block computes the transposed product, weights @ rows.T. As `mma`'s left operand, each weight is unpacked by one
thread only, and as its right operand, a tile may have as few as 8 rows.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.matmul.gpu_plan import BAND, Blocking
from jaxserve.pallas_kernels.matmul.gpu_unpack import PER_OUTPUT, SUMS, Unpacker, integer_base, shuffle_inputs, widen
from jaxserve.pallas_kernels.matmul.matrix import Matrix, RowTiles

type Ref = Any


@partial(jax.jit, static_argnames=("blocking", "result_dtype", "tma", "interpret"))
def multiply_tiles(
    inputs: Float[Array, "tiles height inputs"],
    matrix: Matrix,
    tiles: RowTiles,
    *,
    blocking: Blocking,
    result_dtype: Any,
    tma: bool,
    interpret: Any,
) -> Float[Array, "tiles height outputs"]:
    """Multiply each used tile by its own matrix, transposed. The results of the others are uninitialised."""
    (num_tiles, height, num_inputs), (stack, outputs, columns) = inputs.shape, matrix.values.shape
    width, splits, abreast = blocking.width, blocking.splits, blocking.abreast
    num_chunks, across = pl.cdiv(num_inputs, blocking.chunk), pl.cdiv(outputs, width)

    def multiply(operands: dict[str, Ref], results_ref: Ref, **buffers: Ref) -> None:
        rest, tile = _divmod(lax.axis_index("matmul_block"), abreast)
        rest, split = _divmod(rest, splits)
        rest, column = _divmod(rest, across)
        tile += rest * abreast
        index = operands["matrices"][jnp.minimum(tile, num_tiles - 1)]
        index = jnp.minimum(jnp.maximum(index, 0), stack - 1)  # As XLA does. A stray read would poison the process.

        @pl.when(tile < jnp.minimum(operands["num_used"][0], num_tiles))
        def _() -> None:
            first_output = jnp.minimum(column * width, outputs - width)  # The last block may overlap its neighbour.
            first_chunk, stop_chunk = (lax.div(edge * num_chunks, splits) for edge in (split, split + 1))
            ring = _Ring(
                inputs=operands["inputs"],
                values=operands["values"],
                first_row=tile * height,
                first_weight_row=index * outputs + first_output,
                first_chunk=first_chunk,
                num_chunks=stop_chunk - first_chunk,
                **buffers,
            )
            own = (index, slice(None), pl.ds(first_output, width))
            scaling = {name: ref.at[own] for name, ref in operands.items() if name in ("scales", "zeros")}
            unpack = Unpacker(matrix.code, inputs.dtype, operands["base"][0]) if matrix.code else None
            sums = _sum_chunks(ring, scaling, unpack, blocking, num_inputs)
            for band in range(0, width, BAND):
                target = results_ref.at[split, tile, :, pl.ds(first_output + band, BAND)]
                pl.when(first_output + band >= column * width)(partial(_store, target, sums[band : band + BAND]))

    operands: dict[str, Any] = {
        "inputs": _arrange(inputs.reshape(-1, num_inputs), matrix, blocking.chunk),
        "values": matrix.values.reshape(-1, columns),
        "scales": matrix.scales,
        "zeros": matrix.zeros,
        "base": jnp.asarray([integer_base(matrix.code, inputs.dtype)]),
        "matrices": tiles.matrices.astype(jnp.int32),
        "num_used": tiles.num_used.astype(jnp.int32).reshape(1),
    }
    operands = {name: array for name, array in operands.items() if array is not None}
    chunk_columns = blocking.chunk * columns // num_inputs
    scratch = {
        "input_stages": _stages(operands["inputs"], (blocking.stages, height, blocking.chunk), blocking.strip),
        "value_stages": _stages(operands["values"], (blocking.stages, width, chunk_columns), chunk_columns),
    }
    if tma:
        scratch["barriers"] = plgpu.Barrier(num_arrivals=2, num_barriers=blocking.stages)
    results = plgpu.kernel(
        multiply,
        out_type=jax.ShapeDtypeStruct(
            (splits, num_tiles, height, outputs), jnp.float32 if splits > 1 else result_dtype
        ),
        scratch_types=scratch,
        grid=(pl.cdiv(num_tiles, abreast) * across * splits * abreast,),
        grid_names=("matmul_block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        interpret=interpret,
    )(operands)
    return results.sum(0).astype(result_dtype) if splits > 1 else results[0]


def _arrange(inputs: Float[Array, "rows inputs"], matrix: Matrix, chunk: int) -> Float[Array, "rows padded"]:
    """Line the activations up with the weights, whose last chunk reaches back so as to end where their rows do."""
    if overlap := -inputs.shape[1] % chunk:
        whole, rest = jnp.split(inputs, [inputs.shape[1] + overlap - chunk], axis=1)
        inputs = jnp.concatenate([whole, jnp.zeros((len(inputs), overlap), inputs.dtype), rest], axis=1)
    return shuffle_inputs(inputs, matrix.code) if matrix.code else inputs


def _stages(source: Array, shape: tuple[int, int, int], strip: int) -> Any:
    """Shared memory in pieces of 8 rows, which are read `strip` columns at a time without bank conflicts."""
    (_, rows, columns), size = shape, source.dtype.itemsize
    per_warp = rows // 8 * columns // 4  # cp.async shares the pieces equally between four warps.
    width = math.gcd(128 // size, source.shape[1], strip, per_warp)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width * size)  # type: ignore[abstract]
    return plgpu.SMEM(shape, source.dtype, transforms=transforms)


@dataclass(frozen=True, kw_only=True)
class _Ring:
    """Streams one block's activations and weights. Chunk `i` of its split lands in stage `i % stages`."""

    inputs: Ref
    values: Ref
    """The whole stack, as [rows, columns]. Row numbers fit 32 bits, and Mosaic scales them to addresses in 64."""
    first_row: Array
    first_weight_row: Array
    first_chunk: Array
    num_chunks: Array
    input_stages: Ref
    value_stages: Ref
    barriers: Ref | None = None
    """TMA signals these. cp.async has none."""

    def fetch(self, chunk: Array) -> None:
        """Start to copy a chunk into its stage, which must no longer be in use."""
        stage = lax.rem(chunk, self.input_stages.shape[0])
        if self.barriers is None:
            copy = partial(plgpu.copy_gmem_to_smem, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.commit_smem()  # Orders the reads of the stage's last chunk before TMA's writes.
            copy = partial(plgpu.copy_gmem_to_smem, barrier=self.barriers.at[stage])
        for source, row, stages in (
            (self.values, self.first_weight_row, self.value_stages),
            (self.inputs, self.first_row, self.input_stages),
        ):
            _, rows, columns = stages.shape
            column = jnp.minimum((self.first_chunk + chunk) * columns, source.shape[1] - columns)
            column = pl.multiple_of(column, math.gcd(columns, source.shape[1]))
            copy(source.at[pl.ds(pl.multiple_of(row, 8), rows), pl.ds(column, columns)], stages.at[stage])

    def wait(self, chunk: Array) -> tuple[Ref, Ref]:
        """A chunk's activations and weights. The chunks for the other stages must have been fetched."""
        stages = self.input_stages.shape[0]
        stage = lax.rem(chunk, stages)
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[stage])
        else:  # cp.async waits until only so many copies are in flight. Near the end, fewer follow this chunk's.
            is_full = chunk + stages <= self.num_chunks
            lax.cond(is_full, lambda: plgpu.wait_gmem_to_smem(2 * (stages - 1)), lambda: plgpu.wait_gmem_to_smem(0))
        return self.input_stages.at[stage], self.value_stages.at[stage]


def _sum_chunks(
    ring: _Ring, scaling: dict[str, Ref], unpack: Unpacker | None, blocking: Blocking, num_inputs: int
) -> Float[Array, "width height"]:
    height, dtype = ring.input_stages.shape[1], ring.input_stages.dtype
    num_groups = scaling["scales"].shape[0] if scaling else 1
    pl.loop(0, jnp.minimum(blocking.stages, ring.num_chunks))(ring.fetch)

    def read(group: Array | int) -> dict[str, Array]:
        return {name: plgpu.load(ref.at[group], layout=PER_OUTPUT, optimized=False) for name, ref in scaling.items()}

    def read_spans(chunk: Array) -> list[dict[str, Array]]:
        """Too few for cp.async, these go straight to registers, a chunk before they are needed."""
        first = jnp.minimum((ring.first_chunk + chunk) * blocking.chunk, num_inputs - blocking.chunk)
        starts = range(0, blocking.chunk, blocking.span)
        return [read(lax.div(first + start, num_inputs // num_groups)) for start in starts]

    def add_chunk(chunk: Array, carry: tuple[Array, list[dict[str, Array]]]) -> tuple[Array, list[dict[str, Array]]]:
        sums, spans = carry
        next_spans = read_spans(chunk + 1) if num_groups > 1 else spans
        inputs_ref, values_ref = ring.wait(chunk)
        weights = plgpu.load(values_ref, layout=plgpu.Layout.MMA_LHS(values_ref.dtype))
        if unpack:
            scales = [span["scales"] for span in spans if num_groups > 1]
            weights = unpack(weights, scales, [span["zeros"] for span in spans if "zeros" in span])
        for strip in (slice(start, start + blocking.strip) for start in range(0, blocking.chunk, blocking.strip)):
            rows = plgpu.load(inputs_ref.at[:, strip].transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(dtype))
            sums = plgpu.mma(sums, weights[:, strip], rows)
        pl.when(chunk + blocking.stages < ring.num_chunks)(lambda: ring.fetch(chunk + blocking.stages))
        return sums, next_spans

    nothing = plgpu.layout_cast(jnp.zeros((blocking.width, height), jnp.float32), SUMS)
    sums, spans = lax.fori_loop(0, ring.num_chunks, add_chunk, (nothing, read_spans(jnp.int32(0))))
    if unpack and num_groups == 1:
        sums *= widen(unpack.scale(spans[0]["scales"]), height)
    return sums


def _store(ref: Ref, sums: Float[Array, "outputs height"]) -> None:
    """Write registers straight to global memory, transposed."""
    sums = plgpu.layout_cast(sums.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    if hasattr(plgpu, "store"):  # From jax 0.12, which refuses the plain assignment.
        plgpu.store(ref.transpose((1, 0)), sums, optimized=False)
    else:
        ref.transpose((1, 0))[...] = sums


def _divmod(number: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, divisor), lax.rem(number, divisor)
