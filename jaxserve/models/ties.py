"""Keeps a sharded model equal to some checkpoint while it is trained.

Devices may hold copies of one KV head, and padding. Each copy gets the sum of all the copies' gradients, and padding
gets none, so an optimiser that treats every element alike leaves the copies equal and the padding at zero.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array

from jaxserve.models.layers.linear import Matrices
from jaxserve.models.sharding import TENSOR, own_row
from jaxserve.models.weights import Source, Vector, find_modules


def tie_gradients(block: nnx.Module) -> None:
    """Runs on each device."""
    for vector in find_modules(block, Vector):
        _adjust_gradient(vector.stack, partial(_sum_copies, vector.source))
    for matrices in find_modules(block, Matrices):
        if matrices.scheme is None:
            _adjust_gradient(matrices.values, partial(_sum_copies, matrices.source))
            _adjust_gradient(matrices.values, partial(_clear_padding, matrices.columns.held))


def _adjust_gradient(weight: nnx.Param[Any], adjust: Callable[[Array], Array]) -> None:
    identity = jax.custom_vjp(lambda array: array)
    identity.defvjp(lambda array: (array, None), lambda _, gradient: (adjust(gradient),))
    weight.set_value(identity(weight.get_value()))


def _sum_copies(source: Source, gradient: Array) -> Array:
    stack = (slice(None),) * len(source.scope.stack_shape)
    for part, end in zip(source.parts, accumulate(part.rows.shape[1] for part in source.parts), strict=True):
        distinct, places = np.unique(part.rows, return_inverse=True)
        if (distinct >= 0).sum() < (part.rows >= 0).sum():
            region, own = (*stack, slice(end - part.rows.shape[1], end)), (*stack, own_row(places))
            shape = (*gradient.shape[: len(stack)], len(distinct), *gradient.shape[len(stack) + 1 :])
            sums = lax.psum(jnp.zeros(shape, gradient.dtype).at[own].add(gradient[region]), TENSOR)
            gradient = gradient.at[region].set(sums[own])
    return gradient


def _clear_padding(columns: np.ndarray, gradient: Array) -> Array:
    """Rows of padding need no care: they lead only to columns of padding, which are zero."""
    return jnp.where(own_row(columns >= 0), gradient, 0) if (columns < 0).any() else gradient
