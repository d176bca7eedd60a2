"""What a block of either attention kernel is given, and its walk over the spans of its split.

A block writes only to results and parts that are its own, so no store needs a mask. Rows past the end of a tile's
sequence hold its neighbour's queries; rows never mix, and nobody reads their results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.pallas_kernels.attention.gpu_loads import PageRing, Ref
from jaxserve.pallas_kernels.attention.gpu_plan import Work
from jaxserve.pallas_kernels.attention.gpu_softmax import Rows, Scoring, Softmax

type AttendChunk = Callable[[Array, Softmax[Array]], Softmax[Array]]


@dataclass(frozen=True, kw_only=True)
class Block:
    work: Work
    scoring: Scoring
    ring: PageRing
    queries: Ref
    """[rows, head_dim], the tile's own."""
    parts: Softmax[Ref] | None = None
    """Its KV head's, in a launch that has a merge. Any other has the next two instead."""
    result: Ref = None
    folded_sums: Ref = None
    """Where the sums of the earlier spans wait. Registers have no room for them."""

    def rows(self, offset: Array | int, count: int, layout: Any) -> Rows:
        split = self.ring.split
        return Rows(
            count=count,
            first=split.context_row + offset,
            head=self.ring.head,
            layout=layout,
            geometry=self.work.geometry,
            scoring=self.scoring,
            picture=(split.picture_start, split.picture_end) if self.work.is_two_way else None,
        )

    def attend_spans(self, rows: Rows, offset: Array | int, attend_chunk: AttendChunk) -> None:
        """Call `attend_chunk` on each of the ring's chunks in turn, for the tile's rows from `offset` on."""
        split, band = self.ring.split, pl.ds(offset, rows.count)

        def attend_span(span: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            first_chunk = jnp.maximum(self.ring.chunk_at(self.work.spans.start(span)), 0)
            end_chunk = jnp.minimum(self.ring.chunk_at(self.work.spans.start(span + 1)), self.ring.num_chunks)
            softmax = lax.fori_loop(first_chunk, end_chunk, attend_chunk, rows.nothing_seen())
            part = split.part + (span - split.first_span) * (1 - split.folds)
            sums_ref = self.folded_sums.at[band] if self.parts is None else self.parts.sums.at[part, band]

            def fold() -> Softmax[Array]:
                sums = plgpu.load(sums_ref, layout=rows.layout, optimized=False)
                return rows.fold(Softmax(*so_far, sums), softmax)

            folded = lax.cond((split.folds == 1) & (span > split.first_span), fold, lambda: softmax)
            if self.parts is None:
                is_last = span + 1 == split.end_span
                lax.cond(
                    is_last,
                    lambda: store(self.result.at[band], rows.finish(folded)),
                    lambda: store(sums_ref, folded.sums),
                )
            else:
                for ref, value in zip(self.parts, folded, strict=True):
                    store(ref.at[part, band], value)
            return folded.peak, folded.total

        lax.fori_loop(split.first_span, split.end_span, attend_span, rows.nothing_seen()[:2])


def store(ref: Ref, value: Array) -> None:
    """Write registers straight to memory, in whatever layout they have."""
    if hasattr(plgpu, "store"):  # From jax 0.12, which refuses the plain assignment.
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:
        ref[...] = value.astype(ref.dtype)
