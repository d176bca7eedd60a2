"""Ragged paged attention in plain XLA: the fallback that the GPU's kernel and the CPU's are checked against.

Both halves walk a list of work whose length is data, so a step costs what its sequences need, whatever the
size of the pool or of the page table.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxserve.pallas_kernels.attention.batch import Pool, RaggedBatch, locate_layer, planes_per_layer
from jaxserve.pallas_kernels.attention.pool_types import from_pool

_MASKED = -1e30

type _Softmax = tuple[Array, Array, Array]
"""A softmax in progress: each row's peak score, its sum of weights and its weighted sum of values."""


@dataclass(frozen=True, kw_only=True)
class Blocking:
    """How much one turn of each loop takes on. The defaults suit a CPU's L2 cache."""

    decode_keys: int = 64
    decode_blocks: int = 16
    blocks_per_decode: int = 4
    """Caps `decode_blocks` in small buckets, where most of a full turn would be padding."""
    prefill_queries: int = 128
    prefill_keys: int = 128


CPU_BLOCKING = Blocking()
GPU_BLOCKING = Blocking(
    decode_keys=256, decode_blocks=128, blocks_per_decode=16, prefill_queries=512, prefill_keys=1024
)


def paged_attention(
    queries: Float[Array, "tokens heads head_dim"],
    pool: Pool,
    layer: Int[Array, ""],
    batch: RaggedBatch,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
    slot_offset: Int[Array, ""] | int = 0,
    value_dim: int | None = None,
    blocking: Blocking = CPU_BLOCKING,
) -> Float[Array, "tokens heads value_dim"]:
    """Attend each token to the earlier tokens of its own sequence. Padding rows come out as zeros.

    `softcap` turns each scaled score s into softcap * tanh(s / softcap). `sinks` is one more logit for each head, which
    has no value, and is neither scaled nor capped. `slot_offset` is added to each sequence's row of the page table.
    Values are cut to their first `value_dim` elements.
    """
    tokens, heads, head_dim = queries.shape
    grouped = queries.astype(jnp.float32).reshape(tokens, pool.shape[3], -1, head_dim) * scale
    sinks = None if sinks is None else sinks.astype(jnp.float32).reshape(grouped.shape[1:3])
    batch = replace(batch, slots=batch.slots + slot_offset)
    context = _Context(pool, layer, batch, window, softcap, sinks, value_dim or head_dim)
    decodes = _attend_decodes(grouped[: len(batch.slots)], context, blocking)
    return _attend_prefills(grouped, decodes, context, blocking).reshape(tokens, heads, -1).astype(queries.dtype)


