"""Products with plain or packed matrices in XLA: the fallback of the GPU's kernel and of the CPU's."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxserve.pallas_kernels.attention.pool_types import FP8, FP8_MAX, from_pool, to_pool
from jaxserve.pallas_kernels.matmul.matrix import Declared, Matrix, MatrixForm, RowTiles
from jaxserve.pallas_kernels.rowwise_xla import ACTIVATIONS, Activation

_TILE_HEIGHTS = 16, 64, 256
_INT8_MAX = 127  # As in vLLM. With compressed-tensors' 127.5, a row's largest input would lie on a tie.
_SMALLEST_SCALE = 1e-30  # For a row of zeros.


@dataclass(frozen=True, kw_only=True)
class XlaMatmul:
    """Every matmul kernel has these methods."""

    name = "xla"
    keeps_plain_form = True
    """If so, `pack` would only copy, and arrays in the plain form can be used as they are."""

    def declare(self, form: MatrixForm) -> dict[str, Declared]:
        """The arrays that hold a matrix in this kernel's layout."""
        return form.parts()

    def form_in_use(self, form: MatrixForm) -> MatrixForm:
        """Without `activations`, unless this kernel multiplies faster with them quantised."""
        return replace(form, activations=None)

    def pack(self, form: MatrixForm, part: str, plain: np.ndarray, packed: np.ndarray) -> None:
        """Bring one of a stack's arrays from the plain form to that layout."""
        packed[...] = plain

    def take_rows(self, matrix: Matrix, rows: Int[Array, " rows"], inputs: int) -> Float[Array, "rows inputs"]:
        """Unpack some rows of a stack that has one matrix, of plain floats."""
        return matrix.values.reshape(-1, inputs).at[rows].get(mode="clip", wrap_negative_indices=False)

    def tile_height(self, rows_per_matrix: float) -> int:
        """The height of a grouped product's tiles, if a matrix that is used has about this many rows."""
        return next((height for height in _TILE_HEIGHTS if height >= rows_per_matrix), _TILE_HEIGHTS[-1])

    def __call__(
        self,
        inputs: Float[Array, "rows inputs"],
        matrix: Matrix,
        index: Int[Array, ""] | int,
        *,
        result_dtype: Any,
        num_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "rows outputs"]:
        """`inputs @ matrix[index].T`, in the type of `inputs`. Rows from `num_rows` on may come out as zeros."""
        one = jax.tree.map(
            lambda part: lax.dynamic_index_in_dim(part, index, 0, False, allow_negative_indices=False), matrix
        )
        if matrix.activations:
            inputs = _rounded(inputs, matrix, index)
        weight = unpack(replace(one, output_scales=None)) if one.code else one.values
        precision = lax.Precision.HIGHEST if inputs.dtype == jnp.float32 else None
        multiply = partial(lax.dot_general, inputs, weight.astype(inputs.dtype), (((1,), (1,)), ((), ())), precision)
        if one.output_scales is not None:
            return (multiply(jnp.float32) * one.output_scales).astype(result_dtype)
        return multiply(jnp.float32).astype(result_dtype) if matrix.activations else multiply(result_dtype)

    def biased(
        self,
        inputs: Float[Array, "rows inputs"],
        matrix: Matrix,
        index: Int[Array, ""] | int,
        bias: Float[Array, " outputs"],
        activation: Activation | None,
        *,
        result_dtype: Any,
        num_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "rows outputs"]:
        """The product plus a bias, through any activation, in float32. Rows from `num_rows` on are only finite."""
        outputs = self(inputs, matrix, index, result_dtype=result_dtype, num_rows=num_rows).astype(jnp.float32) + bias
        return ACTIVATIONS[activation](outputs) if activation else outputs

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        def multiply(tile: Array, results: Array) -> Array:
            return results.at[tile].set(self(inputs[tile], matrix, tiles.matrices[tile], result_dtype=result_dtype))

        results = jnp.zeros((*inputs.shape[:2], matrix.values.shape[1]), result_dtype)
        return lax.fori_loop(0, tiles.num_used, multiply, results)


