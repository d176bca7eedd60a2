"""DeepSeek's multi-head latent attention, whose cache holds one short vector a token for all the heads.

Each head's keys and values are linear in a token's *latent*, but for a positional key that the heads share. So the
engine never makes them. It folds the keys' matrix into the query and the values' into the result, which is the
*absorbed* form, and attends to the latents themselves:

    score  = (query @ to_keys) . latent + positional query . positional key
    result = (sum of weight * latent) @ to_values.T

Prompts take this form too, so that a token's bits do not depend on where its prompt was cut.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxserve.models.batch import Batch
from jaxserve.models.caches import Addresses, LayerCache, PagedSpec
from jaxserve.models.config import LayerType
from jaxserve.models.layers.basic import Hidden, RMSNorm
from jaxserve.models.layers.block import Mixer
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.low_rank import LowRank
from jaxserve.models.sharding import Layout, spread
from jaxserve.models.weights import Entry, Part, Scope
from jaxserve.pallas_kernels.attention.batch import Pool
from jaxserve.pallas_kernels.attention.dense import PlainAttention
from jaxserve.pallas_kernels.attention.kernel import PagedAttention
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul

type _Heads = Float[Array, "tokens heads size"]

_INNER_NORM_EPSILON = 1e-6  # Whatever rms_norm_eps is, in DeepSeek's code and in transformers'.


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    query_rank: int | None
    """The width that queries pass through, if they do."""
    latent_dim: int
    content_dim: int
    """The part of a head's query and key that has no position."""
    rope_dim: int
    value_dim: int


@dataclass(frozen=True, kw_only=True)
class LatentSpec(PagedSpec):
    """A token's latent, and then its positional key. Every device holds all of them."""

    num_heads: int
    latent_dim: int
    rope_dim: int

    @property
    def head_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def flops_per_pair(self) -> int:
        return 2 * self.num_heads * (self.head_dim + self.latent_dim)

    def place_heads(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        return layout.place_heads(self.num_heads, 1)

    def declare(self, layout: Layout, *, layers: int, pages: int, page_size: int, dtype: Any) -> jax.ShapeDtypeStruct:
        head_dim = layout.backend.attention.pool_head_dim(self.head_dim)
        shape = (layers, pages, 1, layout.mesh.size, page_size, head_dim)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(None, None, None, "heads"))

    def for_step(self, layout: Layout, addresses: Addresses, arrays: Pool) -> PagedAttention:
        heads, _ = self.place_heads(layout)
        attention = PagedAttention(
            kernel=layout.backend.attention,
            batch=addresses.sequences,
            placement=addresses.placement,
            dtype=layout.dtype,
        )
        return attention.for_layers(arrays, heads=heads.shape[1], window=self.window, value_dim=self.latent_dim)

    def for_training(self, layout: Layout, length: int) -> PlainAttention:
        return PlainAttention(length=length, window=self.window, stored_dtype=layout.dtype, dtype=layout.operand_dtype)


