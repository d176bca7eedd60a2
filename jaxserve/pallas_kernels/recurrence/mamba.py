"""Mamba2's recurrence over a tile of one sequence's tokens, as matrix products.

    S <- decay * S + key (x) strength * value        output = query @ S

Its paper calls the query C, the key B, the value x and the strength dt, and the heads that share a key a *group*.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.recurrence.tiles import Tokens, decays_between


class MambaTile(NamedTuple):
    """Queries and keys are not repeated for a group's heads, which may be dozens."""

    queries: Float[Array, "... groups tokens key_dim"]
    keys: Float[Array, "... groups tokens key_dim"]
    own_outputs: Float[Array, "... groups heads tokens value_dim"]
    """What the tile's tokens give each other."""
    changes: Float[Array, "... groups heads tokens value_dim"]
    """Decayed to the tile's end."""
    decays: Float[Array, "... groups heads tokens 1"]
    """From the tile's start."""

    @classmethod
    def solve(cls, tokens: Tokens) -> "MambaTile":
        groups = tokens.keys.shape[-3]
        elapsed = _by_group(jnp.cumsum(tokens.log_decays, -1)[..., None], groups)
        changes = _by_group(tokens.strengths[..., None] * tokens.values, groups)
        scores = tokens.queries @ tokens.keys.mT
        return cls(
            queries=tokens.queries,
            keys=tokens.keys,
            own_outputs=(decays_between(elapsed) * scores[..., None, :, :]) @ changes,
            changes=changes * jnp.exp(elapsed[..., -1:, :] - elapsed),
            decays=jnp.exp(elapsed),
        )

    def apply(self, state: Array) -> tuple[Array, Array]:
        before = _by_group(state, self.keys.shape[-3])
        outputs = self.own_outputs + self.decays * jnp.einsum("...gtk,...ghkv->...ghtv", self.queries, before)
        after = self.decays[..., -1:, :] * before + jnp.einsum("...gtk,...ghtv->...ghkv", self.keys, self.changes)
        return outputs.reshape(*state.shape[:-2], *outputs.shape[-2:]), after.reshape(state.shape)

    @staticmethod
    def change(state: Array, token: Tokens) -> Array:
        return token.strengths[..., None] * token.values


def _by_group(array: Float[Array, "... heads rows columns"], groups: int) -> Array:
    return array.reshape(*array.shape[:-3], groups, -1, *array.shape[-2:])
