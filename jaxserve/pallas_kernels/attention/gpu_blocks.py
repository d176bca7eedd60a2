"""The two Mosaic GPU kernels: one attends tiles of queries to splits of keys, and one merges each tile's splits.

A block writes only to a result that is its own, so no store needs a mask. Rows past the end of a tile's sequence hold
its neighbour's queries; rows never mix, and nobody reads their results.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.attention.batch import Pool
from jaxserve.pallas_kernels.attention.gpu_loads import PageRing, Ref, ring_scratch, swizzled
from jaxserve.pallas_kernels.attention.gpu_plan import Geometry, Launch, Split
from jaxserve.pallas_kernels.attention.gpu_tiles import MMA_ROWS, WARPS

NO_SCORE = -1e30
"""The peak of a row that has seen no key. It is finite so that the difference of two peaks is never NaN."""
LOG2_E = math.log2(math.e)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How the products of queries and keys become a softmax's logits."""

    scale: float = field(metadata={"static": True})
    softcap: float | None = field(metadata={"static": True})
    sinks: Float[Array, "kv_heads group"] | None

    def in_base_2(self, products: Array) -> Array:
        if self.softcap is None:
            return products * (self.scale * LOG2_E)
        return jnp.tanh(products * (self.scale / self.softcap)) * (self.softcap * LOG2_E)


def attend_tiles(
    queries: Float[Array, "kv_heads rows head_dim"],
    pool: Pool,
    layer: Int[Array, ""],
    page_table: Int[Array, "slots max_pages"],
    slot_offset: Int[Array, ""],
    launch: Launch,
    geometry: Geometry,
    scoring: Scoring,
    *,
    compute_capability: int,
    interpret: Any,
) -> Float[Array, "kv_heads tiles tile_rows head_dim"]:
    """Attend every tile of a launch to its keys. The results of empty tiles are uninitialised."""
    kv_heads, _, head_dim = queries.shape
    tile, dtype, num_splits = launch.tile, queries.dtype, len(launch.splits)

    def attend(
        queries_ref: Ref,
        pool_ref: Ref,
        layer_ref: Ref,
        table_ref: Ref,
        slot_offset_ref: Ref,
        splits_ref: Ref,
        scoring: Scoring,
        results_ref: Ref,
        log_totals_ref: Ref | None = None,
        *,
        weights: Ref,
        **buffers: Ref,
    ) -> None:
        # A prompt's last tiles see the most keys, so they start first.
        index, head = num_splits - 1 - lax.axis_index("attention_item"), lax.axis_index("attention_head")
        split = Split(*(splits_ref[index, column] for column in range(len(Split._fields))))
        ring = PageRing(
            pool=pool_ref,
            pool_shape=pool.shape,
            page_table=table_ref,
            layer=layer_ref[0],
            head=head,
            split=split._replace(slot=split.slot + slot_offset_ref[0]),
            tile=tile,
            compute_capability=compute_capability,
            **buffers,
        )

        @pl.when(split.key_start < split.key_stop)
        def _() -> None:
            own_queries = queries_ref.at[head, pl.ds(split.query_row, tile.rows)]
            result, log_total = _attend_split(own_queries, ring, weights, geometry, scoring)
            _store(results_ref.at[head, index], result)
            if log_totals_ref is not None:
                _store(log_totals_ref.at[head, index], log_total)

    shape = (kv_heads, num_splits, tile.rows, head_dim)
    whole = [jax.ShapeDtypeStruct(shape, dtype)]
    partial = [jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape[:-1], jnp.float32)]
    scratch = ring_scratch(
        tile,
        page_size=geometry.page_size,
        head_dim=head_dim,
        dtype=dtype,
        pool_dtype=pool.dtype,
        tma=compute_capability >= 90,
    )
    scratch["weights"] = swizzled((tile.rows, tile.keys), dtype, math.gcd(64, tile.keys))
    kernel = _kernel(attend, whole if launch.merges is None else partial, scratch, (num_splits, kv_heads), interpret)
    results, *log_totals = kernel(
        queries,
        pool.reshape(-1, head_dim),
        layer.reshape(1),
        page_table,
        slot_offset.reshape(1),
        launch.splits,
        scoring,
    )
    return results if launch.merges is None else _merge_splits(results, log_totals[0], launch.merges, dtype, interpret)


