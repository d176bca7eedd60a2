"""One matrix product, spelt in whichever way XLA runs fastest on a CPU for its number of rows.

XLA repacks the right-hand matrix of a product at every call. With few rows that costs more than the arithmetic, so
the weights must not be on the right, unless the CPU multiplies them as they are. docs/performance.md has the figures.
"""

from functools import cache
from pathlib import Path

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

REDUCED_ROWS = 4
_SWAPPED_ROWS = 48
_WIDENED_ELEMENTS = 1 << 22  # Beyond this, a float32 copy of the weights falls out of the cache.


def multiply(
    inputs: Float[Array, "rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "rows outputs"]:
    """The result is float32."""
    if weight.dtype == jnp.bfloat16 and _has_bfloat16_instructions():
        return _product(inputs.astype(weight.dtype), weight)
    if len(inputs) <= REDUCED_ROWS:  # XLA fuses this into one pass over the weights.
        return (weight.astype(jnp.float32)[:, None] * inputs.astype(jnp.float32)).sum(-1).T
    if len(inputs) <= _SWAPPED_ROWS:  # The barrier keeps XLA from swapping the operands back.
        return lax.optimization_barrier(_product(weight, inputs.astype(weight.dtype))).T
    if weight.size <= _WIDENED_ELEMENTS and not _has_bfloat16_instructions():
        weight = weight.astype(jnp.float32)  # Once, instead of once for every few rows.
    return _product(inputs.astype(weight.dtype), weight)


def _product(left: Array, right: Array) -> Array:
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


@cache
def _has_bfloat16_instructions() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "bf16" in description.read_text()
