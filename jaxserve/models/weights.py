"""A weight declares its shape, its logical axes, and the checkpoint's tensors that it is made from.

Layers that are built alike share one module, whose weights are *stacks* with an entry for each of those layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from jaxserve.models.config import ModelConfig
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.matmul.matrix import Activations, Code

type Entry = Int[Array, ""] | int
"""An index into a stack."""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How one matrix is quantised."""

    format: str
    """How the checkpoint stores it, which only the loader needs to know."""
    code: Code
    group_size: int | None = None
    """Inputs that share a scale. None stands for all of them."""
    has_zeros: bool = False
    is_permuted: bool = False
    """Its groups are scattered over the inputs, as after GPTQ's act-order."""
    block_height: int = 1
    """Outputs that share a scale in the checkpoint."""
    activations: Activations | None = None
    """Set if the checkpoint was made for W8A8, in a way that a kernel could follow."""


class Schemes(Protocol):
    def __call__(self, module: str, *, keep_unquantised: bool) -> Scheme | None:
        """None for plain floats. With `keep_unquantised`, it is quantised only if the checkpoint has it so."""


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Where a module's tensors are in the checkpoint, and how they are laid over the devices."""

    config: ModelConfig
    layout: Layout
    schemes: Schemes
    name: str = ""
    """May hold `{layer}` and `{expert}`."""
    layers: tuple[int, ...] = (0,)
    experts: int | None = None

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, name=self.full_name(name))

    def full_name(self, name: str) -> str:
        return ".".join(filter(None, (self.name, name)))

    def resolve(self, name: str, entry: tuple[int, ...] = (0, 0)) -> str:
        """A name within this scope, as the checkpoint spells it for one entry of the stack."""
        return self.full_name(name).format(layer=self.layers[entry[0]], expert=entry[-1])

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return (len(self.layers), self.experts) if self.experts else (len(self.layers),)

    def declare(self, shape: tuple[int, ...], dtype: Any, axes: tuple[str | None, ...]) -> nnx.Param[Any]:
        """A stack of arrays of this shape."""
        stack_axes = (None, "experts")[: len(self.stack_shape)]
        return self.layout.declare((*self.stack_shape, *shape), dtype, (*stack_axes, *axes))


class Part(NamedTuple):
    """Some rows of one of the checkpoint's modules or tensors.

    Naming rows for each device is the one rule that fuses, splits, shards, replicates and pads.
    """

    name: str
    size: int
    """How many rows it has in the checkpoint."""
    rows: np.ndarray
    """[shares, share]. -1 gives zeros."""

    @classmethod
    def whole(cls, name: str, size: int) -> "Part":
        return cls(name, size, np.arange(size)[None])


class Source:
    """What a weight is made from. Each device holds its rows of the first part, then those of the next."""

    def __init__(self, scope: Scope, parts: list[Part]) -> None:
        self.scope, self.parts = scope, parts
        self.num_rows = sum(part.rows.size for part in parts)


class Vector(nnx.Module):
    """A norm's scale, a bias or the like: small, and so kept in float32. A row may be an array of `row_shape`."""

    def __init__(
        self, scope: Scope, parts: list[Part], axis: str | None = None, row_shape: tuple[int, ...] = ()
    ) -> None:
        self.source, self.row_shape = Source(scope, parts), row_shape
        self.stack = scope.declare((self.source.num_rows, *row_shape), jnp.float32, (axis,))

    def __getitem__(self, entry: Entry) -> Array:
        return lax.dynamic_index_in_dim(self.stack.get_value(), entry, keepdims=False, allow_negative_indices=False)


def find_modules[M](root: nnx.Module, kind: Callable[..., M]) -> list[M]:
    return [node for _, node in nnx.iter_graph(root) if isinstance(node, kind)]  # type: ignore[arg-type]
