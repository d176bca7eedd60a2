"""Products with plain or packed matrices on the GPU kernel."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.matmul.gpu_plan import (
    HEIGHTS,
    Planner,
    fits_tiles,
    fits_wgmma,
    is_tile_height,
    weight_bits,
)
from jaxserve.pallas_kernels.matmul.gpu_tiles import Tiles, tiles_for
from jaxserve.pallas_kernels.matmul.matrix import Matrix, MatrixForm, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul

_FALLBACK = XlaMatmul()
_FIRST = 80
_FIRST_WITH_FP8 = 89


@dataclass(frozen=True, kw_only=True)
class PallasMatmul(XlaMatmul):
    """Unpacks weights inside the product. A shape that the kernel does not take goes to the XLA fallback."""

    compute_capability: int
    dense: bool = False
    """Whether it takes plain, dense products too. The library's may be faster, but their bits follow the batch."""
    wgmma: bool = True
    """Whether it may use that instruction, which only sm_90 has."""
    w8a8: bool = True
    """Whether it may quantise activations, if the checkpoint asks for that and the card has the arithmetic."""
    tiles: Tiles | None = None
    """In place of the architecture's own."""
    interpret: Any = None

    @property
    def name(self) -> str:  # type: ignore[override]
        return "pallas" if self.wgmma or self.w8a8 else "pallas-mma"

    def plainer(self) -> "PallasMatmul | None":
        """The kernel to try if this one fails its check: `mma` only, and 16-bit activations."""
        return replace(self, wgmma=False, w8a8=False) if self.wgmma or self.w8a8 else None

    def unsupported(self, *, dtype: Any) -> str | None:
        """Why the kernel can take no product at all with activations of this type, if that is so."""
        if self.compute_capability < _FIRST:
            return f"The GPU matmul kernel needs sm_{_FIRST} or later, not sm_{self.compute_capability}."
        if dtype not in (jnp.bfloat16, jnp.float16):
            return f"The GPU matmul kernel needs bfloat16 or float16, not {jnp.dtype(dtype).name}."
        return None

    def form_in_use(self, form: MatrixForm) -> MatrixForm:
        has_arithmetic = self.compute_capability >= (_FIRST_WITH_FP8 if form.code == "fp8" else _FIRST)
        return form if self.w8a8 and has_arithmetic and fits_tiles(form) else super().form_in_use(form)

    def takes(self, form: MatrixForm, *, is_grouped: bool) -> bool:
        """Whether products with a matrix in this form are the kernel's. It never depends on their rows."""
        is_wanted = is_grouped or self.dense or form.code is not None
        return is_wanted and fits_tiles(form) and form == self.form_in_use(form)

    def planner(self, form: MatrixForm, *, is_grouped: bool) -> Planner:
        wgmma = self.wgmma and self.compute_capability == 90 and fits_wgmma(form)
        tiles = self.tiles or tiles_for(self.compute_capability, wgmma=wgmma, bits=weight_bits(form))
        return Planner(
            form=form, is_grouped=is_grouped, wgmma=wgmma, compute_capability=self.compute_capability, tiles=tiles
        )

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
        planner = self._planner_if_taken(inputs, matrix, is_grouped=False)
        if planner is None or rows == 0:
            return _FALLBACK(inputs, matrix, index, result_dtype=result_dtype)
        height = planner.even_height(rows)
        tiled = jnp.pad(inputs, ((0, -rows % height), (0, 0))).reshape(-1, height, inputs.shape[1])
        tiles = RowTiles(matrices=jnp.full(len(tiled), index), num_used=jnp.int32(len(tiled)))
        results = self._multiply(tiled, matrix, tiles, planner, result_dtype)
        return results.reshape(len(tiled) * height, -1)[:rows]

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        """Multiply each used tile by its own matrix, transposed."""
        planner = self._planner_if_taken(inputs, matrix, is_grouped=True)
        if planner is None or not is_tile_height(inputs.shape[1]):
            return _FALLBACK.grouped(inputs, matrix, tiles, result_dtype=result_dtype)
        return self._multiply(inputs, matrix, tiles, planner, result_dtype)

    def _multiply(self, inputs: Array, matrix: Matrix, tiles: RowTiles, planner: Planner, result_dtype: Any) -> Array:
        from jaxserve.pallas_kernels.matmul.gpu import multiply_tiles  # Slow to import, and a CPU never needs it.

        return multiply_tiles(
            inputs,
            matrix,
            tiles,
            form=planner.form,
            blocking=planner.blocking(*inputs.shape[:2]),
            result_dtype=jnp.dtype(result_dtype),
            tma=self.compute_capability >= 90,
            interpret=self.interpret,
        )

    def _planner_if_taken(self, inputs: Array, matrix: Matrix, *, is_grouped: bool) -> Planner | None:
        if inputs.shape[-1] != matrix.num_inputs:
            raise ValueError(f"The matrix takes {matrix.num_inputs} inputs, and these rows have {inputs.shape[-1]}.")
        form = form_of(matrix)
        types_match = matrix.code is not None or matrix.values.dtype == inputs.dtype
        rows_fit_32_bits = len(matrix.values) * form.outputs < 2**31
        if self.unsupported(dtype=inputs.dtype) or not (types_match and rows_fit_32_bits):
            return None
        return self.planner(form, is_grouped=is_grouped) if self.takes(form, is_grouped=is_grouped) else None


def form_of(matrix: Matrix) -> MatrixForm:
    return MatrixForm(
        code=matrix.code,
        outputs=matrix.values.shape[1],
        inputs=matrix.num_inputs,
        dtype=matrix.values.dtype if matrix.scales is None else matrix.scales.dtype,
        groups=1 if matrix.scales is None else matrix.scales.shape[1],
        has_zeros=matrix.zeros is not None,
        activations=matrix.activations,
    )
