"""What the recurrences have in common: their inputs, and the two ways in which each advances a state."""

from typing import NamedTuple, Protocol, Self

import jax.numpy as jnp
from jaxtyping import Array, Float


class Tokens(NamedTuple):
    """Neighbouring heads share a query and a key, as in grouped-query attention."""

    queries: Float[Array, "tokens key_heads key_dim"]
    keys: Float[Array, "tokens key_heads key_dim"]
    values: Float[Array, "tokens heads value_dim"]
    log_decays: Float[Array, "tokens heads"]
    strengths: Float[Array, "tokens heads"]

    def take(self, rows: Array, live: Array) -> "Tokens":
        """Rows that are not live become tokens that change nothing."""

        def take_one(array: Array) -> Array:
            taken = array.at[rows].get(mode="clip")
            return jnp.where(jnp.expand_dims(live, range(live.ndim, taken.ndim)), taken, 0)

        return Tokens(*map(take_one, self))

    def for_each_head(self, axis: int) -> "Tokens":
        """With a query and a key for every head. `axis` is that of the heads."""
        heads = self.values.shape[axis]
        return Tokens(*(jnp.repeat(part, heads // part.shape[axis], axis) for part in self))


class Tile(Protocol):
    """All that can be worked out of a run of one sequence's tokens without the state before it."""

    @classmethod
    def solve(cls, tokens: Tokens) -> Self:
        """The arrays are [..., heads, tokens, ...]."""

    def apply(self, state: Array) -> tuple[Array, Array]:
        """The tile's outputs, and the state after it."""

    @staticmethod
    def change(state: Array, token: Tokens) -> Array:
        """What a lone token adds under its key, to a state that has already decayed."""


def decays_between(elapsed: Float[Array, "... tokens 1"]) -> Float[Array, "... tokens tokens"]:
    """From running sums of log decays, how much of each token (a column) is left at each later one (a row)."""
    places = jnp.arange(elapsed.shape[-2])
    return jnp.exp(jnp.where(places[:, None] >= places, elapsed - elapsed.mT, -jnp.inf))
