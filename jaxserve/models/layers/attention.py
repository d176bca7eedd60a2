"""Self-attention, and its cache of keys and values."""

from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxserve.models.batch import Batch
from jaxserve.models.caches import LayerCache
from jaxserve.models.config import LayerType
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.basic import Hidden, RMSNorm
from jaxserve.models.layers.block import Mixer
from jaxserve.models.layers.linear import Linear
from jaxserve.models.sharding import TENSOR, Layout, spread
from jaxserve.models.weights import Entry, Part, Scope, Vector
from jaxserve.pallas_kernels.attention.batch import Pool

type _Heads = Float[Array, "tokens heads head_dim"]


class SelfAttention(Mixer):
    """`projections` names those of the queries, keys and values, or one that holds all three in that order. If it
    names two, the second makes both keys and values.

    `cache` gives the layer its heads and its window, which are by default the config's.
    If `borrows_cache`, it makes only queries, and is given another layer's place in the cache.
    If `gated`, the queries' projection also makes a gate for each head's output.
    Queries and keys are normed each head by itself with a `head_norm`, or all heads together if `norms_across_heads`.
    """

    cache_spec: KeyValueSpec

    def __init__(
        self,
        scope: Scope,
        layer_type: LayerType | None,
        projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
        *,
        cache: KeyValueSpec | None = None,
        borrows_cache: bool = False,
        input_size: int | None = None,
        output_bias: bool | None = None,
        head_norm: type[RMSNorm] | None = None,
        norms_across_heads: bool = False,
        norms_values: bool = False,
        has_rope: bool = True,
        gated: bool = False,
        sinks: bool = False,
    ) -> None:
        config = scope.config
        spec = cache or KeyValueSpec.of(config, config.window_of(layer_type))
        if config.tower and layer_type in config.tower.two_way:
            spec = replace(spec, is_two_way=True)
        self.config = config
        self.rope_type = layer_type if has_rope else None
        self.cache_spec = spec
        self.rowwise = scope.layout.backend.rowwise
        self.scale = config.attention_scale or spec.head_dim**-0.5
        self.gated = gated
        self.norms_values = norms_values

        if len(projections) == 1:
            parts = parts_of_one_projection(projections[0], spec, scope.layout)
        else:
            names = projections[:1] if borrows_cache else projections
            parts = parts_of_separate_projections(names, spec, scope.layout, gated=gated)
        inputs = Part.whole("", input_size or config.hidden_size)
        self.qkv = Linear(scope, parts, ("heads", None), inputs=inputs, bias=config.attention_bias)

        query_heads, _ = spec.place_heads(scope.layout)
        attended = Part("", spec.num_heads * spec.head_dim, spread(query_heads, spec.head_dim))
        if output_bias is None:
            output_bias = config.attention_bias
        self.output = Linear.to_hidden(scope, output, attended, "heads", bias=output_bias)

        self.query_norm = head_norm(scope / "q_norm", spec.head_dim) if head_norm else None
        self.key_norm = head_norm(scope / "k_norm", spec.head_dim) if head_norm and not borrows_cache else None
        self.norm_across_heads = _NormAcrossHeads(scope, spec) if norms_across_heads else None
        self.sinks = Vector(scope, [Part("sinks", spec.num_heads, query_heads)], "heads") if sinks else None

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache) -> tuple[Hidden, Pool]:
        num_tokens = len(hidden)
        projected = self.qkv(hidden, entry, batch.rows)
        gate = projected.pop(1) if self.gated else None
        if self.norm_across_heads:
            projected[:2] = self.norm_across_heads(projected[0], projected[1], entry)
        queries, *stored = [part.reshape(num_tokens, -1, self.cache_spec.head_dim) for part in projected]

        queries = self._norm_and_rotate(queries, self.query_norm, entry, batch)
        if self.config.scales_by_depth:
            queries /= batch.layer + 1
        if self.config.query_growth:
            queries *= self.config.query_growth.at(batch.rope_positions, self.config.context_length)
        keys = values = None
        if stored:
            keys = self._norm_and_rotate(stored[0], self.key_norm, entry, batch)
            values = stored[-1]
            if self.norms_values:
                values = self.rowwise.norm(values, jnp.ones(values.shape[-1]), epsilon=self.config.norm_epsilon)

        attended, pool = self._attend(queries, keys, values, entry, batch, cache)
        attended = attended.reshape(num_tokens, -1)
        if gate is not None:
            attended *= self.rowwise.activate("sigmoid", gate)
        return self.output.fused(attended, entry, batch.rows), pool

    def _norm_and_rotate(self, heads: _Heads, norm: RMSNorm | None, entry: Entry, batch: Batch) -> _Heads:
        if norm:
            heads = norm(heads, entry)
        rotation = batch.rotations.get(self.rope_type)
        return self.rowwise.rotate(heads, rotation) if rotation else heads

    def _attend(
        self, queries: _Heads, keys: _Heads | None, values: _Heads | None, entry: Entry, batch: Batch, cache: LayerCache
    ) -> tuple[_Heads, Pool]:
        """Store the step's keys and values, then attend each token to the earlier tokens of its own sequence."""
        # An 8-bit pool holds keys and values divided by a scale. The queries and the result make up for it.
        cache_scales = self.config.cache_scales
        if cache_scales:
            sources = self.config.cache_sources
            by_layer = [cache_scales[sources.get(layer, layer)] for layer in range(len(cache_scales))]
            key_scale, value_scale = jnp.asarray(by_layer, jnp.float32)[batch.layer]
            queries *= key_scale
            if keys is not None and values is not None:
                keys /= key_scale
                values /= value_scale
        attended, pool = cache.kernel(
            queries,
            keys,
            values,
            cache.arrays,
            cache.table,
            cache.depth,
            scale=self.scale,
            softcap=self.config.score_cap,
            sinks=self.sinks[entry] if self.sinks else None,
        )
        if cache_scales:
            attended *= value_scale
        return attended, pool


