"""Sums of [outputs, rows] in registers, and the vectors that scale them. Both instructions lay them out alike."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Shaped

SUMS = plgpu.Layout.WGMMA
"""The layout of sums, and of weights on their way to being a left operand."""


def sum_dtype(operand_dtype: Any) -> Any:
    return jnp.int32 if operand_dtype == jnp.int8 else jnp.float32


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, dtype), SUMS)


def per_output(ref: Any) -> Shaped[Array, " outputs"]:
    return plgpu.load(ref, layout=SUMS.reduce(1), optimized=False)


def per_row(ref: Any) -> Float[Array, " rows"]:
    return plgpu.load(ref, layout=SUMS.reduce(0), optimized=False)


def widen(column: Shaped[Array, " outputs"], width: int) -> Shaped[Array, "outputs width"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(column, (len(column), width), (0,)), SUMS)


def scaled(sums: Shaped[Array, "outputs rows"], of_outputs: Array, of_rows: Array | None) -> Array:
    sums = sums.astype(jnp.float32) * widen(of_outputs.astype(jnp.float32), sums.shape[1])
    if of_rows is None:
        return sums
    return sums * plgpu.layout_cast(lax.broadcast_in_dim(of_rows, sums.shape, (1,)), SUMS)


def store(ref: Any, sums: Float[Array, "outputs rows"]) -> None:
    """Write registers straight to global memory, transposed."""
    sums = plgpu.layout_cast(sums.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
    if hasattr(plgpu, "store"):  # From jax 0.12, which refuses the plain assignment.
        plgpu.store(ref.transpose((1, 0)), sums, optimized=False)
    else:
        ref.transpose((1, 0))[...] = sums