@dataclass(frozen=True, kw_only=True)
class PlainMatmul(XlaMatmul):
    """Can be differentiated: a grouped product is one batched product of all tiles, with a copy of each one's matrix.

    A tile is as high as an average matrix's rows, so there are at most twice as many tiles as matrices.
    """

    def tile_height(self, rows_per_matrix: float) -> int:
        return 8 * math.ceil(rows_per_matrix / 8)

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        chosen = jax.tree.map(lambda part: part[tiles.matrices], matrix)
        weights = jax.vmap(unpack)(chosen) if matrix.code else chosen.values
        return jnp.einsum("thi,toi->tho", inputs, weights.astype(inputs.dtype), preferred_element_type=result_dtype)


def quantise_activations(
    inputs: Float[Array, "*rows inputs"], matrix: Matrix, index: Int[Array, "*#rows"] | int
) -> tuple[Shaped[Array, "*rows inputs"], Float[Array, "*rows groups"]]:
    """Codes of the type of the matrix's values, and float32 scales. `index` is each row's matrix in the stack.

    Codes saturate. A group with an input that is not finite gets a scale of NaN, so that the fault shows.
    """
    assert matrix.scales is not None
    is_integer = matrix.code == "int8"
    groups = inputs.astype(jnp.float32).reshape(*inputs.shape[:-1], matrix.scales.shape[1], -1)
    largest = jnp.where(jnp.isfinite(groups), jnp.abs(groups), jnp.inf).max(-1)
    scales = jnp.maximum(largest / (_INT8_MAX if is_integer else FP8_MAX), _SMALLEST_SCALE)
    if matrix.activations == "static":
        stored = jnp.asarray(matrix.input_scale).at[index].get(mode="clip", wrap_negative_indices=False)[..., None]
        scales = jnp.where(stored > 0, stored, scales)
    scales = jnp.where(jnp.isfinite(largest), scales, jnp.nan)
    numbers = (groups / scales[..., None]).reshape(inputs.shape)
    if is_integer:
        return jnp.clip(jnp.rint(numbers), -128, 127).astype(jnp.int8), scales
    return to_pool(numbers, FP8), scales


def _rounded(inputs: Float[Array, "rows inputs"], matrix: Matrix, index: Int[Array, ""] | int) -> Array:
    """What the inputs stand for once they are quantised, in float32."""
    codes, scales = quantise_activations(inputs, matrix, index)
    numbers = from_pool(codes) if matrix.code == "fp8" else codes.astype(jnp.float32)
    return (numbers.reshape(*scales.shape, -1) * scales[..., None]).reshape(inputs.shape)


def unpack(matrix: Matrix) -> Float[Array, "outputs inputs"]:
    """One matrix of a stack, in float32."""
    planes, zeros, scales = _take_apart(matrix)
    weights = [(plane.astype(jnp.float32) - zeros[..., None]) * scales[..., None] for plane in planes]
    weight = jnp.stack(weights, axis=-1).reshape(len(scales), -1)
    return weight if matrix.output_scales is None else weight * matrix.output_scales.T


def _take_apart(matrix: Matrix) -> tuple[list[Array], Float[Array, "outputs groups"], Float[Array, "outputs groups"]]:
    """The codes' numbers as [outputs, groups, columns], for each half of a byte if it has two; zeros; and scales."""
    assert matrix.scales is not None
    codes, scales = matrix.values.reshape(len(matrix.values), len(matrix.scales), -1), matrix.scales.T
    planes = [codes & 15, codes >> 4] if matrix.num_inputs > matrix.values.shape[-1] else [codes]
    if matrix.code == "fp4":
        planes = [_from_fp4(plane) for plane in planes]
        scales = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    elif matrix.code == "nvfp4":
        planes = [_from_fp4(plane) for plane in planes]
        scales = from_pool(scales)
    elif matrix.code == "fp8":
        planes = [from_pool(codes)]
    zeros = jnp.full(scales.shape, 8 if matrix.code == "int4" else 0) if matrix.zeros is None else matrix.zeros.T
    return planes, zeros.astype(jnp.float32), scales.astype(jnp.float32)


def _from_fp4(codes: Array) -> Array:
    """With its fields moved to where a float16 has them, a code is off by a power of two, even if it is subnormal."""
    codes = codes.astype(jnp.uint16)
    return lax.bitcast_convert_type((codes & 8) << 12 | (codes & 7) << 9, jnp.float16).astype(jnp.float32) * 2.0**14
