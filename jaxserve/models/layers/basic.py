"""The small layers that families share. Activations are float32 between matmuls, whatever the weights' type."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxserve.models.batch import ALL_ROWS, Batch, Rows
from jaxserve.models.layers.linear import Linear
from jaxserve.models.sharding import Layout, spread
from jaxserve.models.weights import Entry, Part, Scope, Vector
from jaxserve.pallas_kernels.matmul.matrix import RowTiles
from jaxserve.pallas_kernels.rowwise_xla import Activation, Gate

type Hidden = Float[Array, "tokens hidden"]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def scaled(layout: Layout, hidden: Hidden, factor: Array | float) -> Hidden:
    """A product that is rounded by itself. XLA may fuse its own with the next sum, in some batches and not others."""
    return layout.backend.rowwise.weighted_sum(hidden[:, None], jnp.full((len(hidden), 1), factor, jnp.float32))


class Embedding(nnx.Module):
    """One row for each token, or for each position. It is never quantised, and may serve as the output head too."""

    def __init__(self, scope: Scope, name: str, size: int, *, width: int | None = None) -> None:
        plain = replace(scope, schemes=lambda module, keep_unquantised: None)
        rows = Part(name, size, scope.layout.split_evenly(size, "vocab"))
        self.table = Linear(plain, [rows], ("vocab", None), inputs=Part.whole("", width or scope.config.hidden_size))

    def __call__(self, ids: Int[Array, " tokens"]) -> Hidden:
        """A partial sum: each device fills in the rows that it holds."""
        [table] = self.table.runs
        ids -= self.table.layout.share_index("vocab") * table.form.outputs
        is_held = (ids >= 0) & (ids < table.form.outputs)
        return jnp.where(is_held[:, None], table.take_rows(ids).astype(jnp.float32), 0)


class Head(nnx.Module):
    def __init__(self, scope: Scope, tied_to: Embedding | None) -> None:
        self.size = scope.config.vocab_size
        part = Part("lm_head", self.size, scope.layout.split_evenly(self.size, "vocab"))
        self.linear = tied_to.table if tied_to else Linear(scope, [part], ("vocab", None), keep_unquantised=True)
        self.cap = scope.config.logit_cap
        self.divisor = scope.config.logit_divisor
        self.description = repr((self.cap, self.divisor))

    def __call__(self, hidden: Hidden, rows: Rows = ALL_ROWS) -> Float[Array, "tokens share_of_vocab"]:
        rowwise = self.linear.layout.backend.rowwise
        logits = self.linear.fused(hidden, 0, rows) / self.divisor
        return self.cap * rowwise.activate("tanh", logits / self.cap) if self.cap else logits

    def all_logits(self, hidden: Hidden, rows: Rows) -> Float[Array, "tokens vocab"]:
        return self.linear.layout.gather(self(hidden, rows), "vocab")[:, : self.size]


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, size: int | None = None) -> None:
        self.scale = Vector(scope, [Part.whole("weight", size or scope.config.hidden_size)])
        self.epsilon = scope.config.norm_epsilon
        self.rowwise = scope.layout.backend.rowwise

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        return self.rowwise.norm(hidden, self.scale[entry], epsilon=self.epsilon)


class CentredRMSNorm(RMSNorm):
    """Its checkpoint holds the scale less one."""

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        return self.rowwise.norm(hidden, 1 + self.scale[entry], epsilon=self.epsilon)


class LayerNorm(RMSNorm):
    def __init__(self, scope: Scope, size: int | None = None) -> None:
        super().__init__(scope, size)
        self.bias = Vector(scope, [Part.whole("bias", size or scope.config.hidden_size)])

    def __call__(self, hidden: Array, entry: Entry = 0, residual: Array | None = None) -> Array:
        scale, bias = self.scale[entry], self.bias[entry]
        return self.rowwise.layer_norm(hidden, scale, bias, epsilon=self.epsilon, residual=residual)


class MLP(nnx.Module):
    """`inner` names the gate and the up projection, or one projection that has no gate. A name that is given twice
    holds both: in halves, or else `interleaved`. `gate` takes the place of the config's activation. `width` is that
    of its inputs and outputs, and `size` that in between. The result is a partial sum.
    """

    def __init__(
        self,
        scope: Scope,
        inner: tuple[str, ...] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        *,
        size: int | None = None,
        width: int | None = None,
        interleaved: bool = False,
        gate: Gate | None = None,
    ) -> None:
        config, axis = scope.config, "expert_mlp" if scope.experts else "mlp"
        size = size or config.intermediate_size
        width = width or config.hidden_size
        rows = scope.layout.split_evenly(size, axis)
        parts = [Part(name, size, rows) for name in inner]
        if len(set(inner)) < len(inner):
            stride, step = (2, 1) if interleaved else (1, size)
            parts = [Part(inner[0], 2 * size, spread(rows, 1, stride=stride, start=start)) for start in (0, step)]
        self.inner = Linear(scope, parts, (axis, None), inputs=Part.whole("", width), bias=config.mlp_bias)
        outputs = Part.whole(down, width)
        self.down = Linear(scope, [outputs], (None, axis), inputs=Part("", size, rows), bias=config.mlp_bias)
        self.rowwise = scope.layout.backend.rowwise
        self.activation = config.activation
        self.gate = gate
        self.is_gated = len(parts) > 1

    def __call__(self, hidden: Array, at: Entry | RowTiles, batch: Batch | None = None) -> Array:
        """Experts' rows are not a batch's."""
        rows = batch.rows if batch else ALL_ROWS
        return self.down.fused(self._activated(hidden, at, rows), at, rows)

    def _activated(self, hidden: Array, at: Entry | RowTiles, rows: Rows) -> Array:
        if not self.is_gated and self.activation != "relu2":
            return self.inner.fused(hidden, at, rows, ACTIVATIONS[self.activation])
        inner = self.inner.fused(hidden, at, rows)
        if self.activation == "relu2":  # Each product is rounded once, so XLA's bits are the same in any batch.
            gate, up = jnp.split(inner, 2, -1) if self.is_gated else (inner, 1)
            return jnp.square(jnp.maximum(gate, 0)) * up
        return self.rowwise.gate(self.gate or ACTIVATIONS[self.activation], inner)
