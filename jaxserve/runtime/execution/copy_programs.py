"""The programs that take entries out of the caches' arrays, which are [layers, places, ...], and put them back."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

PAGES_AT_ONCE = 16


def in_transit(array: Any, count: int) -> jax.ShapeDtypeStruct:
    """So many entries of an array, as [entries, layers, ...], in which each is contiguous."""
    layers, _, *entry = array.shape
    return jax.ShapeDtypeStruct((count, layers, *entry), array.dtype, sharding=array.sharding)


def lower_reading(arrays: Any, places: jax.ShapeDtypeStruct) -> jax.stages.Lowered:
    def read(arrays: Any, places: Int[Array, " entries"]) -> Any:
        return jax.tree.map(lambda array: _entries(array, places).get(mode="clip"), arrays)

    return jax.jit(read, out_shardings=_shardings(arrays)).lower(arrays, places)


def lower_writing(arrays: Any, places: jax.ShapeDtypeStruct) -> jax.stages.Lowered:
    """A place beyond the arrays is padding."""

    def write(arrays: Any, places: Int[Array, " entries"], contents: Any) -> Any:
        return jax.tree.map(lambda array, new: _entries(array, places).set(new, mode="drop"), arrays, contents)

    contents = jax.tree.map(lambda array: in_transit(array, *places.shape), arrays)
    return jax.jit(write, donate_argnums=0, out_shardings=_shardings(arrays)).lower(arrays, places, contents)


def _entries(array: Array, places: Array) -> Any:
    return array.at[jnp.arange(len(array)), places[:, None]]


def _shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)
