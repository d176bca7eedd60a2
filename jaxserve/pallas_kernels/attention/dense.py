"""Causal attention over whole sequences of one length, with no pages. It can be differentiated."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

type _Stored = Float[Array, "tokens 2 kv_heads head_dim"]

_QUERIES_AT_ONCE = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PlainAttention:
    """Stands in for `PagedAttention`. The tokens' axis holds one sequence after another."""

    length: int = field(metadata={"static": True})
    window: int | None = field(metadata={"static": True})
    stored_dtype: Any = field(metadata={"static": True})
    """Keys and values are rounded as a pool would round them."""
    dtype: Any = field(metadata={"static": True})

    def __call__(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"] | None,
        values: Float[Array, "tokens kv_heads head_dim"] | None,
        stored: _Stored | None,
        table: Int[Array, ""],
        layer: Int[Array, ""],
        *,
        scale: float,
        softcap: float | None,
        sinks: Float[Array, " heads"] | None,
    ) -> tuple[Float[Array, "tokens heads head_dim"], _Stored]:
        """A layer that has no keys and values of its own passes what another layer's call returned."""
        if keys is not None and values is not None:
            stored = jnp.stack([keys, values], axis=1).astype(self.stored_dtype).astype(self.dtype)
        assert stored is not None
        *_, kv_heads, head_dim = stored.shape
        keys, values = jnp.unstack(stored.reshape(-1, self.length, 2, kv_heads, head_dim), axis=2)
        places = jnp.arange(self.length)

        def attend(at_one_place: tuple[Float[Array, "batch kv_heads group head_dim"], Array]) -> Array:
            query, place = at_one_place
            scores = jnp.einsum("bkgd,bskd->bkgs", query, keys, preferred_element_type=jnp.float32)
            scores *= scale
            if softcap:
                scores = softcap * jnp.tanh(scores / softcap)
            scores = jnp.where((places <= place) & (places > place - (self.window or self.length)), scores, -jnp.inf)
            total = jax.nn.logsumexp(scores, -1, keepdims=True)
            if sinks is not None:
                total = jnp.logaddexp(total, sinks.reshape(kv_heads, -1, 1))
            weights = jnp.exp(scores - total).astype(self.dtype)
            return jnp.einsum("bkgs,bskd->bkgd", weights, values, preferred_element_type=jnp.float32)

        grouped = queries.astype(self.dtype).reshape(len(keys), self.length, kv_heads, -1, head_dim)
        attended = map_in_pieces(attend, (grouped.swapaxes(0, 1), places), _QUERIES_AT_ONCE)
        return attended.swapaxes(0, 1).reshape(queries.shape), stored


def map_in_pieces(function: Any, rows: tuple[Array, ...], size: int) -> Array:
    """`vmap`, with the working memory of `size` rows, in the backward pass too."""
    if len(rows[0]) <= size:
        return jax.vmap(function)(rows)
    return lax.map(jax.checkpoint(function), rows, batch_size=size)
