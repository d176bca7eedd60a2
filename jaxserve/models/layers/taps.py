"""Takes the hidden states from between some of a model's layers, and fuses them into one for an EAGLE-3 head.

The weights are the head's, and the target runs them, so that a token is fused once and one state is kept for it.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.models.batch import Rows
from jaxserve.models.layers.basic import Hidden, RMSNorm
from jaxserve.models.layers.linear import Linear
from jaxserve.models.weights import Part, Scope

type Tapped = Float[Array, "taps+1 tokens hidden"]
"""Every layer writes to it, so that the loop over layers needs no branch. Those without a tap share the last place."""


@dataclass(frozen=True, kw_only=True)
class TapsConfig:
    depths: tuple[int, ...]
    """How many layers have run at each tap, in rising order."""
    hidden_size: int
    """The target's."""
    norms_together: bool
    norms_each: bool


class Taps(nnx.Module):
    def __init__(self, scope: Scope, config: TapsConfig) -> None:
        self.config = config
        self.layout = scope.layout
        self.output_size = scope.config.hidden_size
        self.description = repr((config, scope.config.norm_epsilon, scope.layout.backend))

        joined_size = len(config.depths) * config.hidden_size
        self.joint_norm = RMSNorm(scope / "input_norm", joined_size) if config.norms_together else None
        num_norms = len(config.depths) if config.norms_each else 0
        self.norms = nnx.List([RMSNorm(scope / f"fc_norm.{tap}", config.hidden_size) for tap in range(num_norms)])
        outputs = Part("fc", self.output_size, scope.layout.split_evenly(self.output_size, "mlp"))
        inputs = Part.whole("", joined_size)
        self.projection = Linear(scope, [outputs], ("mlp", None), inputs=inputs, keep_unquantised=True)

    def begin(self, embedded: Hidden) -> Tapped:
        empty = jnp.zeros((len(self.config.depths) + 1, *embedded.shape), self.layout.operand_dtype)
        return self.record(empty, embedded, 0)

    def record(self, tapped: Tapped, hidden: Hidden, depth: Int[Array, ""] | int) -> Tapped:
        place = jnp.int32(len(self.config.depths))
        for tap, tap_depth in enumerate(self.config.depths):
            place = jnp.where(depth == tap_depth, tap, place)
        return lax.dynamic_update_index_in_dim(
            tapped, hidden.astype(tapped.dtype), place, 0, allow_negative_indices=False
        )

    def fuse(self, tapped: Tapped, rows: Rows) -> Hidden:
        states = list(tapped[:-1].astype(jnp.float32))
        if self.config.norms_each:
            states = [norm(state) for norm, state in zip(self.norms, states, strict=True)]
        joined = jnp.concatenate(states, -1)
        if self.joint_norm:
            joined = self.joint_norm(joined)
        share = self.projection.fused(joined, 0, rows)
        return self.layout.gather(share, "mlp")[:, : self.output_size]