class _NormAcrossHeads(nnx.Module):
    """One RMSNorm of all of a token's queries, and one of all its keys. Each device holds only some of the heads."""

    def __init__(self, scope: Scope, spec: KeyValueSpec) -> None:
        self.layout = scope.layout
        self.epsilon = scope.config.norm_epsilon
        query_heads, kv_heads = spec.place_heads(scope.layout)
        parts = [
            Part("q_norm.weight", spec.num_heads * spec.head_dim, spread(query_heads, spec.head_dim)),
            Part("k_norm.weight", spec.num_kv_heads * spec.head_dim, spread(kv_heads, spec.head_dim)),
        ]
        self.scales = Vector(scope, parts, "heads")
        # Padding is zero, and all KV heads are copied alike, so the mean of what is held is the true one.
        self.num_held = tuple(int((part.rows >= 0).sum()) for part in parts)

    def __call__(self, queries: Array, keys: Array, entry: Entry) -> list[Array]:
        rowwise = self.layout.backend.rowwise
        pairs = list(zip((queries, keys), jnp.split(self.scales[entry], [queries.shape[1]]), strict=True))
        if self.layout.shares("heads") == 1:
            return [rowwise.norm(part, scale, epsilon=self.epsilon) for part, scale in pairs]
        own_squares = jnp.concatenate([rowwise.weighted_sum(part[..., None], part) for part, _ in pairs], -1)
        means = rowwise.sum_over_devices(own_squares, TENSOR) / jnp.asarray(self.num_held, jnp.float32)
        roots = jnp.split(jnp.sqrt(means + self.epsilon), 2, -1)
        return [part / root * scale for (part, scale), root in zip(pairs, roots, strict=True)]


def parts_of_one_projection(name: str, spec: KeyValueSpec, layout: Layout) -> list[Part]:
    """Its rows are all the queries, then all the keys, then all the values."""
    query_heads, kv_heads = spec.place_heads(layout)
    kv_size = spec.num_kv_heads * spec.head_dim
    first_key = spec.num_heads * spec.head_dim
    first_value = first_key + kv_size
    size = first_value + kv_size
    return [
        Part(name, size, spread(query_heads, spec.head_dim)),
        Part(name, size, spread(kv_heads, spec.head_dim, start=first_key)),
        Part(name, size, spread(kv_heads, spec.head_dim, start=first_value)),
    ]


def parts_of_separate_projections(
    names: tuple[str, ...], spec: KeyValueSpec, layout: Layout, *, gated: bool
) -> list[Part]:
    """If `gated`, each head's query is followed by its gate, and the gates are a part of their own."""
    query_name, *kv_names = names
    query_heads, kv_heads = spec.place_heads(layout)
    stride = 2 * spec.head_dim if gated else spec.head_dim
    query_size = spec.num_heads * stride
    parts = [Part(query_name, query_size, spread(query_heads, spec.head_dim, stride=stride))]
    if gated:
        gate_rows = spread(query_heads, spec.head_dim, stride=stride, start=spec.head_dim)
        parts.append(Part(query_name, query_size, gate_rows))
    kv_size = spec.num_kv_heads * spec.head_dim
    kv_rows = spread(kv_heads, spec.head_dim)
    return parts + [Part(name, kv_size, kv_rows) for name in kv_names]