class LatentAttention(Mixer):
    cache_spec: LatentSpec

    def __init__(self, scope: Scope, layer_type: LayerType | None) -> None:
        config, layout = scope.config, scope.layout
        sizes: LatentConfig = config.mixer_config
        self.config = config
        self.sizes = sizes
        self.layout = layout
        self.layer_type = layer_type
        self.cache_spec = LatentSpec(
            num_heads=config.num_heads,
            latent_dim=sizes.latent_dim,
            rope_dim=sizes.rope_dim,
            window=config.window_of(layer_type),
        )
        heads, _ = self.cache_spec.place_heads(layout)
        self.num_heads = heads.shape[1]

        def of_each_head(name: str, size: int) -> Part:
            return Part(name, config.num_heads * size, spread(heads, size))

        inner = replace(scope, config=replace(config, norm_epsilon=_INNER_NORM_EPSILON))
        narrow = [Part.whole("q_a_proj", sizes.query_rank)] if sizes.query_rank else []
        narrow.append(Part.whole("kv_a_proj_with_mqa", self.cache_spec.head_dim))
        self.compress = Linear(scope, narrow, (None, None), bias=config.attention_bias)
        self.query_norm = RMSNorm(inner / "q_a_layernorm", sizes.query_rank) if sizes.query_rank else None
        self.latent_norm = RMSNorm(inner / "kv_a_layernorm", sizes.latent_dim)

        queries = of_each_head("q_b_proj" if sizes.query_rank else "q_proj", sizes.content_dim + sizes.rope_dim)
        query_inputs = Part.whole("", sizes.query_rank or config.hidden_size)
        self.queries = Linear(scope, [queries], ("heads", None), inputs=query_inputs)

        # Absorption reads each head's rows apart, and the keys' rows the other way round. No packed layout allows that.
        plain = replace(scope, layout=replace(layout, backend=replace(layout.backend, matmul=XlaMatmul())))
        keys_and_values = of_each_head("kv_b_proj", sizes.content_dim + sizes.value_dim)
        latents = Part.whole("", sizes.latent_dim)
        self.expand = Linear(plain, [keys_and_values], ("heads", None), inputs=latents, unpacked=True)

        attended = of_each_head("", sizes.value_dim)
        self.output = Linear.to_hidden(scope, "o_proj", attended, "heads", bias=config.attention_bias)

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache) -> tuple[Hidden, Any]:
        num_tokens, rotate = len(hidden), self.layout.backend.rowwise.rotate
        *narrow_queries, compressed = self.compress(hidden, entry, batch.rows)
        query_inputs = self.query_norm(narrow_queries[0], entry) if self.query_norm else hidden
        queries = self.queries.fused(query_inputs, entry, batch.rows).reshape(num_tokens, self.num_heads, -1)
        queries, rope_queries = jnp.split(queries, [self.sizes.content_dim], -1)
        latents, rope_keys = jnp.split(compressed[:, None], [self.sizes.latent_dim], -1)

        latents = self.latent_norm(latents, entry)
        rope_queries = rotate(rope_queries, batch.rotations[self.layer_type])
        rope_keys = rotate(rope_keys, batch.rotations[self.layer_type])

        attend = self._attend_absorbed if isinstance(cache.kernel, PagedAttention) else self._attend_expanded
        attended, arrays = attend(queries, rope_queries, latents, rope_keys, entry, batch, cache)
        return self.output.fused(attended.reshape(num_tokens, -1), entry, batch.rows), arrays

    def _attend_absorbed(
        self,
        queries: _Heads,
        rope_queries: _Heads,
        latents: _Heads,
        rope_keys: _Heads,
        entry: Entry,
        batch: Batch,
        cache: LayerCache,
    ) -> tuple[_Heads, Pool]:
        # An 8-bit pool holds latents divided by a scale. The queries and the result make up for it.
        scales = self.config.cache_scales
        scale = jnp.asarray(scales, jnp.float32)[batch.layer, 0] if scales else 1.0
        queries = self._multiply_heads(queries, entry, batch, to_values=False)
        queries = jnp.concatenate([queries, rope_queries], -1) * scale
        keys = jnp.concatenate([latents, rope_keys], -1) / scale
        attended, pool = self._call_kernel(cache, queries, keys, None)
        return self._multiply_heads(attended * scale, entry, batch, to_values=True), pool

    def _attend_expanded(
        self,
        queries: _Heads,
        rope_queries: _Heads,
        latents: _Heads,
        rope_keys: _Heads,
        entry: Entry,
        batch: Batch,
        cache: LayerCache,
    ) -> tuple[_Heads, Any]:
        """Without a cache, it costs less to make each head's keys and values."""
        expanded = self.expand.fused(latents[:, 0], entry, batch.rows).reshape(len(queries), self.num_heads, -1)
        keys, values = jnp.split(expanded, [self.sizes.content_dim], -1)
        queries = jnp.concatenate([queries, rope_queries], -1)
        keys = jnp.concatenate([keys, jnp.broadcast_to(rope_keys, rope_queries.shape)], -1)
        width = max(keys.shape[-1], values.shape[-1])
        padded = [jnp.pad(heads, [(0, 0), (0, 0), (0, width - heads.shape[-1])]) for heads in (queries, keys, values)]
        attended, arrays = self._call_kernel(cache, *padded)
        return attended[..., : self.sizes.value_dim], arrays

    def _call_kernel(self, cache: LayerCache, *heads: _Heads | None) -> tuple[_Heads, Any]:
        scale = self.config.attention_scale
        return cache.kernel(*heads, cache.arrays, cache.table, cache.depth, scale=scale, softcap=None, sinks=None)

    def _multiply_heads(self, inputs: _Heads, entry: Entry, batch: Batch, *, to_values: bool) -> _Heads:
        """Take each head's query to the latents' space, or its result out of it, with any adapter's change."""
        head_rows = range(self.sizes.content_dim + self.sizes.value_dim)
        rows = head_rows[self.sizes.content_dim :] if to_values else head_rows[: self.sizes.content_dim]

        def multiply(inputs: _Heads, stack: Array, slots: Array, rows: range) -> _Heads:
            operands = inputs.astype(self.layout.operand_dtype), stack, entry, slots
            return self.layout.backend.attention.multiply_heads(*operands, rows=rows, transposed=to_values)

        def by_head(stack: Array) -> Array:
            return stack.reshape(len(stack), -1, self.num_heads, len(head_rows), stack.shape[-1])

        [matrices] = self.expand.runs
        outputs = multiply(inputs, by_head(matrices.values.get_value()), jnp.where(batch.is_real, 0, -1), rows)
        adapters, slots = self.expand.low_rank, batch.rows.adapters
        if not isinstance(adapters, LowRank) or slots is None:
            return outputs
        up = by_head(adapters.up.get_value())
        down = adapters.down.get_value()[:, :, None]
        ranks = range(up.shape[-1])
        if to_values:
            return outputs + multiply(multiply(inputs, down, slots, ranks), up, slots, rows)
        return outputs + multiply(multiply(inputs, up, slots, rows), down, slots, ranks)
