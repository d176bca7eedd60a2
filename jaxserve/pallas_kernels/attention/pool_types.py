"""What a pool's elements are: floats, or bytes that hold the bits of E4M3 floats, with no scale.

The bytes are not typed as float8 because XLA would then widen the whole pool on a device without 8-bit floats.
Both conversions are spelt out in bits, so that every device rounds alike.

    E4M3       s eeee mmm               exponent bias 7, no infinity, NaN where all of e and m are set
    float16    s 0eeee mmm0000000       exponent bias 15: the same number over 256, subnormals included
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FP8 = jnp.dtype(jnp.uint8)
FP8_MAX = 448.0
FP8_NAN = 0x7F


def to_pool(values: Float[Array, "..."], pool_dtype: DTypeLike) -> Array:
    """Keys or values as a pool stores them. FP8 rounds to nearest even and saturates, and infinity becomes NaN."""
    if jnp.dtype(pool_dtype) != FP8:
        return values.astype(pool_dtype)
    values = values.astype(jnp.float32)
    magnitudes = jnp.minimum(jnp.abs(values), FP8_MAX)
    rounded = lax.reduce_precision(magnitudes, exponent_bits=8, mantissa_bits=3)
    normal = (lax.bitcast_convert_type(rounded, jnp.int32) >> 20) - ((127 - 7) << 3)
    subnormal = jnp.rint(magnitudes * 2**9).astype(jnp.int32)
    bits = jnp.where(magnitudes < 2**-6, subnormal, normal) | jnp.where(jnp.signbit(values), 0x80, 0)
    return jnp.where(jnp.isfinite(values), bits, FP8_NAN).astype(FP8)


def from_pool(stored: Array, dtype: DTypeLike = jnp.float32) -> Float[Array, "..."]:
    """A pool's elements, or FP8 weights, as floats. FP8 widens exactly, and NaN stays NaN. Kernels can call this."""
    if stored.dtype != FP8:
        return stored.astype(dtype)
    # The sign is extended, so the shift leaves it in the top two bits, and the mask clears the second.
    bits = (lax.bitcast_convert_type(stored, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    # Only NaN's seven ones carry into that bit, which makes the exponent all ones.
    bits |= (bits + 0x80) & 0x4000
    return lax.bitcast_convert_type(bits, jnp.float16).astype(dtype) * 256
