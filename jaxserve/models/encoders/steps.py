"""The layers that may follow pooling. Each takes one vector for each input."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxserve.models.batch import Rows
from jaxserve.models.layers.basic import Head, RMSNorm
from jaxserve.models.layers.linear import Linear
from jaxserve.models.weights import Part, Scope
from jaxserve.pallas_kernels.rowwise_xla import XlaRowwise

type Vectors = Float[Array, "inputs size"]

_SHORTEST = 1e-12  # As in torch's normalize.


class Step(nnx.Module):
    size: int
    """Of the vectors that it gives."""

    def __call__(self, vectors: Vectors, rows: Rows) -> Vectors:
        raise NotImplementedError


class Projection(Step):
    """`activation` is None, relu, or one of the rowwise kernels'."""

    def __init__(
        self, scope: Scope, name: str, inputs: int, outputs: int, *, bias: bool = True, activation: str | None = None
    ) -> None:
        self.size = outputs
        self.activation = activation
        parts = [Part.whole(name, outputs)]
        self.linear = Linear(
            scope, parts, (None, None), inputs=Part.whole("", inputs), bias=bias, keep_unquantised=True
        )

    def __call__(self, vectors: Vectors, rows: Rows) -> Vectors:
        return _activation(self.linear.layout.backend.rowwise, self.activation)(self.linear.fused(vectors, 0, rows))


class Residual(Step):
    """Adds a step's input to its output, through `shortcut` if their sizes differ."""

    def __init__(self, step: Step, shortcut: Step | None) -> None:
        self.size = step.size
        self.step = step
        self.shortcut = shortcut

    def __call__(self, vectors: Vectors, rows: Rows) -> Vectors:
        return self.step(vectors, rows) + (self.shortcut(vectors, rows) if self.shortcut else vectors)


class Norm(Step):
    def __init__(self, norm: RMSNorm, size: int) -> None:
        self.size = size
        self.norm = norm

    def __call__(self, vectors: Vectors, rows: Rows) -> Vectors:
        return self.norm(vectors)


class UnitLength(Step):
    def __init__(self, scope: Scope, size: int) -> None:
        self.size = size
        self.rowwise = scope.layout.backend.rowwise

    def __call__(self, vectors: Vectors, rows: Rows) -> Vectors:
        return self.rowwise.norm(vectors, jnp.full(self.size, self.size**-0.5), epsilon=_SHORTEST**2 / self.size)


class TokenLogits(Step):
    """Some of a language model's logits. Two tokens for one label give the second's less the first's."""

    def __init__(self, head: Head, tokens: tuple[int, ...], num_labels: int) -> None:
        self.size = num_labels
        self.head = head
        self.tokens = tokens

    def __call__(self, vectors: Vectors, rows: Rows) -> Vectors:
        logits = self.head.all_logits(vectors, rows)[:, self.tokens]
        return logits if len(self.tokens) == self.size else jnp.diff(logits)


def _activation(rowwise: XlaRowwise, kind: str | None) -> Callable[[Array], Array]:
    if kind is None:
        return lambda vectors: vectors
    return partial(jnp.maximum, 0) if kind == "relu" else partial(rowwise.activate, kind)  # type: ignore[arg-type]
