"""Attention within whole inputs that lie one after another on the tokens' axis, with no cache, in plain XLA.

    tokens    | a a a | b b | c c c c | . . |
    starts      0       3     5         9 9 ...

Every block of queries walks through its own run of keys, and all blocks take each turn together. So a GPU gets a few
large products, and the work grows with the longest input of a step, not with the square of the step.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

BLOCK_QUERIES, KEYS_PER_TURN = 128, 256
UNLIMITED = 1 << 30

type Heads = Float[Array, "tokens heads head_dim"]


class Reach(NamedTuple):
    """How many tokens of its own input a query sees on each side of itself."""

    behind: int = UNLIMITED
    ahead: int = UNLIMITED


def owners_of(starts: Int[Array, " inputs+1"], num_tokens: int) -> Int[Array, " tokens"]:
    """Each token's input. Padding belongs to none, and gets a number past the last."""
    return jnp.cumsum(jnp.zeros(num_tokens, jnp.int32).at[starts[1:]].add(1, mode="drop"))


@dataclass(frozen=True, kw_only=True)
class XlaWholeAttention:
    name = "xla"

    def __call__(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        starts: Int[Array, " inputs+1"],
        *,
        reach: Reach,
        scale: float,
        softcap: float | None = None,
        sinks: Float[Array, " heads"] | None = None,
        biases: Float[Array, "heads 2*longest-1"] | None = None,
        key_spans: Int[Array, "inputs 2"] | None = None,
        dtype: Any = jnp.float32,
    ) -> Heads:
        """`biases` go by a query's position less its key's, with 0 in the middle. Products' operands are in `dtype`.

        `key_spans` say where each input's keys begin and end, if those have an axis of their own. All are in sight.
        """
        assert key_spans is None or (reach == Reach() and biases is None)
        num_tokens, heads, head_dim = queries.shape
        kv_heads = keys.shape[1]
        height = min(BLOCK_QUERIES, num_tokens)
        width = min(KEYS_PER_TURN, len(keys))
        queries = jnp.pad(queries.astype(dtype), ((0, -num_tokens % height), (0, 0), (0, 0)))
        places = jnp.arange(len(queries))
        sight = _keys_in_sight(starts, places, reach) if key_spans is None else _keys_of(starts, places, key_spans)
        first, last = (each.reshape(-1, 1, 1, height, 1) for each in sight)
        places = places.reshape(first.shape)
        first_of_block = first.min(3, keepdims=True)
        queries = queries.reshape(-1, height, kv_heads, heads // kv_heads, head_dim)

        def take_a_turn(turn: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, sums = carried
            key_places = first_of_block + turn * width + jnp.arange(width)
            some = (jnp.take(each, key_places[:, 0, 0, 0], 0, mode="clip").astype(dtype) for each in (keys, values))
            some_keys, some_values = _with_finite_values(*some)
            scores = scale * jnp.einsum("bqkgd,bskd->bkgqs", queries, some_keys, preferred_element_type=jnp.float32)
            if softcap:
                scores = softcap * jnp.tanh(scores / softcap)
            if biases is not None:
                columns = (places - key_places)[:, 0, 0] + biases.shape[1] // 2
                scores += jnp.take(biases, columns, axis=1, mode="clip").swapaxes(0, 1).reshape(scores.shape)
            scores = jnp.where((key_places >= first) & (key_places <= last), scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            shrink = jnp.exp(peak - new_peak)
            more = jnp.einsum(
                "bkgqs,bskd->bkgqd", weights.astype(dtype), some_values, preferred_element_type=jnp.float32
            )
            return new_peak, total * shrink + weights.sum(-1, keepdims=True), sums * shrink + more

        of_queries = len(queries), kv_heads, heads // kv_heads, height
        lowest = jnp.finfo(jnp.float32).min if sinks is None else sinks.reshape(kv_heads, -1, 1, 1)
        peak = jnp.broadcast_to(lowest, (*of_queries, 1))
        total = jnp.full_like(peak, sinks is not None)
        turns = (last - first_of_block).max() // width + 1
        _, total, sums = lax.fori_loop(0, turns, take_a_turn, (peak, total, jnp.zeros((*of_queries, head_dim))))
        attended = jnp.where(places < starts[-1], sums / total, 0)
        return jnp.moveaxis(attended, 3, 1).reshape(-1, heads, head_dim)[:num_tokens]

    def fused(self, heads: Float[Array, "tokens 3*heads head_dim"], starts: Array, **options: Any) -> Heads:
        """Of queries, keys and values that one matmul has made, side by side and equally many."""
        queries, keys, values = jnp.split(heads, 3, axis=1)
        return self(queries, keys, values, starts, **options)


def _keys_in_sight(starts: Array, places: Array, reach: Reach) -> tuple[Array, Array]:
    """Each query's first key and its last. Padding has a first that comes after its last."""
    owners = owners_of(starts, len(places))
    first = jnp.maximum(starts.at[owners].get(mode="clip"), places - reach.behind)
    last = jnp.minimum(starts.at[owners + 1].get(mode="clip") - 1, places + reach.ahead)
    return first, last


def _keys_of(starts: Array, places: Array, key_spans: Array) -> tuple[Array, Array]:
    """The same, of keys that have an axis of their own."""
    spans = jnp.take(key_spans, owners_of(starts, len(places)), 0, mode="clip")
    is_real = places < starts[-1]
    return jnp.where(is_real, spans[:, 0], UNLIMITED), jnp.where(is_real, spans[:, 1] - 1, -1)


def _with_finite_values(keys: Array, values: Array) -> tuple[Array, Array]:
    """A value that is not finite would reach other inputs, as 0 * NaN is NaN. So its key carries the fault."""
    is_finite = jnp.isfinite(values).all(-1, keepdims=True)
    return jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)
