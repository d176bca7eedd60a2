"""The recurrent state of delta nets and of Mamba2: a matrix for each head, and the last inputs of a convolution."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.models.caches import Addresses, RecurrentSpec
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.recurrence.xla import PlainRecurrence, RecurrentState


@dataclass(frozen=True, kw_only=True)
class MatrixStateSpec(RecurrentSpec):
    """The convolution runs over the queries, the keys and the values."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def declare(self, layout: Layout, *, layers: int, slots: int) -> RecurrentState:
        value_heads, key_heads = layout.place_heads(self.num_value_heads, self.num_key_heads)
        channels = 2 * key_heads.size * self.key_dim + value_heads.size * self.value_dim
        matrices = (layers, slots, value_heads.size, self.key_dim, self.value_dim)
        recent = (layers, slots, self.conv_width - 1, channels)
        return RecurrentState(
            matrices=jax.ShapeDtypeStruct(matrices, jnp.float32, sharding=layout.sharding(None, None, "heads")),
            recent=jax.ShapeDtypeStruct(recent, jnp.float32, sharding=layout.sharding(None, None, None, "heads")),
        )

    def for_step(self, layout: Layout, addresses: Addresses, arrays: RecurrentState) -> Any:
        return layout.backend.recurrence.for_step(addresses.sequences, addresses.positions)

    def for_training(self, layout: Layout, length: int) -> PlainRecurrence:
        return PlainRecurrence(length)
