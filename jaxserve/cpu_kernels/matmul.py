"""Products with matrices that are laid out for the CPU kernel, in *panels* of 16 outputs.

A panel is read in a straight line, a *step* at a time. A step holds a *run* of neighbouring inputs for each output:

    values[panel, step]    | output 0: inputs 0 1 | output 1: inputs 0 1 | ... | output 15: inputs 0 1 |
    scales[panel, group]   | output 0 | output 1 | ... | output 15 |     and likewise zeros and output_scales

A run fills 32 bits, except in float16, which processors widen a whole vector at a time. Zeros pad the outputs to sets
of four panels, and groups to whole turns of the kernel's loop. A panel of bfloat16 or FP8 ends with one more step, for
the units that src/matmul_formats.h explains. Only the library that packed a matrix can read it.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, Declared, Matrix, MatrixForm, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.pallas_kernels.rowwise_xla import Activation

PANEL = 16
_PANELS_AT_ONCE = 4
_RUN_BYTES = {"float32": 4, "bfloat16": 4, "float16": 2, "fp8": 4, "int8": 4, "int4": 4, "fp4": 4, "nvfp4": 4}
_WITH_UNITS = "bfloat16", "fp8"
_INPUTS_AT_ONCE = {"bfloat16": 32, "nvfp4": 16}  # One of AMX's tiles, and one group. The others take 8.


@dataclass(frozen=True, kw_only=True)
class NativeMatmul(XlaMatmul):
    library: Library
    is_precise: bool = False
    """Integer weights meet activations of 30 bits, as a float32 model needs, and not of 15."""
    name = "native"
    keeps_plain_form = False

    def declare(self, form: MatrixForm) -> dict[str, Declared]:
        panels = _PANELS_AT_ONCE * -(-form.outputs // (_PANELS_AT_ONCE * PANEL))
        declared = form.parts()
        for part, plain in declared.items():
            if part == "values":
                steps = form.groups * _steps_per_group(form) + (_kind(form) in _WITH_UNITS)
                shape = panels, steps, PANEL * _run_elements(form)
                declared[part] = Declared(shape, plain.dtype, ("outputs", "inputs", None))
            elif part != "input_scale":
                shape = panels, plain.shape[0], PANEL
                declared[part] = Declared(shape, plain.dtype, ("outputs", plain.axes[0], None))
        return declared

    def pack(self, form: MatrixForm, part: str, plain: np.ndarray, packed: np.ndarray) -> None:
        """Fills `packed`, which holds zeros. Both have the same leading axes."""
        if part == "input_scale":
            packed[...] = plain
            return
        for entry in np.ndindex(plain.shape[:-2]):
            if part == "values":
                runs = _in_runs(form, plain[entry])
                _cut_into_panels(runs, packed[entry].view(runs.dtype)[:, : runs.shape[1]])
                if _kind(form) in _WITH_UNITS:
                    self.library.finish_panels(packed[entry], groups=form.groups, is_fp8=form.code == "fp8")
            else:
                _cut_into_panels(plain[entry].T, packed[entry])

    def take_rows(self, matrix: Matrix, rows: Int[Array, " rows"], inputs: int) -> Float[Array, "rows inputs"]:
        return self.library.call(
            "take_rows", jax.ShapeDtypeStruct((len(rows), inputs), jnp.float32), matrix.values, rows
        )

    def tile_height(self, rows_per_matrix: float) -> int:
        """The kernel takes neighbouring rows of one matrix together by itself, so no padding is needed."""
        return 1

    def __call__(
        self,
        inputs: Float[Array, "rows inputs"],
        matrix: Matrix,
        index: Int[Array, " *rows"] | int,
        *,
        result_dtype: Any,
        num_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "rows outputs"]:
        return self.biased(inputs, matrix, index, jnp.zeros(0), None, num_rows=num_rows).astype(result_dtype)

    def biased(
        self,
        inputs: Float[Array, "rows inputs"],
        matrix: Matrix,
        index: Int[Array, " *rows"] | int,
        bias: Float[Array, " outputs"],
        activation: Activation | None,
        *,
        result_dtype: Any = jnp.float32,
        num_rows: Int[Array, ""] | None = None,
    ) -> Float[Array, "rows outputs"]:
        """The product is never rounded to `result_dtype`. An empty bias adds nothing."""
        assert matrix.unpadded_outputs
        absent = jnp.zeros(0)
        scales, group_scales = matrix.scales, None
        if matrix.code == "nvfp4":
            scales, group_scales = matrix.output_scales, matrix.scales
            inputs = _in_whole_groups(inputs, matrix)
        groups = 1 if scales is None else scales.shape[-2]
        return self.library.call(
            "matmul",
            jax.ShapeDtypeStruct((len(inputs), matrix.unpadded_outputs), jnp.float32),
            inputs.astype(jnp.float32),
            jnp.asarray(index, jnp.int32),
            jnp.int32(len(inputs) if num_rows is None else num_rows),
            matrix.values,
            *(absent if part is None else part for part in (scales, matrix.zeros, group_scales)),
            bias,
            activation=activation or "",
            code=matrix.code or matrix.values.dtype.name,
            group_size=inputs.shape[1] // groups,
            is_precise=int(self.is_precise),
        )

    def grouped(
        self, inputs: Float[Array, "tiles height inputs"], matrix: Matrix, tiles: RowTiles, *, result_dtype: Any
    ) -> Float[Array, "tiles height outputs"]:
        count, height, size = inputs.shape
        indices = jnp.repeat(tiles.matrices, height)
        rows = inputs.reshape(-1, size)
        outputs = self(rows, matrix, indices, result_dtype=result_dtype, num_rows=tiles.num_used * height)
        return outputs.reshape(count, height, -1)


def _in_whole_groups(inputs: Float[Array, "rows inputs"], matrix: Matrix) -> Float[Array, "rows padded"]:
    """Sharing NVFP4 between devices may cut its groups short. `pack` pads them, and this pads the inputs alike."""
    assert matrix.scales is not None
    groups = inputs.reshape(len(inputs), matrix.scales.shape[-2], -1)
    padding = _INPUTS_AT_ONCE["nvfp4"] - groups.shape[-1]
    return jnp.pad(groups, ((0, 0), (0, 0), (0, padding))).reshape(len(inputs), -1) if padding else inputs


def _kind(form: MatrixForm) -> str:
    return form.code or jnp.dtype(form.dtype).name


def _run_elements(form: MatrixForm) -> int:
    return _RUN_BYTES[_kind(form)] // jnp.dtype(form.parts()["values"].dtype).itemsize


def _steps_per_group(form: MatrixForm) -> int:
    inputs = form.inputs // form.groups
    inputs += -inputs % _INPUTS_AT_ONCE.get(_kind(form), 8)
    return inputs // (CODES_PER_BYTE[form.code] if form.code else 1) // _run_elements(form)


def _in_runs(form: MatrixForm, values: np.ndarray) -> np.ndarray:
    """[outputs, steps], with each run as one element."""
    by_group = values.reshape(form.outputs, form.groups, -1)
    padding = _steps_per_group(form) * _run_elements(form) - by_group.shape[-1]
    if padding:
        by_group = np.pad(by_group, ((0, 0), (0, 0), (0, padding)))
    return np.ascontiguousarray(by_group).reshape(form.outputs, -1).view(f"u{_RUN_BYTES[_kind(form)]}")


def _cut_into_panels(rows: np.ndarray, panels: np.ndarray) -> None:
    """From [outputs, columns] to [panels, columns, PANEL]."""
    whole, rest = divmod(len(rows), PANEL)
    panels[:whole] = rows[: whole * PANEL].reshape(whole, PANEL, rows.shape[1]).swapaxes(1, 2)
    panels[whole : whole + 1, :, :rest] = rows[whole * PANEL :].T
