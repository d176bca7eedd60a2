"""The small layers that families share. Activations are float32 between matmuls, whatever the weights' type."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxserve.models.linear import Linear
from jaxserve.models.sharding import spread
from jaxserve.models.weights import Entry, Part, Scope, Vector
from jaxserve.pallas_kernels.matrix import RowTiles

type Hidden = Float[Array, "tokens hidden"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class Embedding(nnx.Module):
    """One row for each token, or for each position. It is never quantised, and may serve as the output head too."""

    def __init__(self, scope: Scope, name: str, size: int) -> None:
        plain = replace(scope, schemes=lambda module, is_delicate: None)
        self.table = Linear(plain, [Part(name, size, scope.layout.split_evenly(size, "vocab"))], ("vocab", None))

    def __call__(self, ids: Int[Array, " tokens"]) -> Hidden:
        """A partial sum: each device fills in the rows that it holds."""
        table = self.table.runs[0].values[0].get_value()
        table = table.reshape(table.shape[-2:])
        ids -= self.table.layout.share_index("vocab") * len(table)
        rows = table.at[ids].get(mode="clip", wrap_negative_indices=False).astype(jnp.float32)
        return jnp.where(((ids >= 0) & (ids < len(table)))[:, None], rows, 0)


class Head(nnx.Module):
    def __init__(self, scope: Scope, tied_to: Embedding | None) -> None:
        size = scope.config.vocab_size
        part = Part("lm_head", size, scope.layout.split_evenly(size, "vocab"))
        self.linear = tied_to.table if tied_to else Linear(scope, [part], ("vocab", None), is_delicate=True)
        self.cap = scope.config.logit_cap

    def __call__(self, hidden: Hidden) -> Float[Array, "tokens share_of_vocab"]:
        [logits] = self.linear(hidden)
        return self.cap * jnp.tanh(logits / self.cap) if self.cap else logits


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, size: int | None = None) -> None:
        self.scale = Vector(scope, [Part.whole("weight", size or scope.config.hidden_size)])
        self.epsilon = scope.config.norm_epsilon

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        return self.normalise(hidden) * self.scale[entry]

    def normalise(self, hidden: Array) -> Array:
        return hidden * lax.rsqrt(jnp.mean(hidden * hidden, -1, keepdims=True) + self.epsilon)


class CentredRMSNorm(RMSNorm):
    """Its checkpoint holds the scale less one."""

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        return self.normalise(hidden) * (1 + self.scale[entry])


class LayerNorm(RMSNorm):
    def __init__(self, scope: Scope, size: int | None = None) -> None:
        super().__init__(scope, size)
        self.bias = Vector(scope, [Part.whole("bias", size or scope.config.hidden_size)])

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        return super().__call__(hidden - hidden.mean(-1, keepdims=True), entry) + self.bias[entry]


class MLP(nnx.Module):
    """`inner` names the gate and the up projection, or one projection that has no gate. A name that is given twice
    holds both: in halves, or else `interleaved`. The result is a partial sum.
    """

    def __init__(
        self,
        scope: Scope,
        inner: tuple[str, ...] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        *,
        size: int | None = None,
        interleaved: bool = False,
    ) -> None:
        config, axis = scope.config, "expert_mlp" if scope.experts else "mlp"
        size = size or config.intermediate_size
        rows = scope.layout.split_evenly(size, axis)
        parts = [Part(name, size, rows) for name in inner]
        if len(set(inner)) < len(inner):
            stride, step = (2, 1) if interleaved else (1, size)
            parts = [Part(inner[0], 2 * size, spread(rows, 1, stride=stride, start=start)) for start in (0, step)]
        self.inner = Linear(scope, parts, (axis, None), bias=config.mlp_bias)
        self.down = Linear.to_hidden(scope, down, Part("", size, rows), axis, bias=config.mlp_bias)
        self.activation = config.activation

    def __call__(self, hidden: Array, at: Entry | RowTiles, is_real: Bool[Array, " tokens"] | None = None) -> Array:
        return self.down(self.activate(*self.inner(hidden, at)), at)[0]

    def activate(self, gate: Array, up: Array | float = 1.0) -> Array:
        return _ACTIVATIONS[self.activation](gate) * up
