"""The delta rule over a tile of one sequence's tokens, as matrix products.

S <- decay * S        S <- S + key (x) strength * (value - key @ S)        output = query @ S
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.recurrence.tiles import Tokens, decays_between


class DeltaTile(NamedTuple):
    """Arrays are [..., heads, tokens, ...].

    With S the state before it, the tile's tokens add `key (x) change`, where `changes = fresh - overlaps @ S`.
    """

    fresh: Array
    overlaps: Array
    queries: Array
    """Decayed from the tile's start."""
    scores: Array
    keys: Array
    """Decayed to the tile's end."""
    decay: Array

    @classmethod
    def solve(cls, tokens: Tokens) -> "DeltaTile":
        queries, keys, values, log_decays, strengths = tokens.for_each_head(tokens.values.ndim - 3)
        elapsed = jnp.cumsum(log_decays, -1)[..., None]
        decays = decays_between(elapsed)
        inverse = _invert_unit_lower(strengths[..., None] * decays * (keys @ keys.mT)) * strengths[..., None, :]
        return cls(
            fresh=inverse @ values,
            overlaps=inverse @ (keys * jnp.exp(elapsed)),
            queries=queries * jnp.exp(elapsed),
            scores=decays * (queries @ keys.mT),
            keys=keys * jnp.exp(elapsed[..., -1:, :] - elapsed),
            decay=jnp.exp(elapsed[..., -1:, :]),
        )

    def apply(self, state: Array) -> tuple[Array, Array]:
        changes = self.fresh - self.overlaps @ state
        return self.queries @ state + self.scores @ changes, self.decay * state + self.keys.mT @ changes

    @staticmethod
    def change(state: Array, token: Tokens) -> Array:
        expected = (state * token.keys[..., None]).sum(-2)
        return token.strengths[..., None] * (token.values - expected)


def _invert_unit_lower(matrix: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """Invert the identity plus the part of `matrix` below its diagonal, doubling the inverted blocks each turn."""
    rows = jnp.arange(matrix.shape[-1])[:, None]

    def corners(level: Array | int) -> Array:
        return jnp.where((rows > rows.T) & ((rows ^ rows.T) >> level == 1), matrix, 0)

    def double(level: Array, inverse: Array) -> Array:
        return inverse - inverse @ corners(level) @ inverse

    return lax.fori_loop(1, (len(rows) - 1).bit_length(), double, jnp.eye(len(rows)) - corners(0))
