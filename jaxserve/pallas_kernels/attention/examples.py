"""Made-up steps, for checking and timing attention kernels on the device that will run them."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxserve.pallas_kernels.attention.batch import Pool, RaggedBatch
from jaxserve.pallas_kernels.attention.pool_types import to_pool


def example_step(
    lengths: list[tuple[int, int]],
    *,
    kv_heads: int,
    group: int,
    head_dim: int,
    page_size: int,
    dtype: Any,
    pool_dtype: Any = None,
    planes: int = 2,
) -> tuple[Array, Pool, Array, RaggedBatch]:
    """A kernel's arguments, from each sequence's tokens in the step and its context.

    Pages are scattered, and everything in the pool that no sequence owns is NaN. `pool_dtype` defaults to `dtype`.
    """
    counts, contexts = np.array(lengths, np.int32).T
    owned = np.arange(-(-contexts.max() // page_size)) * page_size < contexts[:, None]
    table = np.zeros(owned.shape, np.int32)
    table[owned] = 1 + np.random.default_rng(0).permutation(owned.sum())
    filled = np.zeros(1 + owned.sum(), np.int32)
    filled[table[owned]] = (contexts[:, None] - np.arange(table.shape[1]) * page_size)[owned]
    tokens = max(1 << (int(counts.sum()) - 1).bit_length(), 8)

    @jax.jit
    def draw(filled: Array) -> tuple[Array, Pool]:
        query_key, pool_key = jax.random.split(jax.random.key(0))
        pool = jax.random.normal(pool_key, (2, len(filled), planes, kv_heads, page_size, head_dim), dtype)
        live = (jnp.arange(page_size) < filled[:, None])[:, None, None, :, None]
        pool = to_pool(jnp.where(live, pool, jnp.nan), dtype if pool_dtype is None else pool_dtype)
        return jax.random.normal(query_key, (tokens, kv_heads * group, head_dim), dtype), pool

    batch = RaggedBatch(
        query_starts=jnp.asarray(np.cumsum([0, *counts], dtype=np.int32)),
        context_lengths=jnp.asarray(contexts),
        slots=jnp.asarray(np.arange(len(lengths), dtype=np.int32)),
        page_table=jnp.asarray(table),
        num_sequences=jnp.int32(len(lengths)),
        num_decodes=_count_decodes(counts),
    )
    queries, pool = draw(filled)
    last_layer = max(planes, 2) - 1
    return queries, pool, jnp.int32(last_layer), batch


def with_pictures(batch: RaggedBatch) -> RaggedBatch:
    """The middle of each sequence's tokens in the step becomes a picture that is seen both ways."""
    counts, ends = np.diff(batch.query_starts), np.asarray(batch.context_lengths)
    return replace(batch, two_way=jnp.asarray(np.stack([ends - counts + counts // 5, ends - counts // 7], 1)))


def recut(batch: RaggedBatch, pieces: list[tuple[int, int, int]]) -> tuple[np.ndarray, RaggedBatch]:
    """Another step over the same pool, and which of the old step's tokens it has.

    Each piece is a sequence and a range of its tokens in the old step, and becomes a sequence of the new one.
    """
    sequences, starts, stops = np.array(pieces, np.int32).T
    query_starts, counts = np.asarray(batch.query_starts), stops - starts
    past_lengths = np.asarray(batch.context_lengths) - np.diff(query_starts)
    tokens = np.concatenate([query_starts[sequence] + np.arange(start, stop) for sequence, start, stop in pieces])
    return tokens, replace(
        batch,
        query_starts=jnp.asarray(np.cumsum([0, *counts], dtype=np.int32)),
        context_lengths=jnp.asarray(past_lengths[sequences] + stops),
        slots=jnp.asarray(np.asarray(batch.slots)[sequences]),
        num_sequences=jnp.int32(len(pieces)),
        num_decodes=_count_decodes(counts),
    )


def _count_decodes(counts: np.ndarray) -> Array:
    return jnp.int32(len(list(takewhile(lambda count: count == 1, counts))))
