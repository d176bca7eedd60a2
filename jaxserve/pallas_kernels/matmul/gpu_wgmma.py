"""Sums chunks with sm_90's `wgmma`. Two *consumer* warpgroups multiply half of a block's outputs each, while a third,
the *producer*, only starts copies.

    producer   wait for emptied[s], unless s is new ─▶ TMA ─▶ filled[s]
    consumers  wait for filled[s] ─▶ multiply ─▶ wait for wgmma ─▶ emptied[s], unless s is not needed again

A barrier cannot run two phases ahead of one who waits for it, since its next phase needs that one's own arrival. A
consumer holds at most one stage while it waits for the next, so a ring of two cannot deadlock.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.matmul.gpu_loads import Ref, Ring
from jaxserve.pallas_kernels.matmul.gpu_plan import Blocking
from jaxserve.pallas_kernels.matmul.gpu_sums import SUMS, per_output, per_row, scaled, sum_dtype, zeros
from jaxserve.pallas_kernels.matmul.gpu_unpack import Unpacker, view

CONSUMERS = 2
# Each of the three warpgroups starts with 168 registers a thread. If they asked for more in all, they would hang.
_PRODUCER_REGISTERS = 24
_CONSUMER_REGISTERS = 240


def specialise(ring: Ring, warpgroup: Array, consume: Callable[[], None]) -> None:
    """Run the producer's loop or `consume`, whichever is this warpgroup's work."""
    moves_registers = ring.block.height > 32  # Without that, two blocks may fit on a multiprocessor.

    @pl.when(warpgroup == CONSUMERS)
    def _() -> None:
        if moves_registers:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        pl.loop(ring.first, ring.stop)(partial(_produce, ring))

    @pl.when(warpgroup < CONSUMERS)
    def _() -> None:
        if moves_registers:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consume()


def sum_chunks(
    ring: Ring, first: Array, stop: Array, unpack: Unpacker | None, own: pl.Slice
) -> Float[Array, "own height"]:
    """`own` are this consumer's outputs, among the block's."""
    blocking = ring.block.blocking
    shape = int(own.size), ring.block.height
    accumulator = plgpu.ACC(shape, sum_dtype(ring.stages["inputs"].dtype))

    def add_apart(chunk: Array, sums: Array) -> Array:
        stage = ring.wait(chunk)
        of_chunk = pl.run_scoped(partial(_multiply_bytes, stage, own), accumulator)
        row_scales = per_row(stage["row_scales"].at[0, : ring.block.height])
        sums += scaled(of_chunk, per_output(stage["scales"].at[0, own]), row_scales)
        _release(ring, chunk, is_read_into_registers=True)
        return sums

    def unpack_and_add(unpack: Unpacker, sums_ref: Ref) -> Array:
        @pl.loop(first, stop)
        def _(chunk: Array) -> None:
            _multiply_packed(sums_ref, ring.wait(chunk), own, unpack, blocking)
            _release(ring, chunk, is_read_into_registers=True)

        return sums_ref[...]

    def add_in_place(sums_ref: Ref) -> Array:
        """`wgmma` reads both operands from shared memory, so one chunk's is started before the last one's ends."""

        @pl.loop(first, stop)
        def _(chunk: Array) -> None:
            stage = ring.wait(chunk)
            plgpu.wgmma(sums_ref, stage["values"].at[own], stage["inputs"].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(chunk > first)(lambda: _release(ring, chunk - 1, is_read_into_registers=False))

        sums = sums_ref[...]  # This waits for the last.
        _release(ring, stop - 1, is_read_into_registers=False)
        return sums

    if blocking.sums_each_chunk:
        return lax.fori_loop(first, stop, add_apart, zeros(shape, jnp.float32))
    add_all = partial(unpack_and_add, unpack) if unpack else add_in_place
    return pl.run_scoped(add_all, accumulator).astype(jnp.float32)


def _produce(ring: Ring, chunk: Array) -> None:
    assert ring.emptied is not None
    emptied = ring.emptied.at[ring.stage_of(chunk)]
    pl.when(chunk >= ring.first + ring.length)(lambda: plgpu.barrier_wait(emptied))
    ring.fetch(chunk)


def _release(ring: Ring, chunk: Array, *, is_read_into_registers: bool) -> None:
    @pl.when(ring.is_refilled_after(chunk))
    def _() -> None:
        assert ring.emptied is not None
        if is_read_into_registers:
            plgpu.commit_smem()  # Orders those reads before TMA's writes.
        plgpu.barrier_arrive(ring.emptied.at[ring.stage_of(chunk)])


def _multiply_bytes(stage: dict[str, Ref], own: pl.Slice, sums_ref: Ref) -> Array:
    """A chunk of 8-bit weights and activations. FP8 is stored as uint8, and changes its type in registers."""
    weights = stage["values"].at[own]
    if weights.dtype != stage["inputs"].dtype:
        layout = plgpu.Layout.WGMMA_8BIT
        weights = view(plgpu.load(weights, layout=layout), layout, stage["inputs"].dtype, layout)
    plgpu.wgmma(sums_ref, weights, stage["inputs"].transpose((1, 0)))
    return sums_ref[...]


def _multiply_packed(sums_ref: Ref, stage: dict[str, Ref], own: pl.Slice, unpack: Unpacker, blocking: Blocking) -> None:
    """Unpack each strip while the one before is multiplied. Nothing is in flight afterwards."""
    codes = plgpu.load(stage["values"].at[own], layout=plgpu.Layout.MMA_LHS(stage["values"].dtype))
    columns = codes.shape[1] * blocking.strip // blocking.chunk

    def vectors(name: str, first: int) -> list[Array]:
        places = range(first, first + blocking.strip, blocking.span) if name in stage else ()
        return [per_output(stage[name].at[place // blocking.span, own]) for place in places]

    for strip, first in enumerate(range(0, blocking.chunk, blocking.strip)):
        own_codes = codes[:, strip * columns : (strip + 1) * columns]
        weights = unpack(own_codes, vectors("scales", first), vectors("zeros", first), SUMS)
        if strip:
            plgpu.wgmma_wait(0)
        plgpu.wgmma(sums_ref, weights, stage["inputs"].at[:, first : first + blocking.strip].transpose((1, 0)))
    plgpu.wgmma_wait(0)
