"""Products with plain or packed matrices behind one interface, whichever kernel runs them."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.matmul_xla import XlaMatmul
from jaxserve.pallas_kernels.matrix import Matrix, RowTiles

_TWIN = XlaMatmul(on_cpu=False)


@dataclass(frozen=True, kw_only=True)
class PallasMatmul:
    """Unpacks weights inside the product. A shape that the kernel does not take goes to the XLA twin."""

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
        return next((height for height in (16, 32, 64) if height >= rows_per_matrix), 128)

    def __call__(
        self, inputs: Float[Array, "rows inputs"], matrix: Matrix, index: Int[Array, ""] | int, *, result_dtype: Any
    ) -> Float[Array, "rows outputs"]:
        """`inputs @ matrix[index].T`."""
        return _TWIN(inputs, matrix, index, result_dtype=result_dtype)

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        return _TWIN.grouped(inputs, matrix, tiles, result_dtype=result_dtype)


type MatmulKernel = XlaMatmul | PallasMatmul
