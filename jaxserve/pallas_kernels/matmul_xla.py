"""Products with plain or packed matrices in XLA: the CPU's path, and the twin of the GPU kernel."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels import matmul_cpu
from jaxserve.pallas_kernels.matrix import Matrix, RowTiles


@dataclass(frozen=True, kw_only=True)
class XlaMatmul:
    on_cpu: bool
    name = "xla"

    def tile_height(self, rows_per_matrix: float) -> int:
        """The height of a grouped product's tiles, if a matrix that is used has about this many rows."""
        heights = (1, 4, 16, 48, 128) if self.on_cpu else (16, 64, 256)
        return next((height for height in heights if height >= rows_per_matrix), heights[-1])

    def __call__(
        self, inputs: Float[Array, "rows inputs"], matrix: Matrix, index: Int[Array, ""] | int, *, result_dtype: Any
    ) -> Float[Array, "rows outputs"]:
        """`inputs @ matrix[index].T`. On a GPU, the product is taken in the type of `inputs`."""
        one = jax.tree.map(
            lambda part: lax.dynamic_index_in_dim(part, index, 0, False, allow_negative_indices=False), matrix
        )
        weight = unpack(one) if one.code else one.values
        if self.on_cpu:
            return matmul_cpu.multiply(inputs, weight).astype(result_dtype)
        precision = lax.Precision.HIGHEST if inputs.dtype == jnp.float32 else None
        return lax.dot_general(inputs, weight.astype(inputs.dtype), (((1,), (1,)), ((), ())), precision, result_dtype)

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        def multiply(tile: Array, results: Array) -> Array:
            return results.at[tile].set(self(inputs[tile], matrix, tiles.matrices[tile], result_dtype=result_dtype))

        results = jnp.zeros((*inputs.shape[:2], matrix.values.shape[1]), result_dtype)
        return lax.fori_loop(0, tiles.num_used, multiply, results)


def unpack(matrix: Matrix) -> Float[Array, "outputs inputs"]:
    """One matrix of a stack, in float32."""
    assert matrix.scales is not None
    codes, scales = matrix.values, matrix.scales.T[..., None]
    if matrix.code in ("int4", "fp4"):
        codes = jnp.stack([codes & 15, codes >> 4], axis=-1)
    codes = codes.reshape(*scales.shape[:2], -1)
    if matrix.code == "fp4":
        numbers = _small_float(codes, 4, mantissa=1, bias=1)
        scales = lax.bitcast_convert_type(scales.astype(jnp.uint32) << 23, jnp.float32)
    elif matrix.code == "fp8":
        numbers = _small_float(codes, 8, mantissa=3, bias=7)
    else:
        usual_zero = 8 if matrix.code == "int4" else 0
        numbers = codes.astype(jnp.float32) - (usual_zero if matrix.zeros is None else matrix.zeros.T[..., None])
    return (numbers * scales.astype(jnp.float32)).reshape(len(codes), -1)


def _small_float(codes: Array, bits: int, *, mantissa: int, bias: int) -> Array:
    codes = codes.astype(jnp.int32)
    size = codes & (1 << bits - 1) - 1
    normal = lax.bitcast_convert_type((size << 23 - mantissa) + (127 - bias << 23), jnp.float32)
    number = jnp.where(size >> mantissa == 0, size.astype(jnp.float32) * 2.0 ** (1 - bias - mantissa), normal)
    return jnp.where(codes == size, number, -number)
