"""Random matrices in every packed form, for checking a matmul kernel against its twin."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.pallas_kernels.matrix import CODES_PER_BYTE, Code, Matrix

_TYPICAL_SIZE: dict[Code, float] = {"int4": 5, "fp4": 3, "int8": 75, "fp8": 100}
"""About the root mean square of a random code's number."""


@partial(jax.jit, static_argnames=("code", "stack", "outputs", "inputs", "group_size", "zeros", "dtype"), inline=True)
def random_matrix(
    code: Code | None,
    *,
    stack: int,
    outputs: int,
    inputs: int,
    group_size: int | None = None,
    zeros: bool = False,
    dtype: DTypeLike = jnp.bfloat16,
    seed: int = 0,
) -> Matrix:
    """A stack on the default device whose products are about as large as their inputs.

    `dtype` is that of a plain matrix's values, or of a packed one's scales. Without a `group_size`, a row is one group.
    """
    value_key, scale_key, zero_key = jax.random.split(jax.random.key(seed), 3)
    if code is None:
        limit = (3 / inputs) ** 0.5
        return Matrix(values=jax.random.uniform(value_key, (stack, outputs, inputs), dtype, -limit, limit))
    values = jax.random.bits(value_key, (stack, outputs, inputs // CODES_PER_BYTE[code]), jnp.uint8)
    if code == "int8":
        values = values.astype(jnp.int8)
    if code == "fp8":
        values = jnp.where(values & 127 == 127, values - 1, values)  # Those two codes are NaN.
    shape = (stack, inputs // (group_size or inputs), outputs)
    scales = jax.random.uniform(scale_key, shape, jnp.float32, 0.5, 1.5) / (_TYPICAL_SIZE[code] * inputs**0.5)
    scales = (jnp.round(jnp.log2(scales)) + 127).astype(jnp.uint8) if code == "fp4" else scales.astype(dtype)
    lowest, highest = (0, 16) if code == "int4" else (-128, 128)
    own_zeros = jax.random.randint(zero_key, shape, lowest, highest).astype(jnp.int8) if zeros else None
    return Matrix(values=values, scales=scales, zeros=own_zeros, code=code)
