"""The two Mosaic GPU kernels of a launch: one attends tiles to splits of keys, and one merges their parts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.attention import gpu_mma, gpu_wgmma
from jaxserve.pallas_kernels.attention.batch import Pool
from jaxserve.pallas_kernels.attention.gpu_block import Block, store
from jaxserve.pallas_kernels.attention.gpu_loads import PageRing, Ref, ring_scratch, swizzled
from jaxserve.pallas_kernels.attention.gpu_plan import Geometry, Launch, Merge, Split, Work
from jaxserve.pallas_kernels.attention.gpu_softmax import NO_SCORE, Rows, Scoring, Softmax
from jaxserve.pallas_kernels.attention.gpu_tiles import MMA_ROWS, WIDEST_IN_REGISTERS

_ITEM, _HEAD = "attention_item", "attention_head"


def attend_tiles(
    queries: Float[Array, "kv_heads rows head_dim"],
    pool: Pool,
    layer: Int[Array, ""],
    page_table: Int[Array, "slots max_pages"],
    slot_offset: Int[Array, ""],
    launch: Launch,
    work: Work,
    scoring: Scoring,
    *,
    compute_capability: int,
    interpret: Any,
) -> Float[Array, "kv_heads tiles tile_rows value_dim"]:
    """Attend every tile of a launch to its keys. The results of empty tiles are uninitialised."""
    kv_heads, _, head_dim = queries.shape
    tile, dtype, num_splits = launch.tile, queries.dtype, len(launch.splits)
    value_dim = work.geometry.value_dim

    def attend(
        queries_ref: Ref,
        pool_ref: Ref,
        layer_ref: Ref,
        table_ref: Ref,
        slot_offset_ref: Ref,
        splits_ref: Ref,
        scoring: Scoring,
        *outputs: Ref,
        ring_buffers: dict[str, Ref],
        own_buffers: dict[str, Ref],
        folded_sums: Ref = None,
    ) -> None:
        # A prompt's last tiles see the most keys, so they start first.
        index, head = num_splits - 1 - lax.axis_index(_ITEM), lax.axis_index(_HEAD)
        split = Split(*(splits_ref[index, column] for column in range(len(Split._fields))))
        ring = PageRing(
            pool=pool_ref,
            pool_shape=pool.shape,
            page_table=table_ref,
            layer=layer_ref[0],
            head=head,
            split=split._replace(slot=split.slot + slot_offset_ref[0]),
            value_dim=value_dim,
            compute_capability=compute_capability,
            **ring_buffers,
        )

        @pl.when(split.key_start < split.key_stop)
        def _() -> None:
            targets: dict[str, Any]
            if launch.merges is None:
                sums_ref = outputs[1].at[head, index] if folded_sums is None else folded_sums
                targets = {"result": outputs[0].at[head, index], "folded_sums": sums_ref}
            else:
                targets = {"parts": Softmax(*(ref.at[head] for ref in outputs))}
            own_queries = queries_ref.at[head, pl.ds(split.query_row, tile.rows)]
            block = Block(work=work, scoring=scoring, ring=ring, queries=own_queries, **targets)
            (gpu_wgmma if tile.wgmma else gpu_mma).attend(block, **own_buffers)

    scratch: dict[str, Any] = {
        "ring_buffers": ring_scratch(tile, work, dtype=dtype, pool=pool, tma=compute_capability >= 90),
        "own_buffers": gpu_wgmma.scratch(tile) if tile.wgmma else gpu_mma.scratch(tile, work, dtype),
    }
    column = jax.ShapeDtypeStruct((kv_heads, launch.num_parts, tile.rows), jnp.float32)
    sums = jax.ShapeDtypeStruct((*column.shape, value_dim), jnp.float32)
    result = jax.ShapeDtypeStruct(sums.shape, dtype)
    if launch.merges is not None:
        out_types = [column, column, sums]
    elif tile.wgmma:  # It has an SM to itself, and so the room to fold in shared memory.
        out_types = [result]
        scratch["folded_sums"] = swizzled((tile.rows, value_dim), jnp.float32, 32)
    else:
        out_types = [result, sums]
    threads = gpu_wgmma.THREADS if tile.wgmma else {}
    kernel = _kernel(attend, out_types, (num_splits, kv_heads), interpret, scratch_types=scratch, **threads)
    flat_pool = pool.reshape(-1, head_dim)
    outputs = kernel(queries, flat_pool, layer.reshape(1), page_table, slot_offset.reshape(1), launch.splits, scoring)
    if launch.merges is None:
        return outputs[0]
    return _merge_parts(Softmax(*outputs), launch.merges, work.geometry, scoring, dtype, interpret)


def _merge_parts(
    parts: Softmax[Array],
    merges: Int[Array, "tiles 3"],
    geometry: Geometry,
    scoring: Scoring,
    dtype: DTypeLike,
    interpret: Any,
) -> Float[Array, "kv_heads tiles tile_rows value_dim"]:
    """Fold each tile's parts in order, and finish it. A block takes one band of 16 rows."""
    kv_heads, _, tile_rows, value_dim = parts.sums.shape
    bands = tile_rows // MMA_ROWS
    layout = plgpu.Layout.MMA_ACC(dtype, m_warps=1)
    layouts = Softmax(peak=layout.reduce(1), total=layout.reduce(1), sums=layout)
    # The loop is bound by the latency of its loads, so each turn has as many in flight as the registers hold.
    at_once = 4 if value_dim <= WIDEST_IN_REGISTERS else 1

    def merge_band(parts_refs: Softmax[Ref], merges_ref: Ref, scoring: Scoring, results_ref: Ref) -> None:
        item, head = lax.axis_index(_ITEM), lax.axis_index(_HEAD)
        tile, offset = lax.div(item, bands), lax.rem(item, bands) * MMA_ROWS
        band = pl.ds(offset, MMA_ROWS)
        merge = Merge(*(merges_ref[tile, column] for column in range(len(Merge._fields))))
        first_row = merge.context_row + offset
        rows = Rows(count=MMA_ROWS, first=first_row, head=head, layout=layout, geometry=geometry, scoring=scoring)

        def read_part(index: Array) -> Softmax[Array]:
            """Past the last part it reads that one again, and gives it no weight."""
            place = (head, merge.first_part + jnp.minimum(index, merge.num_parts - 1), band)
            pairs = zip(parts_refs, layouts, strict=True)
            part = Softmax(*(plgpu.load(ref.at[place], layout=layout, optimized=False) for ref, layout in pairs))
            return part._replace(peak=jnp.minimum(part.peak, jnp.where(index < merge.num_parts, jnp.inf, NO_SCORE)))

        def fold_parts(turn: Array, softmax: Softmax[Array]) -> Softmax[Array]:
            for index in range(at_once):
                softmax = rows.fold(softmax, read_part(turn * at_once + index))
            return softmax

        @pl.when(merge.num_parts > 0)
        def _() -> None:
            turns = lax.div(merge.num_parts + at_once - 1, at_once)
            softmax = lax.fori_loop(0, turns, fold_parts, rows.nothing_seen())
            store(results_ref.at[head, tile, band], rows.finish(softmax))

    out_type = jax.ShapeDtypeStruct((kv_heads, len(merges), tile_rows, value_dim), dtype)
    return _kernel(merge_band, out_type, (len(merges) * bands, kv_heads), interpret)(parts, merges, scoring)


def _kernel(
    body: Callable[..., None], out_type: Any, grid: tuple[int, int], interpret: Any, **options: Any
) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        out_type=out_type,
        grid=grid,
        grid_names=(_ITEM, _HEAD),
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
        **options,
    )
