"""A weight declares its shape, its logical axes, and the checkpoint's tensors that it is made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from jaxserve.models.sharding import Layout


@dataclass(frozen=True, eq=False)
class Source:
    """Join `tensors` along `axis`, then take the indices in `order` along it. An index of -1 gives zeros.

    That one rule fuses projections, groups their rows by device, replicates heads and pads.
    """

    tensors: dict[str, tuple[int, ...]]
    """Names and shapes. `{}` in a name stands for the layer."""
    axis: int = 0
    order: np.ndarray | None = None

    @property
    def indices(self) -> np.ndarray:
        if self.order is not None:
            return self.order.ravel()
        return np.arange(sum(shape[self.axis] for shape in self.tensors.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        first = next(iter(self.tensors.values()))
        return (*first[: self.axis], len(self.indices), *first[self.axis + 1 :])


class Weight(nnx.Module):
    """One tensor, or one for each layer. Its arrays are abstract until a checkpoint fills them."""

    def __init__(self, source: Source, axes: tuple[str | None, ...], layout: Layout, layers: int | None = None) -> None:
        self.source = source
        self.layers = layers
        # XLA reads a layer of a stack in place on a GPU. On a CPU it copies it first, which takes a third of a step.
        self.stacked = layers is not None and (len(axes) == 1 or not layout.on_cpu)
        shape, axes = ((layers, *source.shape), (None, *axes)) if self.stacked else (source.shape, axes)
        abstract = jax.ShapeDtypeStruct(shape, layout.dtype, sharding=layout.sharding(*axes))
        self.arrays: nnx.List[nnx.Param[Any]] = nnx.List(
            [nnx.Param(abstract) for _ in range(1 if self.stacked else layers or 1)]
        )

    def at(self, layer: Int[Array, ""] | None = None) -> Array:
        return self.apply(lambda array: array, layer)

    def apply(self, function: Callable[[Array], Array], layer: Int[Array, ""] | None = None) -> Array:
        """Call `function` on one layer's tensor, without copying the tensor."""
        arrays = [array.get_value() for array in self.arrays]
        if layer is None:
            return function(arrays[0])
        if self.stacked:
            return function(lax.dynamic_index_in_dim(arrays[0], layer, keepdims=False, allow_negative_indices=False))
        # Only this call is repeated for each layer; the rest of a layer is compiled once.
        return lax.switch(layer, [lambda array=array: function(array) for array in arrays])


def weights_of(model: nnx.Module) -> list[Weight]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Weight)]
