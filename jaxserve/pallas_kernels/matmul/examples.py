"""Random matrices in every packed form, for checking a matmul kernel against its fallback."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.pallas_kernels.attention.pool_types import FP8, to_pool
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, Activations, Code, Matrix, MatrixForm

_TYPICAL_SIZE: dict[Code, float] = {"int4": 5, "fp4": 3, "nvfp4": 3, "int8": 75, "fp8": 100}
"""About the root mean square of a random code's number."""
_STATIC = "code", "stack", "outputs", "inputs", "group_size", "zeros", "activations", "dtype"


@partial(jax.jit, static_argnames=_STATIC, inline=True)
def random_matrix(
    code: Code | None,
    *,
    stack: int,
    outputs: int,
    inputs: int,
    group_size: int | None = None,
    zeros: bool = False,
    activations: Activations | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    seed: int = 0,
) -> Matrix:
    """A stack on the default device whose products are about as large as their inputs.

    `dtype` is that of a plain matrix's values, or of a packed one's scales. Without a `group_size`, a row is one group.
    A static scale suits inputs of a standard normal distribution, of which it lets a few saturate.
    """
    if code is None:
        return Matrix(values=((_uniform((stack, outputs, inputs), seed) - 0.5) * (12 / inputs) ** 0.5).astype(dtype))
    values = (256 * _uniform((stack, outputs, inputs // CODES_PER_BYTE[code]), seed)).astype(jnp.uint8)
    if code == "int8":
        values = values.view(jnp.int8)
    if code == "fp8":
        values = jnp.where(values & 127 == 127, values - 1, values)  # Those two codes are NaN.
    shape = (stack, inputs // (group_size or inputs), outputs)
    scales = (_uniform(shape, seed + 1) + 0.5) / (_TYPICAL_SIZE[code] * inputs**0.5)
    output_scales = None
    if code == "fp4":
        scales = (jnp.round(jnp.log2(scales)) + 127).astype(jnp.uint8)
    elif code == "nvfp4":
        output_scales = 2 ** (-8 * _uniform((stack, 1, outputs), seed + 3)) / (_TYPICAL_SIZE[code] * inputs**0.5)
        scales = to_pool(scales / output_scales, FP8)
    else:
        scales = scales.astype(dtype)
    lowest, count = (0, 16) if code == "int4" else (-128, 256)
    own_zeros = (jnp.floor(count * _uniform(shape, seed + 2)) + lowest).astype(jnp.int8) if zeros else None
    input_scale = (2 + 2 * _uniform((stack,), seed + 4)) / (128 if code == "int8" else 448)
    return Matrix(
        values=values,
        scales=scales,
        zeros=own_zeros,
        output_scales=output_scales,
        input_scale=input_scale if activations == "static" else None,
        code=code,
        activations=activations,
    )


def random_stack(form: MatrixForm, stack: int) -> Matrix:
    sizes = {"outputs": form.outputs, "inputs": form.inputs, "group_size": form.inputs // form.groups}
    return random_matrix(
        form.code, stack=stack, zeros=form.has_zeros, activations=form.activations, dtype=form.dtype, **sizes
    )


def _uniform(shape: tuple[int, ...], seed: int) -> jax.Array:
    """Hashes each element's place. Unlike `jax.random`, this compiles at once and needs no temporaries."""
    bits = jnp.uint32(seed)
    for axis in range(len(shape)):
        bits = bits * jnp.uint32(0x9E3779B1) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis) + 1
        bits = (bits ^ bits >> 15) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return (bits >> 8).astype(jnp.float32) / 2**24