@dataclass(frozen=True)
class _Context:
    """One layer's keys and values, addressed by sequence and position, and how it scores them."""

    pool: Pool
    layer: Int[Array, ""]
    batch: RaggedBatch
    window: int | None
    softcap: float | None
    sinks: Float[Array, "kv_heads group"] | None
    value_dim: int

    def capped(self, scores: Array) -> Array:
        return scores if self.softcap is None else self.softcap * jnp.tanh(scores / self.softcap)

    def first_peaks(self, shape: tuple[int, ...]) -> Float[Array, "tokens kv_heads group"]:
        """Each row's sink. A row without one starts from a score so low that the first key leaves it no weight."""
        return jnp.full(shape, _MASKED if self.sinks is None else jnp.maximum(self.sinks, _MASKED), jnp.float32)

    def whole_pages(self, tokens: int) -> int:
        return max(tokens // self.pool.shape[4], 1) * self.pool.shape[4]

    def first_visible(self, position: Array) -> Array:
        return jnp.zeros_like(position) if self.window is None else jnp.maximum(position - self.window + 1, 0)

    def read(
        self, sequences: Int[Array, " blocks"], starts: Int[Array, " blocks"], live: Bool[Array, "blocks keys"]
    ) -> tuple[Float[Array, "blocks kv_heads keys head_dim"], Float[Array, "blocks kv_heads keys value_dim"]]:
        """Gather blocks of keys and values. Values that are not live are zeroed, since 0 * NaN is NaN."""
        _, pages, planes, kv_heads, page_size, head_dim = self.pool.shape
        blocks, size = live.shape
        columns = starts[:, None] // page_size + jnp.arange(size // page_size)
        page_ids = self.batch.page_table.at[self.batch.slots[sequences][:, None], columns].get(mode="clip")
        entry, plane = locate_layer(self.pool.shape, self.layer)
        key_rows = ((entry * pages + page_ids[:, None]) * planes + plane) * kv_heads + jnp.arange(kv_heads)[:, None]
        flat = self.pool.reshape(-1, page_size, head_dim)

        def gather(rows: Array) -> Array:
            return from_pool(flat.at[rows].get(mode="clip").reshape(blocks, kv_heads, size, head_dim))

        keys = gather(key_rows)
        values = gather(key_rows + kv_heads) if planes_per_layer(self.pool.shape) == 2 else keys
        return keys, jnp.where(live[:, None, :, None], values[..., : self.value_dim], 0)


def _locate(items: Array, counts: Int[Array, " sequences"]) -> tuple[Array, Array]:
    """In a list with `counts[s]` items for each sequence s, find each item's sequence and its place there."""
    ends = jnp.cumsum(counts)
    sequences = jnp.minimum((items[..., None] >= ends).sum(-1), len(counts) - 1)
    return sequences, items - (ends - counts)[sequences]


def _start_softmax(peaks: Array, value_dim: int) -> _Softmax:
    """A softmax that has seen one score in each row, which had no value."""
    return peaks, jnp.ones_like(peaks), jnp.zeros((*peaks.shape, value_dim), jnp.float32)


def _attend_decodes(
    queries: Float[Array, "sequences kv_heads group head_dim"], context: _Context, blocking: Blocking
) -> Float[Array, "sequences kv_heads group value_dim"]:
    """Cut every decode's context into blocks, and attend to several blocks a turn, whoever they belong to."""
    batch, size = context.batch, context.whole_pages(blocking.decode_keys)
    per_turn = min(blocking.decode_blocks, blocking.blocks_per_decode * len(queries))
    lengths = batch.context_lengths
    firsts = context.first_visible(lengths - 1)
    counts = jnp.where(jnp.arange(len(lengths)) < batch.num_decodes, -(-lengths // size) - firsts // size, 0)
    num_blocks = counts.sum()

    def attend(turn: Array, softmax: _Softmax) -> _Softmax:
        peak, total, output = softmax
        blocks = turn * per_turn + jnp.arange(per_turn)
        owners, places = _locate(blocks, counts)
        starts = (firsts[owners] // size + places) * size
        positions = starts[:, None] + jnp.arange(size)
        live = (
            (blocks < num_blocks)[:, None] & (positions >= firsts[owners, None]) & (positions < lengths[owners, None])
        )
        keys, values = context.read(owners, starts, live)
        scores = context.capped(jnp.einsum("bhgd,bhkd->bhgk", queries[owners], keys))
        scores = jnp.where(live[:, None, None], scores, _MASKED)
        new_peak = peak.at[owners].max(scores.max(-1))
        weights = jnp.where(live[:, None, None], jnp.exp(scores - new_peak[owners][..., None]), 0)
        decay = jnp.exp(peak - new_peak)
        return (
            new_peak,
            (total * decay).at[owners].add(weights.sum(-1)),
            (output * decay[..., None]).at[owners].add(jnp.einsum("bhgk,bhkd->bhgd", weights, values)),
        )

    softmax = _start_softmax(context.first_peaks(queries.shape[:-1]), context.value_dim)
    _, total, output = lax.fori_loop(0, -(-num_blocks // per_turn), attend, softmax)
    return jnp.where((counts > 0)[: len(queries), None, None, None], output / total[..., None], 0)


def _attend_prefills(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    decodes: Float[Array, "sequences kv_heads group value_dim"],
    context: _Context,
    blocking: Blocking,
) -> Float[Array, "tokens kv_heads group value_dim"]:
    """Cut the other sequences' queries into tiles, each of which reads its context once."""
    tokens, kv_heads, group, head_dim = queries.shape
    batch, size = context.batch, context.whole_pages(blocking.prefill_keys)
    height = min(blocking.prefill_queries, tokens)
    query_counts = jnp.diff(batch.query_starts)
    counts = jnp.where(jnp.arange(len(query_counts)) >= batch.num_decodes, -(-query_counts // height), 0)

    def with_overhang(rows: Array) -> Array:
        return jnp.pad(rows, ((0, tokens + height - len(rows)), (0, 0), (0, 0), (0, 0)))

    queries = with_overhang(queries)
    peaks = context.first_peaks((height, kv_heads, group)).swapaxes(0, 1).reshape(kv_heads, -1)

    def attend_tile(tile: Array, result: Array) -> Array:
        owner, place = _locate(tile, counts)
        row, length = batch.query_starts[owner] + place * height, batch.context_lengths[owner]
        start = length - query_counts[owner] + place * height
        first, end = context.first_visible(start), jnp.minimum(batch.last_seen(owner, start + height - 1) + 1, length)
        rows = lax.dynamic_slice_in_dim(queries, row, height).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
        row_positions = start + jnp.arange(height * group)[:, None] // group
        last_seen = batch.last_seen(owner, row_positions)

        def attend_block(block: Array, softmax: _Softmax) -> _Softmax:
            peak, total, output = softmax
            positions = block * size + jnp.arange(size)
            live = (positions >= first) & (positions < end)
            keys, values = context.read(owner[None], (block * size)[None], live[None])
            visible = (positions <= last_seen) & (positions >= context.first_visible(row_positions))
            scores = jnp.where(visible, context.capped(jnp.einsum("hqd,hkd->hqk", rows, keys[0])), _MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1))
            weights, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
            output = output * decay[..., None] + jnp.einsum("hqk,hkd->hqd", weights, values[0])
            return new_peak, total * decay + weights.sum(-1), output

        softmax = _start_softmax(peaks, context.value_dim)
        _, total, output = lax.fori_loop(first // size, -(-end // size), attend_block, softmax)
        output = jnp.where(row_positions < length, output / total[..., None], 0)
        # The zeros that overhang this sequence land on rows that later tiles overwrite, or on padding.
        return lax.dynamic_update_slice_in_dim(
            result, output.reshape(kv_heads, height, group, -1).swapaxes(0, 1), row, 0
        )

    return lax.fori_loop(0, counts.sum(), attend_tile, with_overhang(decodes))[:tokens]
