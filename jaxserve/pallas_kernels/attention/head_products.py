"""Multiplies each head of each token by a small matrix of its own, as latent attention does on either side."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

type HeadStack = Float[Array, "entries slots #heads rows columns"]
"""Each token takes the matrices of one slot. If a slot has only one, all heads share it."""


def multiply_heads(
    inputs: Float[Array, "tokens heads inputs"],
    stack: HeadStack,
    entry: Int[Array, ""] | int,
    slots: Int[Array, " tokens"],
    *,
    rows: range,
    transposed: bool,
) -> Float[Array, "tokens heads outputs"]:
    """`inputs @ matrix[rows]`, or its transpose, in float32. A token whose slot is -1 gets zeros.

    Every token meets every slot, and the others are masked on whichever side of the product is narrower.
    """
    matrices = lax.dynamic_index_in_dim(stack, entry, keepdims=False, allow_negative_indices=False)
    matrices = matrices[:, :, rows.start : rows.stop].astype(inputs.dtype)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    num_slots, _, num_inputs, num_outputs = matrices.shape
    is_own = (slots[:, None] == jnp.arange(num_slots))[..., None, None]
    if num_inputs < num_outputs:
        own_inputs = jnp.where(is_own, inputs[:, None], 0)
        return jnp.einsum("tshi,shio->tho", own_inputs, matrices, preferred_element_type=jnp.float32)
    outputs = jnp.einsum("thi,shio->tsho", inputs, matrices, preferred_element_type=jnp.float32)
    return jnp.where(is_own, outputs, 0).sum(1)
