"""The data that every attention kernel reads: the page pool's layout and a step's ragged batch.

The pool holds every layer's keys and values in one array, so that a kernel takes the whole of it
and a layer index, and no slice is ever copied:

    pool[entry, page, plane, kv_head, offset in page, head_dim]

    planes    1    latents, each of which is a key and begins with its value
              2    keys, values
              4    one layer's keys and values, then the next one's; and so on

A step's tokens lie on one flat axis, sequence after sequence, decodes first, then padding:

    tokens           | a | b | c c c c c | d d d | . . |
    query_starts       0   1   2           7       10 10 ...
    num_decodes = 2, num_sequences = 4

A sequence's tokens in a step are the last ones of its context, and their keys and values are in the
pool before attention runs. Anything else in the pool may be NaN, including the rest of a sequence's
last page, and a page table's entries past a sequence's end name arbitrary (but existing) pages.
With a window, so do its entries for the pages that lie wholly before the window of the sequence's
first token in the step.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

type Pool = Shaped[Array, "entries pages planes kv_heads page_size head_dim"]
"""Floats, or bytes that hold 8-bit floats: see `pool_types`."""


def planes_per_layer(pool_shape: tuple[int, ...]) -> int:
    return min(pool_shape[2], 2)


def locate_layer(pool_shape: tuple[int, ...], layer: Int[Array, ""]) -> tuple[Array, Array | int]:
    """A layer's entry, and the plane of its keys. Kernels can call this."""
    layers_per_entry = pool_shape[2] // 2
    if layers_per_entry <= 1:
        return layer, 0
    return lax.div(layer, layers_per_entry), 2 * lax.rem(layer, layers_per_entry)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RaggedBatch:
    """Where each sequence's tokens and pages are. Only the arrays' sizes are compile keys."""

    query_starts: Int[Array, " sequences+1"]
    """Entries past the last sequence repeat the number of real tokens."""
    context_lengths: Int[Array, " sequences"]
    """Tokens so far, this step's included; 0 past the last sequence."""
    slots: Int[Array, " sequences"]
    """Each sequence's row of the page table, less the kernel's `slot_offset`; 0 past the last sequence."""
    page_table: Int[Array, "slots max_pages"]
    num_sequences: Int[Array, ""]
    num_decodes: Int[Array, ""]
    """This many leading sequences have exactly one token. Later ones have one or more."""
    two_way: Int[Array, "sequences 2"] | None = None
    """The positions at which a picture starts and ends. Its tokens see to its end, which is within the context."""

    def last_seen(self, sequence: Array, position: Array) -> Array:
        """The last position that a token sees."""
        if self.two_way is None:
            return position
        start, end = self.two_way[sequence, 0], self.two_way[sequence, 1]
        return jnp.where(position >= start, jnp.maximum(position, end - 1), position)
