"""Turns packed codes into 16-bit floats in the registers where they were loaded, two at a time.

A shift and a mask take one code from each half of a 32-bit word, which gives every fourth input (or every second, for
bytes). Nothing puts those back in order: `shuffle_inputs` gives the activations the same order instead.

    word     7 6 5 4 | 3 2 1 0      inputs, 4 bits each
    part 0         4 |       0
    part 1         5 |       1      and so on
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float, Shaped

from jaxserve.pallas_kernels.matmul.gpu_sums import SUMS, widen
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, Code

PIECE = 32
"""The inputs that are unpacked together. They are in one group, or in two of nvfp4's."""
WORDS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,))), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1
)
"""`SUMS`, with a word in place of each pair of floats."""

_EXPONENT_AND_MANTISSA_BITS = {"fp4": (2, 1), "nvfp4": (2, 1), "fp8": (4, 3)}


def shuffle_inputs(inputs: Float[Array, "... inputs"], code: Code) -> Float[Array, "... inputs"]:
    """Put activations in the order in which `Unpacker` gives weights."""
    parts = 2 * CODES_PER_BYTE[code]
    return inputs.reshape(*inputs.shape[:-1], -1, PIECE // parts, parts).swapaxes(-1, -2).reshape(inputs.shape)


def integer_base(code: Code | None, dtype: DTypeLike) -> np.uint32:
    """Two floats whose mantissas count in ones: 128 in bfloat16, or 1,024 in float16, where int8's sign flips too."""
    return _twice(0x4300 if dtype == jnp.bfloat16 else 0x6480 if code == "int8" else 0x6400)


def view(array: Array, layout: Any, new_dtype: DTypeLike, new_layout: Any) -> Array:
    """`array.view(new_dtype)`, which Pallas lacks. Both layouts must keep each byte in the same register."""
    shape = len(array), array.shape[1] * array.dtype.itemsize // jnp.dtype(new_dtype).itemsize

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(new_dtype), new_layout))
    def view_registers(_: Any, old: Any) -> Any:
        new = mgpu.FragmentedArray.splat(
            mgpu.c(0, mgpu.utils.dtype_to_ir_type(new_dtype)),
            shape,
            new_layout.to_mgpu(),
            is_signed=mgpu.utils.is_signed(new_dtype),
        )
        for place, register in enumerate(old.registers.flat):
            new.registers.flat[place] = mgpu.utils.bitcast(register, new.registers.flat[place].type)
        return new

    return view_registers(array)


@dataclass(frozen=True)
class Unpacker:
    code: Code
    dtype: Any
    """bfloat16 or float16."""
    base: Array
    """`integer_base`, read from memory. An instruction holds one constant, so a second would split it in two."""

    def __call__(
        self, codes: Shaped[Array, "outputs columns"], scales: list[Array], zeros: list[Array], layout: Any
    ) -> Float[Array, "outputs inputs"]:
        """From the layout of `mma`'s left operand to `layout`. Only the product with a scale rounds.

        Each list has a vector for each of some equal spans of the inputs, or is empty.
        """
        words = view(codes, plgpu.Layout.MMA_LHS(codes.dtype), jnp.uint32, WORDS)
        step = PIECE // 4 // CODES_PER_BYTE[self.code]
        pieces = [self._piece(words[:, start : start + step]) for start in range(0, words.shape[1], step)]
        numbers = jnp.concatenate(pieces, axis=1)

        def spread(vectors: Iterable[Array], count: int) -> Array:
            return jnp.concatenate([widen(vector, numbers.shape[1] // count) for vector in vectors], axis=1)

        if self.code in _EXPONENT_AND_MANTISSA_BITS:
            if self.code != "fp8" or not scales:
                numbers *= self._exponent_correction(self.code)
        elif zeros:
            numbers -= spread(map(self._offset, zeros), len(zeros))
        elif usual_offset := self._integer_excess + (8 if self.code == "int4" else 0):
            numbers -= usual_offset
        if self.code == "nvfp4":
            numbers *= jnp.concatenate([self._factors_of_piece(*pair) for pair in batched(scales, 2)], axis=1)
        elif scales:
            numbers *= spread(map(self._factor, scales), len(scales))
        return view(numbers, SUMS, self.dtype, layout)

    def _factor(self, stored_scale: Array) -> Array:
        if self.code == "fp8":  # One product then both scales a code and corrects its exponent.
            return (stored_scale.astype(jnp.float32) * self._exponent_correction("fp8")).astype(self.dtype)
        if self.code == "fp4":
            return lax.bitcast_convert_type(stored_scale.astype(jnp.uint32) << 23, jnp.float32).astype(self.dtype)
        return stored_scale.astype(self.dtype)

    def _factors_of_piece(self, first: Array, second: Array) -> Float[Array, "outputs piece"]:
        """From two E4M3 scales. Of each part's 8 columns, the first 4 are in the first group."""
        columns = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (len(first), 8), 1), SUMS)
        bits = jnp.where(columns < 4, widen(first.astype(jnp.uint16), 8), widen(second.astype(jnp.uint16), 8))
        small = lax.bitcast_convert_type(bits << jnp.finfo(self.dtype).nmant - 3, self.dtype)
        return jnp.concatenate([small * self._exponent_correction("fp8")] * (PIECE // 8), axis=1)

    def _offset(self, zero: Array) -> Array:
        return (zero.astype(jnp.int32) + self._integer_excess).astype(jnp.float32).astype(self.dtype)

    def _piece(self, words: Array) -> Array:
        lows = range(0, 16, 8 // CODES_PER_BYTE[self.code])
        if self.code in _EXPONENT_AND_MANTISSA_BITS:
            return jnp.concatenate([self._small_floats(words, low) for low in lows], axis=1)
        return jnp.concatenate([self._integers(words >> low) for low in lows], axis=1)

    @property
    def _integer_excess(self) -> int:
        """How much larger than the codes `_integers` are."""
        if self.dtype == jnp.float16:
            return 1024 if self.code == "int4" else 1024 + 128
        return 128 if self.code == "int4" else 0

    def _integers(self, words: Array) -> Array:
        if self.code == "int4":
            return self._floats(words & _twice(0x0F) ^ self.base)
        if self.dtype == jnp.float16:
            return self._floats(words & _twice(0xFF) ^ self.base)
        # bfloat16's mantissa has room for seven bits. The eighth, worth -128, turns a second 128 into 256.
        return self._floats(words & _twice(0x7F) ^ self.base) - self._floats(words & _twice(0x80) ^ self.base)

    def _exponent_correction(self, code: Code) -> float:
        """How many times smaller than the codes' numbers `_small_floats` are."""
        exponent_bits, _ = _EXPONENT_AND_MANTISSA_BITS[code]
        return 2.0 ** (jnp.finfo(self.dtype).maxexp - 2 ** (exponent_bits - 1))

    def _small_floats(self, words: Array, low: int) -> Array:
        """Move the fields of the codes at bit `low` into a wider float's. A subnormal code gives a subnormal."""
        exponent_bits, mantissa_bits = _EXPONENT_AND_MANTISSA_BITS[self.code]
        size_bits, new_low = exponent_bits + mantissa_bits, jnp.finfo(self.dtype).nmant - mantissa_bits
        signs = words << 15 - size_bits - low
        sizes = words << new_low - low if new_low >= low else words >> low - new_low
        return self._floats(signs & _twice(0x8000) | sizes & _twice(2**size_bits - 1 << new_low))

    def _floats(self, words: Array) -> Array:
        return view(words, WORDS, self.dtype, SUMS)


def _twice(half: int) -> np.uint32:
    return np.uint32(half << 16 | half)
