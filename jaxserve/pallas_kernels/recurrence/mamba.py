"""Mamba2's recurrence over a tile of one sequence's tokens, as matrix products.

    S <- decay * S + key (x) strength * value        output = query @ S

Its paper calls the query C, the key B, the value x and the strength dt, and the heads that share a key a *group*.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.pallas_kernels.recurrence.tiles import Tokens, decays_between


class MambaTile(NamedTuple):
    """Arrays are [..., heads, tokens, ...].

    Each head has its own copy of its group's queries and keys. For one product of a whole group, XLA would transpose
    every layer's state on a GPU.
    """

    own_outputs: Array
    """What the tile's tokens give each other."""
    queries: Array
    """Decayed from the tile's start."""
    keys: Array
    """Decayed to the tile's end."""
    changes: Array
    decay: Array

    @classmethod
    def solve(cls, tokens: Tokens) -> "MambaTile":
        queries, keys, values, log_decays, strengths = tokens.for_each_head(tokens.values.ndim - 3)
        elapsed = jnp.cumsum(log_decays, -1)[..., None]
        changes = strengths[..., None] * values
        return cls(
            own_outputs=(decays_between(elapsed) * (queries @ keys.mT)) @ changes,
            queries=queries * jnp.exp(elapsed),
            keys=keys * jnp.exp(elapsed[..., -1:, :] - elapsed),
            changes=changes,
            decay=jnp.exp(elapsed[..., -1:, :]),
        )

    def apply(self, state: Array) -> tuple[Array, Array]:
        return self.queries @ state + self.own_outputs, self.decay * state + self.keys.mT @ self.changes

    @staticmethod
    def change(state: Array, token: Tokens) -> Array:
        return token.strengths[..., None] * token.values
