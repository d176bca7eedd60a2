"""Turns a ragged batch into work lists for the GPU attention kernel, on the device and in plain XLA.

A *row* is one query head of one token. For each KV head, a sequence's rows are cut into *tiles*, and the keys that a
tile sees are cut into *splits*. One block attends one tile to one split:

    sequence   | a | b         | c             |
    tiles      | 0 | 1         | 2     | 3     |
    splits     | 0 | 1 | 2 | 3 | 4     | 5     | . . .

The lists' sizes are upper bounds that depend on the bucket alone. Entries past the real work are empty.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.gpu_tiles import Tile, Tiles


class Split[T](NamedTuple):
    """What a block needs to know: the columns of `Launch.splits`."""

    slot: T
    query_row: T
    """The tile's first row, counted from the start of the step's tokens."""
    context_row: T
    """The same row, counted from the start of its sequence."""
    key_start: T
    """On a page's edge."""
    key_stop: T
    """Equal to `key_start` in an empty entry."""
    place: T
    """How many of its tile's splits come before it."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Launch:
    """The work of all the sequences that use one shape of tile."""

    tile: Tile = field(metadata={"static": True})
    splits: Int[Array, "splits 6"]
    merges: Int[Array, "tiles 2"] | None
    """Each tile's first split and number of splits. None where each tile is one split."""
    serves: Bool[Array, " tokens"]
    result_rows: Int[Array, " tokens"]
    """Where each served token's first row is among the tiles' results, laid end to end."""


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The static facts, besides the tiles, that a work list is made for. Head counts are those of one device."""

    tokens: int
    heads: int
    kv_heads: int
    page_size: int
    window: int | None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Work:
    """A step's work lists. Every layer with the same geometry can use them."""

    geometry: Geometry = field(metadata={"static": True})
    launches: tuple[Launch, ...]


def plan_launches(batch: RaggedBatch, geometry: Geometry, tiles: Tiles) -> Work:
    """Share the sequences between a decode and a prefill launch, leaving out one that the bucket cannot need."""
    tokens, group = geometry.tokens, geometry.group
    counts = jnp.diff(batch.query_starts)
    sequences = len(counts)
    most_in_decode = tiles.decode.rows // group
    launches = []
    if most_in_decode > 0:
        short = jnp.where(counts <= most_in_decode, counts, 0)
        launches.append(_plan(batch, geometry, tiles.decode, short, max_tiles=min(sequences, tokens), min_tiles=1))
    if tokens > most_in_decode:
        rows = tiles.prefill.rows
        long = jnp.where(counts > most_in_decode, counts, 0)
        # Each sequence can end in a tile that holds a single row.
        max_tiles = (tokens * group + min(sequences, tokens // (most_in_decode + 1)) * (rows - 1)) // rows
        min_tiles = _divide_up(tokens * group, rows)
        launches.append(_plan(batch, geometry, tiles.prefill, long, max_tiles=max_tiles, min_tiles=min_tiles))
    return Work(geometry=geometry, launches=tuple(launches))


def _plan(
    batch: RaggedBatch,
    geometry: Geometry,
    tile: Tile,
    counts: Int[Array, " sequences"],
    *,
    max_tiles: int,
    min_tiles: int,
) -> Launch:
    """`counts` is 0 for another launch's sequences. `min_tiles` is the fewest tiles to expect from a full bucket."""
    group = geometry.group
    first_tiles, sequence, index, real = _enumerate(_divide_up(counts * group, tile.rows), max_tiles)
    context = batch.context_lengths[sequence]
    context_row = (context - counts[sequence]) * group + index * tile.rows
    key_start = jnp.zeros_like(context_row)
    if geometry.window is not None:
        oldest = jnp.maximum(context_row // group - geometry.window + 1, 0)
        key_start = oldest - oldest % geometry.page_size
    whole = Split(
        slot=batch.slots[sequence],
        query_row=batch.query_starts[sequence] * group + index * tile.rows,
        context_row=context_row,
        key_start=key_start,
        key_stop=jnp.where(real, jnp.minimum(_divide_up(context_row + tile.rows, group), context), key_start),
        place=jnp.zeros_like(key_start),
    )
    wanted = tile.blocks // geometry.kv_heads
    splits, merges = _split(whole, tile, geometry.page_size, wanted) if wanted > min_tiles else (whole, None)

    _, owner, offset, is_token = _enumerate(jnp.diff(batch.query_starts), geometry.tokens)
    serves = is_token & (counts[owner] > 0)
    return Launch(
        tile=tile,
        splits=jnp.stack(splits, axis=1),
        merges=merges,
        serves=serves,
        result_rows=jnp.where(serves, first_tiles[owner] * tile.rows + offset * group, 0),
    )


def _split(whole: Split[Array], tile: Tile, page_size: int, wanted: int) -> tuple[Split[Array], Int[Array, "tiles 2"]]:
    """Cut the tiles' keys into splits of similar length: at most `wanted` of them, plus one for each tile."""
    unit = math.lcm(tile.keys, page_size)
    units = _divide_up(whole.key_stop - whole.key_start, unit)
    longest = jnp.maximum(_divide_up(units.sum(), wanted), _divide_up(tile.min_split, unit))
    counts = _divide_up(units, longest)
    first_splits, owner, index, real = _enumerate(counts, len(units) + wanted)
    length = _divide_up(units, jnp.maximum(counts, 1))[owner] * unit
    parent = Split(*(column[owner] for column in whole))
    key_start = parent.key_start + jnp.where(real, index, 0) * length
    key_stop = jnp.where(real, jnp.minimum(key_start + length, parent.key_stop), key_start)
    splits = parent._replace(key_start=key_start, key_stop=key_stop, place=index)
    return splits, jnp.stack([first_splits, counts], axis=1)


def _enumerate(counts: Int[Array, " owners"], size: int) -> tuple[Array, Array, Array, Array]:
    """Lay `counts[i]` entries for each owner `i` end to end, in a list of `size`.

    Returns each owner's first entry, then each entry's owner, its index within that owner, and whether it is real.
    """
    ends = jnp.cumsum(counts)
    starts = ends - counts
    entries = jnp.arange(size, dtype=jnp.int32)
    # The default method is a loop, which costs a GPU several launches.
    owner = jnp.minimum(jnp.searchsorted(ends, entries, side="right", method="compare_all"), len(counts) - 1)
    return starts, owner, entries - starts[owner], entries < ends[-1]


def _divide_up[T: (int, Array)](dividend: T, divisor: T | int) -> T:
    return (dividend + divisor - 1) // divisor
