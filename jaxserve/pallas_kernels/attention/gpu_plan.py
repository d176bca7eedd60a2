"""Turns a ragged batch into work lists for the GPU attention kernel, on the device and in plain XLA.

A *row* is one query head of one token. For each KV head, a sequence's rows are cut into *tiles*. Its keys are cut into
*spans*, at positions that never change. A row's result is that of each span by itself, *folded* together in order.

One block attends one tile to one *split*, which is a run of spans. A tile's first block folds its spans as it goes,
into one *part*. Any other leaves a part for each span, and a merge folds those in. So splits follow the batch, and
the order of summation does not:

    spans    | 0 | 1 | 2 | 3 | 4     | 5     | 6     |
    splits   | 0             | 1             | 2     |
    parts    | 0             | 1     | 2     | 3     |

The lists' sizes are upper bounds that depend on the bucket alone. Entries past the real work are empty.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.gpu_tiles import Tile, Tiles

_BLOCKS_PER_DOUBLING = 96
"""Spans lengthen so slowly that the last half of one long context still makes this many blocks."""
_SPARE_PART_BYTES = 128 << 20
"""What a launch's parts may take, beyond one for each tile."""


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
    """No more than `key_start` in an empty entry."""
    first_span: T
    end_span: T
    part: T
    """The first that it writes."""
    folds: T
    """1 in a tile's first split, and 0 in the others."""
    picture_start: T
    picture_end: T
    """From `RaggedBatch.two_way`."""


