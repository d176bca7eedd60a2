"""Self-attention over the paged cache."""

import jax.numpy as jnp
from flax import nnx

from jaxserve.models.batch import Batch
from jaxserve.models.caches import Cache, Place
from jaxserve.models.config import Mixer
from jaxserve.models.layers import Hidden, RMSNorm
from jaxserve.models.linear import Linear
from jaxserve.models.sharding import spread
from jaxserve.models.weights import Entry, Part, Scope, Vector


class SelfAttention(nnx.Module):
    """`projections` names those of the queries, keys and values, or one that holds all three in that order.

    If `gated`, the queries' projection also makes a gate for each head's output.
    """

    def __init__(
        self,
        scope: Scope,
        mixer: Mixer,
        projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        *,
        output_bias: bool | None = None,
        head_norm: type[RMSNorm] | None = None,
        gated: bool = False,
        sinks: bool = False,
    ) -> None:
        config, size = scope.config, scope.config.head_dim
        queries, keys = scope.layout.place_heads(config.num_heads, config.num_kv_heads)
        query_rows, key_rows = config.num_heads * size, config.num_kv_heads * size
        if len(projections) == 1:
            starts = (queries, 0), (keys, query_rows), (keys, query_rows + key_rows)
            parts = [Part(*projections, query_rows + 2 * key_rows, spread(of, size, start=at)) for of, at in starts]
        else:
            stride = size * (1 + gated)
            parts = [
                Part(projections[0], config.num_heads * stride, spread(queries, size, stride=stride, start=start))
                for start in range(0, stride, size)
            ]
            parts += [Part(name, key_rows, spread(keys, size)) for name in projections[1:]]
        self.qkv = Linear(scope, parts, ("heads", None), bias=config.attention_bias)
        merged, bias = Part("", query_rows, spread(queries, size)), config.attention_bias
        self.output = Linear.to_hidden(
            scope, output, merged, "heads", bias=bias if output_bias is None else output_bias
        )
        self.query_norm = head_norm(scope / "q_norm", size) if head_norm else None
        self.key_norm = head_norm(scope / "k_norm", size) if head_norm else None
        self.sinks = Vector(scope, [Part("sinks", config.num_heads, queries)], "heads") if sinks else None
        self.rowwise = scope.layout.backend.rowwise
        self.mixer, self.head_dim, self.score_cap = mixer, size, config.score_cap
        self.scale = config.attention_scale or size**-0.5
        self.divisors = tuple(layer + 1 for layer in scope.layers) if config.scales_by_depth else None
        self.cache_scales = config.cache_scales and tuple(config.cache_scales[layer] for layer in scope.layers)

    def __call__(self, hidden: Hidden, entry: Entry, place: Place, batch: Batch, cache: Cache) -> tuple[Hidden, Cache]:
        """The output is a partial sum."""
        tokens = len(hidden)
        queries, *gates, keys, values = (
            part.reshape(tokens, -1, self.head_dim) for part in self.qkv(hidden, entry, batch.rows)
        )
        if self.query_norm and self.key_norm:
            queries, keys = self.query_norm(queries, entry), self.key_norm(keys, entry)
        if rotation := batch.rotations.get(self.mixer):
            queries, keys = self.rowwise.rotate(queries, rotation), self.rowwise.rotate(keys, rotation)
        if self.divisors:
            queries /= jnp.asarray(self.divisors)[entry]
        if self.cache_scales:
            key_scale, value_scale = jnp.asarray(self.cache_scales, jnp.float32)[entry]
            queries = (queries * key_scale).astype(queries.dtype)
            keys = (keys / key_scale).astype(keys.dtype)
            values = (values / value_scale).astype(values.dtype)
        attended, pool = batch.attention[self.mixer](
            queries,
            keys,
            values,
            cache.pool,
            *place,
            scale=self.scale,
            softcap=self.score_cap,
            sinks=self.sinks[entry] if self.sinks else None,
        )
        if self.cache_scales:
            attended = (attended * value_scale).astype(attended.dtype)
        if gates:
            attended *= self.rowwise.activate("sigmoid", gates[0])
        return self.output.fused(attended.reshape(tokens, -1), entry, batch.rows), cache._replace(pool=pool)
