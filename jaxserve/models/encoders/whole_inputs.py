"""The forward pass over whole inputs. A model's own layers run, with an attention that needs no cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.models.batch import Batch, Rows
from jaxserve.models.caches import Addresses, Cache, CacheSpec
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders.encoder import Encoder
from jaxserve.models.encoders.head import PoolingHead
from jaxserve.models.encoders.steps import Vectors
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.kernel import Placement
from jaxserve.pallas_kernels.whole_attention_xla import UNLIMITED, Heads, Reach, owners_of

type _Kernel = Callable[..., tuple[Heads, None]]
"""Stands in for `PagedAttention`."""


class WholeInputs(NamedTuple):
    """A step's inputs, one after another. What follows the last of them is padding."""

    token_ids: Int[Array, " tokens"]
    starts: Int[Array, " inputs+1"]
    """Entries past the last input repeat the number of real tokens."""
    second_segments: Int[Array, " inputs"]
    """The position from which an input's tokens are of type 1."""
    pooled_from: Int[Array, " inputs"]
    adapters: Int[Array, " inputs"]


def pooled_outputs(model: Decoder, inputs: WholeInputs, *, page_size: int) -> Vectors:
    """Runs on each device. Rows past the last input may hold anything."""
    assert isinstance(model.head, PoolingHead)
    starts = inputs.starts
    owners = owners_of(starts, len(inputs.token_ids))
    positions = jnp.arange(len(owners)) - starts[owners]

    def of_each_token(of_each_input: Array) -> Array:
        return of_each_input.at[owners].get(mode="clip")

    lengths = jnp.diff(starts)
    short_context = model.config.rope and model.config.rope.short_context
    batch = Batch(
        token_ids=inputs.token_ids,
        positions=positions,
        rope_positions=positions,
        is_long=of_each_token(lengths) > short_context if short_context else None,
        token_types=(positions >= of_each_token(inputs.second_segments)).astype(jnp.int32),
        rows=Rows(starts[-1], of_each_token(inputs.adapters)),
    )
    specs = [spec for spec in dict.fromkeys(model.cache_specs) if isinstance(spec, KeyValueSpec)]
    backend = model.layout.backend
    kernels: dict[CacheSpec, Any]
    if model.config.is_causal and backend.whole_attention.name == "xla" and backend.attention.name != "xla":
        kernels = {spec: _through_pages(model.layout, spec, starts, positions, page_size) for spec in specs}
    else:
        kernels = {spec: _InPlace(model, spec, starts) for spec in specs}
    no_cache = Cache(pool=(None,) * len(model.cache_layout.paged), recurrent=())
    hidden, _ = model.run_layers(batch, kernels, no_cache)
    return model.head(model.head.pool(hidden, starts, inputs.pooled_from), Rows(jnp.count_nonzero(lengths)))


class _InPlace:
    """Stands in for `PagedAttention`, and reads keys and values where the layer made them."""

    def __init__(self, model: Decoder, spec: KeyValueSpec, starts: Array) -> None:
        behind = spec.window - 1 if spec.window else UNLIMITED
        self._kernel = model.layout.backend.whole_attention
        self._settings: dict[str, Any] = {
            "starts": starts,
            "reach": Reach(behind, 0 if model.config.is_causal else behind),
            "biases": model.attention_biases() if isinstance(model, Encoder) else None,
            "dtype": model.layout.operand_dtype,
        }

    def __call__(
        self, queries: Heads, keys: Heads, values: Heads, *place_in_a_cache: Any, **options: Any
    ) -> tuple[Heads, None]:
        return self._kernel(queries, keys, values, **self._settings, **options), None

    def fused(self, heads: Heads, *, scale: float) -> Heads:
        return self._kernel.fused(heads, scale=scale, **self._settings)


def _through_pages(layout: Layout, spec: KeyValueSpec, starts: Array, positions: Array, page_size: int) -> _Kernel:
    """A GPU's causal kernel reads pages. Each layer writes its own, which last only until it has attended."""
    lengths = jnp.diff(starts)
    pages_each = -(-lengths // page_size)
    first_pages = jnp.cumsum(pages_each) - pages_each
    most_pages = -(-len(positions) // page_size)
    num_pages = most_pages + len(lengths)
    sequences = RaggedBatch(
        query_starts=starts,
        context_lengths=lengths,
        slots=jnp.where(lengths > 0, jnp.arange(len(lengths)), 0),
        page_table=jnp.minimum(first_pages[:, None] + jnp.arange(most_pages), num_pages - 1),
        num_sequences=jnp.count_nonzero(lengths),
        num_decodes=jnp.int32(0),
    )
    owners = owners_of(starts, len(positions))
    pages = first_pages.at[owners].get(mode="fill", fill_value=num_pages) + positions // page_size
    addresses = Addresses(sequences, Placement(pages=pages[None], offsets=positions % page_size), positions)
    whole: Any = spec.declare(layout, layers=1, pages=num_pages, page_size=page_size, dtype=layout.dtype)
    pool = jnp.zeros(whole.sharding.shard_shape(whole.shape), whole.dtype)
    attention = spec.for_step(layout, addresses, pool)

    def attend(
        queries: Heads, keys: Heads, values: Heads, *place_in_a_cache: Any, **options: Any
    ) -> tuple[Heads, None]:
        attended, _ = attention(queries, keys, values, pool, jnp.int32(0), jnp.int32(0), **options)
        return attended, None

    return attend