class Merge[T](NamedTuple):
    """The columns of `Launch.merges`."""

    first_part: T
    num_parts: T
    context_row: T


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Launch:
    """The work of all the sequences that use one shape of tile."""

    tile: Tile = field(metadata={"static": True})
    num_parts: int = field(metadata={"static": True})
    splits: Int[Array, "splits 11"]
    merges: Int[Array, "tiles 3"] | None
    """None where each tile is one split."""
    serves: Bool[Array, " tokens"]
    result_rows: Int[Array, " tokens"]
    """Where each served token's first row is among the tiles' results, laid end to end."""


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The static facts, besides the tiles, that a work list is made for. Head counts are those of one device."""

    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    page_size: int
    window: int | None

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads


@dataclass(frozen=True, kw_only=True)
class Spans:
    """The first 2 * `per_doubling` spans are the shortest. Then their length doubles whenever the position does."""

    shortest: int
    per_doubling: int

    def start(self, span: Array) -> Array:
        """A span's first key. Kernels can call this."""
        doublings = jnp.maximum(lax.div(span, self.per_doubling) - 1, 0)
        return ((span - doublings * self.per_doubling) << doublings) * self.shortest

    def holding(self, key: Array) -> Array:
        units = key // self.shortest
        doublings = jnp.maximum(31 - lax.clz(units // self.per_doubling), 0)
        return doublings * self.per_doubling + (units >> doublings)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Work:
    """A step's work lists. Every layer with the same geometry can use them."""

    geometry: Geometry = field(metadata={"static": True})
    chunk_keys: int = field(metadata={"static": True})
    spans: Spans = field(metadata={"static": True})
    is_two_way: bool = field(metadata={"static": True})
    launches: tuple[Launch, ...]


def plan_launches(batch: RaggedBatch, geometry: Geometry, tiles: Tiles) -> Work:
    """Share the sequences between a decode and a prefill launch, leaving out one that the bucket cannot need."""
    tokens, group = geometry.tokens, geometry.group
    spans = Spans(shortest=tiles.span, per_doubling=_divide_up(_BLOCKS_PER_DOUBLING, geometry.kv_heads))
    counts = jnp.diff(batch.query_starts)
    sequences = len(counts)
    most_in_decode = tiles.decode.rows // group
    launches = []
    if most_in_decode > 0:
        short = jnp.where(counts <= most_in_decode, counts, 0)
        max_tiles = min(sequences, tokens)
        launches.append(_plan(batch, geometry, spans, tiles.decode, short, max_tiles=max_tiles, min_tiles=1))
    if tokens > most_in_decode:
        rows = tiles.prefill.rows
        long = jnp.where(counts > most_in_decode, counts, 0)
        # Each sequence can end in a tile that holds a single row.
        max_tiles = (tokens * group + min(sequences, tokens // (most_in_decode + 1)) * (rows - 1)) // rows
        min_tiles = _divide_up(tokens * group, rows)
        launches.append(_plan(batch, geometry, spans, tiles.prefill, long, max_tiles=max_tiles, min_tiles=min_tiles))
    is_two_way = batch.two_way is not None
    return Work(geometry=geometry, chunk_keys=tiles.keys, spans=spans, is_two_way=is_two_way, launches=tuple(launches))


def _plan(
    batch: RaggedBatch,
    geometry: Geometry,
    spans: Spans,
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
    last_seen = batch.last_seen(sequence, _divide_up(context_row + tile.rows, group) - 1)
    key_stop = jnp.where(real, jnp.minimum(last_seen + 1, context), key_start)
    picture = jnp.zeros((max_tiles, 2), jnp.int32) if batch.two_way is None else batch.two_way[sequence]
    first_span = spans.holding(key_start)
    splits = Split(
        slot=batch.slots[sequence],
        query_row=batch.query_starts[sequence] * group + index * tile.rows,
        context_row=context_row,
        key_start=key_start,
        key_stop=key_stop,
        first_span=first_span,
        end_span=jnp.where(real, spans.holding(key_stop - 1) + 1, first_span),
        part=jnp.arange(max_tiles, dtype=jnp.int32),
        folds=jnp.ones_like(key_start),
        picture_start=picture[:, 0],
        picture_end=picture[:, 1],
    )
    wanted = tile.blocks // geometry.kv_heads
    merges = None
    spare_parts = 0
    if wanted > min_tiles:
        spare_parts = _SPARE_PART_BYTES // (geometry.kv_heads * tile.rows * geometry.value_dim * 4)
        spare_parts = min(spare_parts, wanted * 4 * spans.per_doubling)  # Small launches have no use for more.
        splits, merges = _split(splits, spans, wanted, spare_parts)

    _, owner, offset, is_token = _enumerate(jnp.diff(batch.query_starts), geometry.tokens)
    serves = is_token & (counts[owner] > 0)
    return Launch(
        tile=tile,
        num_parts=max_tiles + spare_parts,
        splits=jnp.stack(splits, axis=1),
        merges=None if merges is None else jnp.stack(merges, axis=1),
        serves=serves,
        result_rows=jnp.where(serves, first_tiles[owner] * tile.rows + offset * group, 0),
    )


def _split(whole: Split[Array], spans: Spans, wanted: int, spare_parts: int) -> tuple[Split[Array], Merge[Array]]:
    """Cut the tiles' keys into splits of similar length: at most `wanted` of them, plus one for each tile.

    Where the parts would be too many, a tile's first split takes more than its share of the keys.
    """
    lengths = whole.key_stop - whole.key_start
    units = _divide_up(lengths, spans.shortest)
    longest = jnp.maximum(_divide_up(units.sum(), wanted), 1)
    allowed_parts = spare_parts // jnp.maximum((units > longest).sum(), 1)
    earliest_cut = jnp.maximum(whole.first_span + 1, whole.end_span - allowed_parts)
    counts = jnp.minimum(_divide_up(units, longest), whole.end_span - earliest_cut + 1)

    def cut(tile: Array, index: Array | int) -> Array:
        """The span at which a tile's split number `index` begins, or its last one ends."""
        even_share = _divide_up(lengths, jnp.maximum(counts, 1))[tile]
        span = spans.holding(whole.key_start[tile] + index * even_share + spans.shortest // 2)
        span = jnp.clip(span, earliest_cut[tile] + index - 1, whole.end_span[tile] - (counts[tile] - index))
        span = jnp.where(index >= counts[tile], whole.end_span[tile], span)
        return jnp.where(index == 0, whole.first_span[tile], span)

    first_cut = cut(jnp.arange(len(counts)), 1)
    num_parts = jnp.where(counts > 0, 1 + whole.end_span - first_cut, 0)
    first_part = jnp.cumsum(num_parts) - num_parts

    _, owner, index, real = _enumerate(counts, len(counts) + wanted)
    parent = Split(*(column[owner] for column in whole))
    first_span = cut(owner, index)
    end_span = cut(owner, index + 1)
    splits = parent._replace(
        key_start=jnp.maximum(spans.start(first_span), parent.key_start),
        key_stop=jnp.where(real, jnp.minimum(spans.start(end_span), parent.key_stop), 0),
        first_span=first_span,
        end_span=end_span,
        part=first_part[owner] + jnp.where(index == 0, 0, 1 + first_span - first_cut[owner]),
        folds=(index == 0).astype(jnp.int32),
    )
    return splits, Merge(first_part=first_part, num_parts=num_parts, context_row=whole.context_row)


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
