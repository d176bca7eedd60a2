"""Products with plain or packed matrices on the GPU kernel."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.matmul.gpu_plan import HEIGHTS, even_height, plan_blocks, takes
from jaxserve.pallas_kernels.matmul.matrix import Matrix, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul

_FALLBACK = XlaMatmul()


@dataclass(frozen=True, kw_only=True)
class PallasMatmul(XlaMatmul):
    """Unpacks weights inside the product. A shape that the kernel does not take goes to the XLA fallback."""

    compute_capability: int
    interpret: Any = None
    name = "pallas"

    def unsupported(self, *, dtype: Any) -> str | None:
        """Why the kernel can take no product at all with activations of this type, if that is so."""
        if self.compute_capability < 80:
            return f"The GPU matmul kernel needs sm_80 or later, not sm_{self.compute_capability}."
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"The GPU matmul kernel needs bfloat16 or float16, not {jnp.dtype(dtype).name}."
        return None

    def tile_height(self, rows_per_matrix: float) -> int:
        """The height of a grouped product's tiles, if a matrix that is used has about this many rows."""
        return next((height for height in HEIGHTS if height >= rows_per_matrix), HEIGHTS[-1])

    def __call__(
        self,
        inputs: Float[Array, "rows inputs"],
        matrix: Matrix,
        index: Int[Array, ""] | int,
        *,
        result_dtype: Any,
        num_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "rows outputs"]:
        """`inputs @ matrix[index].T`."""
        rows = len(inputs)
        if not (rows and matrix.code and self._takes(inputs, matrix, even_height(rows))):
            return _FALLBACK(inputs, matrix, index, result_dtype=result_dtype)
        height = even_height(rows)
        tiled = jnp.pad(inputs, ((0, -rows % height), (0, 0))).reshape(-1, height, inputs.shape[1])
        tiles = RowTiles(matrices=jnp.full(len(tiled), index), num_used=jnp.int32(len(tiled)))
        return self.grouped(tiled, matrix, tiles, result_dtype=result_dtype).reshape(len(tiled) * height, -1)[:rows]

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        """Multiply each used tile by its own matrix, transposed."""
        count, height, _ = inputs.shape
        if not self._takes(inputs, matrix, height):
            return _FALLBACK.grouped(inputs, matrix, tiles, result_dtype=result_dtype)
        from jaxserve.pallas_kernels.matmul.gpu import multiply_tiles  # Slow to import, and a CPU never needs it.

        return multiply_tiles(
            inputs,
            matrix,
            tiles,
            blocking=plan_blocks(matrix, tiles=count, height=height, compute_capability=self.compute_capability),
            result_dtype=jnp.dtype(result_dtype),
            tma=self.compute_capability >= 90,
            interpret=self.interpret,
        )

    def _takes(self, inputs: Array, matrix: Matrix, height: int) -> bool:
        if inputs.shape[-1] != matrix.num_inputs:
            raise ValueError(f"The matrix takes {matrix.num_inputs} inputs, and these rows have {inputs.shape[-1]}.")
        types_match = matrix.code is not None or matrix.values.dtype == inputs.dtype
        return types_match and not self.unsupported(dtype=inputs.dtype) and takes(matrix, height)
