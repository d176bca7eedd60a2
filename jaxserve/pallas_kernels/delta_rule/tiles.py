"""The delta rule over a tile of one sequence's tokens, as matrix products."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


class Tokens(NamedTuple):
    queries: Array
    keys: Array
    values: Array
    log_decays: Array
    strengths: Array

    def take(self, rows: Array, live: Array) -> "Tokens":
        """Rows that are not live become tokens that change nothing. Each value head gets its own query and key."""

        def take_one(array: Array) -> Array:
            taken = array.at[rows].get(mode="clip")
            taken = jnp.where(jnp.expand_dims(live, range(live.ndim, taken.ndim)), taken, 0)
            return jnp.repeat(taken, self.values.shape[1] // array.shape[1], rows.ndim)

        return Tokens(*map(take_one, self))


class Tile(NamedTuple):
    """All that can be worked out of a tile without the state before it. Arrays are [..., heads, tokens, ...].

    With S that state, the tile's tokens add `key (x) change`, where `changes = fresh - overlaps @ S`.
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
    def solve(cls, tokens: Tokens) -> "Tile":
        queries, keys, values, log_decays, strengths = tokens
        places = jnp.arange(keys.shape[-2])
        elapsed = jnp.cumsum(log_decays, -1)[..., None]
        decays = jnp.exp(jnp.where(places[:, None] >= places, elapsed - elapsed.mT, -jnp.inf))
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
        """The tile's outputs, and the state after it."""
        changes = self.fresh - self.overlaps @ state
        return self.queries @ state + self.scores @ changes, self.decay * state + self.keys.mT @ changes


def _invert_unit_lower(matrix: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """Invert the identity plus the part of `matrix` below its diagonal, doubling the inverted blocks each turn."""
    rows = jnp.arange(matrix.shape[-1])[:, None]

    def corners(level: Array | int) -> Array:
        return jnp.where((rows > rows.T) & ((rows ^ rows.T) >> level == 1), matrix, 0)

    def double(level: Array, inverse: Array) -> Array:
        return inverse - inverse @ corners(level) @ inverse

    return lax.fori_loop(1, (len(rows) - 1).bit_length(), double, jnp.eye(len(rows)) - corners(0))
