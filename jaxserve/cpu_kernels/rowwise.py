"""The small operations between matmuls, with bits that do not depend on the number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.rowwise_xla import Activation, Gate, Rotation, XlaRowwise


@dataclass(frozen=True, kw_only=True)
class NativeRowwise(XlaRowwise):
    library: Library

    def norm(self, inputs: Array, scale: Array, *, epsilon: float, subtracts_mean: bool = False) -> Array:
        return self._norm(inputs, None, scale, None, epsilon=float(epsilon), subtracts_mean=int(subtracts_mean))

    def layer_norm(
        self, inputs: Array, scale: Array, bias: Array, *, epsilon: float, residual: Array | None = None
    ) -> Array:
        return self._norm(inputs, residual, scale, bias, epsilon=float(epsilon), subtracts_mean=1)

    def _norm(self, inputs: Array, *others: Array | None, **options: Any) -> Array:
        arrays = (jnp.zeros(0) if array is None else array for array in others)
        return self.library.call("norm", _floats(*inputs.shape), inputs, *arrays, **options)

    def rope_angles(self, positions: Array, frequencies: Array, magnitude: float) -> tuple[Array, Array]:
        table = _floats(len(positions), 1, len(frequencies))
        return self.library.call("rope_angles", (table, table), positions, frequencies, magnitude=float(magnitude))

    def rotate(self, heads: Array, rotation: Rotation) -> Array:
        interleaved = int(rotation.interleaved)
        return self.library.call(
            "rotate", _floats(*heads.shape), heads, rotation.cos, rotation.sin, interleaved=interleaved
        )

    def activate(self, kind: Activation, inputs: Array) -> Array:
        return self.library.call("activate", _floats(*inputs.shape), inputs, kind=kind)

    def gate(self, kind: Gate, halves: Array) -> Array:
        return self.library.call("activate", _floats(*halves.shape[:-1], halves.shape[-1] // 2), halves, kind=kind)

    def route(self, logits: Array, active: int, *, renormalised: bool) -> tuple[Array, Array]:
        results = _floats(len(logits), active), jax.ShapeDtypeStruct((len(logits), active), jnp.int32)
        return self.library.call("route", results, logits, renormalised=int(renormalised))

    def weighted_sum(self, terms: Array, weights: Array) -> Array:
        return self.library.call("weighted_sum", _floats(len(terms), terms.shape[-1]), terms, weights)

    def low_rank(
        self, inputs: Array, down: Array, up: Array, entry: Any, slots: Array, parts: Sequence[tuple[int, int]]
    ) -> Array:
        modules = np.concatenate([np.full(size, module, np.int32) for module, size in parts])
        return self.library.call(
            "low_rank", _floats(len(inputs), len(modules)), inputs, down, up, jnp.int32(entry), slots, modules
        )

    def sum_over_devices(self, partial: Array, axis_name: str) -> Array:
        """An all-reduce may choose each element's order of addition by its place in the array."""
        if lax.axis_size(axis_name) == 2:
            return lax.psum(partial, axis_name)
        return reduce(jnp.add, jnp.unstack(lax.all_gather(partial, axis_name)))


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