def _attend_split(
    queries_ref: Ref, ring: PageRing, weights_ref: Ref, geometry: Geometry, scoring: Scoring
) -> list[Array]:
    """Flash attention in base 2. Returns the normalised result and the log of each row's softmax denominator."""
    tile, split, dtype, head_dim = ring.tile, ring.split, queries_ref.dtype, queries_ref.shape[1]
    m_warps = min(WARPS, tile.rows // MMA_ROWS)
    acc = plgpu.Layout.MMA_ACC(dtype, m_warps=m_warps)
    lhs = plgpu.Layout.MMA_LHS(dtype, m_warps=m_warps)
    rhs = plgpu.Layout.MMA_RHS(dtype, m_warps=m_warps)

    @pl.loop(0, jnp.minimum(tile.stages, ring.num_chunks))
    def _(chunk: Array) -> None:
        ring.fetch(chunk, ring.locate(chunk))

    queries = plgpu.load(queries_ref, layout=lhs, optimized=False)
    peak, total, result = _nothing_seen(tile.rows, head_dim, acc)
    if scoring.sinks is not None:
        peak = _sink_scores(scoring.sinks.at[ring.head], split, tile.rows, acc.reduce(1))

    def attend_chunk(chunk: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, result = carry
        next_pages = ring.locate(chunk + tile.stages)
        keys_ref, values_ref = ring.take(chunk)
        first_key = split.key_start + chunk * tile.keys
        pl.when(first_key + tile.keys > split.key_stop)(lambda: _clear_from(values_ref, split.key_stop - first_key))

        # Both products take their right operand in strips: a whole one can fill half of a thread's registers.
        scores = _full((tile.rows, tile.keys), 0, acc)
        for strip in _strips(head_dim, 64):
            keys = plgpu.load(keys_ref.at[:, strip].transpose((1, 0)), layout=rhs)
            scores = plgpu.mma(scores, queries[:, strip], keys)
        scores = _hide_unseen(scoring.in_base_2(scores), split.context_row, first_key, geometry, acc)

        new_peak = jnp.maximum(peak, scores.max(axis=1))
        decay = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores - _widen(new_peak, tile.keys, acc))
        total = total * decay + weights.sum(axis=1)
        weights_ref[...] = weights.astype(dtype)  # No cast leads from the accumulator's layout to an operand's.
        result *= _widen(decay, head_dim, acc)
        weights = plgpu.load(weights_ref, layout=lhs)
        for strip in _strips(tile.keys, 32):
            result = plgpu.mma(result, weights[:, strip], plgpu.load(values_ref.at[strip], layout=rhs))
        pl.when(chunk + tile.stages < ring.num_chunks)(lambda: ring.fetch(chunk + tile.stages, next_pages))
        return new_peak, total, result

    peak, total, result = lax.fori_loop(0, ring.num_chunks, attend_chunk, (peak, total, result))
    return [result * _widen(1 / total, head_dim, acc), peak + jnp.log2(total)]


def _sink_scores(sinks_ref: Ref, split: Split[Array], rows: int, layout: Any) -> Array:
    """Each row's sink, in base 2. Only a tile's first split has it, so that a merge counts it once."""
    [group] = sinks_ref.shape
    members = lax.rem(split.context_row + _iota((rows,), 0, layout), group)
    scores = _full((rows,), NO_SCORE, layout)
    for member in range(group):
        sink = jnp.where(split.place == 0, sinks_ref[member] * LOG2_E, NO_SCORE)
        scores = jnp.where(members == member, sink, scores)
    return jnp.maximum(scores, NO_SCORE)


def _hide_unseen(scores: Array, first_row: Array, first_key: Array, geometry: Geometry, layout: Any) -> Array:
    """Mask the keys that are after a row's token or before its window. Most chunks have none, and skip the work.

    A split ends on a chunk's edge or after its tile's last token, so this also hides all that is past its end.
    """
    (rows, keys), group, window = scores.shape, geometry.group, geometry.window
    has_unseen = first_key + keys - 1 > lax.div(first_row, group)
    if window is not None:
        has_unseen |= first_key <= lax.div(first_row + rows - 1, group) - window

    def hide() -> Array:
        # Two-dimensional iotas would hold a register for each score, for the whole loop.
        positions = lax.div(first_row + _iota((rows,), 0, layout.reduce(1)), group)
        offsets = lax.broadcast_in_dim(_iota((keys,), 0, layout.reduce(0)), scores.shape, (1,))
        ages = _widen(positions - first_key, keys, layout) - plgpu.layout_cast(offsets, layout)
        return jnp.where(ages >= 0 if window is None else (ages >= 0) & (ages < window), scores, -jnp.inf)

    return lax.cond(has_unseen, hide, lambda: scores)


def _clear_from(values_ref: Ref, first_stale: Array) -> None:
    """Zero the values past a split's end. Their weights are zero, but they may be NaN."""
    layout = plgpu.Layout.MMA_ACC(values_ref.dtype, m_warps=1)

    @pl.loop(lax.div(first_stale, MMA_ROWS), values_ref.shape[0] // MMA_ROWS)
    def _(band: Array) -> None:
        band_ref = values_ref.at[pl.ds(band * MMA_ROWS, MMA_ROWS)]
        values = plgpu.load(band_ref, layout=layout)
        is_real = _iota(values.shape, 0, layout) < first_stale - band * MMA_ROWS
        band_ref[...] = jnp.where(is_real, values, jnp.zeros_like(values))


def _merge_splits(
    results: Float[Array, "kv_heads splits tile_rows head_dim"],
    log_totals: Float[Array, "kv_heads splits tile_rows"],
    merges: Int[Array, "tiles 2"],
    dtype: DTypeLike,
    interpret: Any,
) -> Float[Array, "kv_heads tiles tile_rows head_dim"]:
    """Average each tile's splits, weighted by their softmax denominators. A block takes one band of 16 rows."""
    kv_heads, _, rows, head_dim = results.shape
    bands = rows // MMA_ROWS
    layout = plgpu.Layout.MMA_ACC(dtype, m_warps=1)
    at_once = 4  # The loop is bound by the latency of its loads, so each turn has several in flight.

    def merge(results_ref: Ref, log_totals_ref: Ref, merges_ref: Ref, merged_ref: Ref) -> None:
        item, head = lax.axis_index("attention_item"), lax.axis_index("attention_head")
        tile, band = lax.div(item, bands), pl.ds(lax.rem(item, bands) * MMA_ROWS, MMA_ROWS)
        first, count = merges_ref[tile, 0], merges_ref[tile, 1]

        def add_splits(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, merged = carry
            for offset in range(at_once):
                index = turn * at_once + offset
                place = (head, first + jnp.minimum(index, count - 1), band)
                result = plgpu.load(results_ref.at[place], layout=layout, optimized=False)
                log_total = plgpu.load(log_totals_ref.at[place], layout=layout.reduce(1), optimized=False)
                new_peak = jnp.maximum(peak, log_total)
                decay = jnp.exp2(peak - new_peak)
                weight = jnp.exp2(log_total - new_peak) * jnp.where(index < count, 1.0, 0.0)
                merged = merged * _widen(decay, head_dim, layout) + result * _widen(weight, head_dim, layout)
                peak, total = new_peak, total * decay + weight
            return peak, total, merged

        @pl.when(count > 0)
        def _() -> None:
            turns = lax.div(count + at_once - 1, at_once)
            _, total, merged = lax.fori_loop(0, turns, add_splits, _nothing_seen(MMA_ROWS, head_dim, layout))
            _store(merged_ref.at[head, tile, band], merged * _widen(1 / total, head_dim, layout))

    out_type = jax.ShapeDtypeStruct((kv_heads, len(merges), rows, head_dim), dtype)
    return _kernel(merge, out_type, {}, (len(merges) * bands, kv_heads), interpret)(results, log_totals, merges)


def _kernel(
    body: Callable[..., None], out_type: Any, scratch: dict[str, Any], grid: tuple[int, int], interpret: Any
) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=grid,
        grid_names=("attention_item", "attention_head"),
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )


def _nothing_seen(rows: int, head_dim: int, layout: Any) -> tuple[Array, Array, Array]:
    """The peak, total and result with which a running softmax starts: those of one score that has no value.

    That score is too low to keep any weight beside a real one, in a split or in a merge. A sink may take its place.
    """
    column = layout.reduce(1)
    return _full((rows,), NO_SCORE, column), _full((rows,), 1, column), _full((rows, head_dim), 0, layout)


def _strips(size: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


def _full(shape: tuple[int, ...], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _iota(shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def _widen(column: Array, width: int, layout: Any) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(column, (len(column), width), (0,)), layout)


def _store(ref: Ref, value: Array) -> None:
    """Write registers straight to global memory."""
    if hasattr(plgpu, "store"):  # From jax 0.12, which refuses the plain assignment.
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)
