"""Hopper's prefill block: a loader warpgroup streams pages in by TMA, and two others multiply 64 rows each with wgmma.

    loader        receive c, arrive ready[c]; wait consumed[c - lag], fetch c - lag + stages
    warpgroup w   wait ready[c], Q K, arrive turns[1 - w]; softmax; wait turns[w], weights V, arrive consumed[c]

The two take turns on the tensor cores, so that one's softmax runs beside the other's products. A turn covers one
chunk's second product and the next one's first. Warpgroup 0 has the first turn.

All three count the same chunks. A warpgroup may hold the turn while it waits for chunk c + 1, which needs only c - lag
to be consumed, and both are past that. So none can deadlock. No barrier gets two phases ahead of a waiter either: a
stage is ready again only once both have consumed it, which the loader waits for, and the turns alternate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.pallas_kernels.attention.gpu_block import Block
from jaxserve.pallas_kernels.attention.gpu_loads import PageRing, Ref
from jaxserve.pallas_kernels.attention.gpu_softmax import Softmax
from jaxserve.pallas_kernels.attention.gpu_tiles import WGMMA_ROWS, Tile

_MULTIPLIERS = 2
THREADS: dict[str, Any] = {"num_threads": _MULTIPLIERS + 1, "thread_name": "attention_warpgroup"}
_LOADER_REGISTERS, _MULTIPLIER_REGISTERS = 56, 224
"""All three start with 168. A warpgroup that asked for more than the loader gives up would wait for ever."""


def scratch(tile: Tile) -> dict[str, Any]:
    return {
        "ready": plgpu.Barrier(num_barriers=tile.stages),
        "consumed": plgpu.Barrier(num_arrivals=_MULTIPLIERS, num_barriers=tile.stages),
        "turns": plgpu.Barrier(num_barriers=_MULTIPLIERS),
    }


def attend(block: Block, *, ready: Ref, consumed: Ref, turns: Ref) -> None:
    warpgroup = lax.axis_index(THREADS["thread_name"])

    @pl.when(warpgroup < _MULTIPLIERS)
    def _() -> None:
        plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
        _multiply(block, warpgroup, ready, consumed, turns)

    @pl.when(warpgroup == _MULTIPLIERS)
    def _() -> None:
        plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        _load(block.ring, ready, consumed)


def _load(ring: PageRing, ready: Ref, consumed: Ref) -> None:
    lag = ring.stages // 2  # So many chunks are ready beyond the one for whose stage it waits.
    ring.fill()

    @pl.loop(0, ring.num_chunks)
    def _(chunk: Array) -> None:
        refill = chunk - lag + ring.stages
        next_pages = ring.locate(refill)
        ring.receive_keys(chunk)
        ring.receive_values(chunk)
        plgpu.commit_smem()  # wgmma must see what was widened or zeroed.
        plgpu.barrier_arrive(ready.at[ring.stage(chunk)])

        @pl.when((chunk >= lag) & (refill < ring.num_chunks))
        def _() -> None:
            plgpu.barrier_wait(consumed.at[ring.stage(refill)])
            ring.fetch(refill, next_pages)


def _multiply(block: Block, warpgroup: Array, ready: Ref, consumed: Ref, turns: Ref) -> None:
    ring, offset = block.ring, warpgroup * WGMMA_ROWS
    rows = block.rows(offset, WGMMA_ROWS, plgpu.Layout.WGMMA)
    # From shared memory, the queries would take up a third of the bandwidth that keys and values need.
    queries = plgpu.load(block.queries.at[pl.ds(offset, WGMMA_ROWS)], layout=rows.layout, optimized=False)

    await_turn = partial(plgpu.barrier_wait, turns.at[warpgroup])
    pass_turn = partial(plgpu.barrier_arrive, turns.at[1 - warpgroup])

    def attend_chunk(chunk: Array, softmax: Softmax[Array]) -> Softmax[Array]:
        keys_ref, values_ref = ring.buffers(chunk)
        plgpu.barrier_wait(ready.at[ring.stage(chunk)])
        products = _add_product(rows.zeros(ring.chunk_keys), queries, keys_ref.transpose((1, 0)), meanwhile=pass_turn)

        softmax, weights = rows.weigh(softmax, products, ring.first_key(chunk))
        # The compiler would otherwise be free to put off the softmax until the turn has begun.
        softmax, weights = lax.optimization_barrier((softmax, weights.astype(queries.dtype)))

        await_turn()
        sums = _add_product(softmax.sums, weights, values_ref)
        plgpu.barrier_arrive(consumed.at[ring.stage(chunk)])
        pl.when((warpgroup == 0) & (chunk + 1 == ring.num_chunks))(pass_turn)
        return softmax._replace(sums=sums)

    pl.when(warpgroup == 1)(await_turn)
    block.attend_spans(rows, offset, attend_chunk)


def _add_product(sums: Array, left: Array, right_ref: Ref, meanwhile: Callable[[], None] = lambda: None) -> Array:
    """Leaving `run_state` waits for the product, and the barrier keeps every use of the result after that wait."""

    def start(sums_ref: Ref) -> None:
        plgpu.wgmma(sums_ref, left, right_ref)
        meanwhile()

    return lax.optimization_barrier(pl.run_state(start)(plgpu.ACC.init(sums)))
