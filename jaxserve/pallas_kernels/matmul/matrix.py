"""The data that every matmul kernel reads: a stack of matrices, plain or packed, and the tiles of a grouped product.

Every quantised format is brought to one form as it is loaded:

    weight[output, input] = (code[output, input] - zero[group, output]) * scale[group, output]

where a *group* is a run of neighbouring inputs, and all groups are of one size.

    code   `values` holds                                    Without `zeros`, zero is
    int4   uint8: an even input's 0 to 15 in the low half,   8
           and the next input's in the high half
    fp4    uint8: the same, but each half is an E2M1 float   0
    nvfp4  as fp4                                            0
    int8   int8                                              0
    fp8    uint8: the bits of an E4M3 float                  0

Small floats are stored as bytes because most devices have no instructions for them, and XLA would widen a whole array.

An nvfp4 matrix has a second scale for each output. A code times its group's scale is exact in 16 bits, so the second
scale multiplies the float32 sums, and no weight is ever rounded.

An int8 or fp8 matrix without zeros may have its *activations* quantised too (W8A8), to its own code and in its own
groups. With one group, that is a scale for each token.

    product[row, output] = sum over groups of (codes[row] . codes[output]) * scale[row, group] * scale[group, output]
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

type Code = Literal["int4", "fp4", "nvfp4", "int8", "fp8"]
type Activations = Literal["static", "dynamic"]
"""Whether their scale is stored with the matrix, or found for each row and group."""

CODES_PER_BYTE: dict[Code, int] = {"int4": 2, "fp4": 2, "nvfp4": 2, "int8": 1, "fp8": 1}


class Declared(NamedTuple):
    """One of a matrix's arrays, on one device."""

    shape: tuple[int, ...]
    dtype: Any
    axes: tuple[Literal["outputs", "inputs"] | None, ...]
    """Which of the matrix's two axes each of the array's runs along."""


@dataclass(frozen=True, kw_only=True)
class MatrixForm:
    """One device's share of one matrix, however a kernel lays it out."""

    code: Code | None
    outputs: int
    inputs: int
    dtype: Any
    """Of a plain matrix's values, or of a packed one's scales."""
    groups: int = 1
    has_zeros: bool = False
    activations: Activations | None = None
    """How the checkpoint would have them quantised. A kernel's `form_in_use` says whether they are."""

    def parts(self) -> dict[str, Declared]:
        """Its arrays in the plain form, by their names in `Matrix`."""
        if self.code is None:
            return {"values": Declared((self.outputs, self.inputs), self.dtype, ("outputs", "inputs"))}
        columns = self.inputs // CODES_PER_BYTE[self.code]
        code_dtype = jnp.int8 if self.code == "int8" else jnp.uint8
        scales = Declared((self.groups, self.outputs), self.dtype, ("inputs", "outputs"))
        parts = {"values": Declared((self.outputs, columns), code_dtype, ("outputs", "inputs")), "scales": scales}
        if self.has_zeros:
            parts["zeros"] = scales._replace(dtype=jnp.int8)
        if self.code == "nvfp4":
            parts["output_scales"] = Declared((1, self.outputs), jnp.float32, (None, "outputs"))
        if self.activations == "static":
            parts["input_scale"] = Declared((), jnp.float32, ())
        return parts


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Matrix:
    """A kernel takes the whole stack and an index, so that no slice of it is copied.

    These shapes are the *plain form*. A kernel may declare a layout of its own for the same arrays.
    """

    values: Shaped[Array, "stack outputs columns"]
    scales: Shaped[Array, "stack groups outputs"] | None = None
    """Floats of 16 or 32 bits. Else uint8: for fp4, 2 ** (scale - 127), and for nvfp4, the bits of an E4M3 float."""
    zeros: Int[Array, "stack groups outputs"] | None = None
    """int8. Only int4 and int8 may have them."""
    output_scales: Float[Array, "stack 1 outputs"] | None = None
    """float32, and only for nvfp4. The checkpoint has one for each module, and a matrix may fuse several modules."""
    input_scale: Float[Array, " stack"] | None = None
    """float32. What a 1 stands for in static activations. Where it is 0, for want of calibration, they are dynamic."""
    code: Code | None = field(default=None, metadata={"static": True})
    """None for plain floats, which have no scales."""
    activations: Activations | None = field(default=None, metadata={"static": True})
    """If this is set, a product quantises its inputs with `quantise_activations`."""
    unpadded_outputs: int | None = field(default=None, metadata={"static": True})
    """For a layout whose shapes do not show it."""

    @property
    def num_inputs(self) -> int:
        return self.values.shape[-1] * (CODES_PER_BYTE[self.code] if self.code else 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RowTiles:
    """Cuts a product's rows into tiles of equal height, each with a matrix of its own."""

    matrices: Int[Array, " tiles"]
    """Each tile's index in the stack. It is valid even in a tile that is not used."""
    num_used: Int[Array, ""]
    """Later tiles cost nothing, and their results may be anything, NaN included."""
