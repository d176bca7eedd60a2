"""Tile sizes for the GPU attention kernel. The defaults follow from each card's limits, and tuned ones replace them."""

import math
from dataclasses import asdict, dataclass

from jaxserve.pallas_kernels.gpus import architecture_of
from jaxserve.pallas_kernels.tuning import Entries, tuned_tiles

HEAD_DIMS = (64, 96, 128, 192, 256, 512, 576)
WIDEST_IN_REGISTERS = 256
"""Wider queries wait in shared memory."""
MMA_ROWS = 16
"""The fewest rows that a tensor-core instruction multiplies."""
WGMMA_ROWS = 64
"""The rows that a warpgroup multiplies with wgmma."""
WARPS = 4
"""Warps in a warpgroup."""
_OTHER_SHARED_KIB = 6
"""For a chunk's weights, for barriers and reductions, and what the driver keeps."""


@dataclass(frozen=True, kw_only=True)
class Tile:
    """How one launch of the kernel shares out its work. None of it changes a result's bits."""

    rows: int
    """Query rows in a block. A token has one row for each query head that shares the block's KV head."""
    stages: int
    """Chunks that shared memory holds at once."""
    blocks: int
    """Contexts are split until there are about this many blocks. 1 never splits."""
    wgmma: bool = False
    """Two warpgroups multiply with Hopper's wgmma while a third loads. Otherwise one does both, with mma."""

    def __post_init__(self) -> None:
        if self.rows not in (16, 32, 64, 128):
            raise ValueError(f"A tile has 16, 32, 64 or 128 rows, not {self.rows}.")
        if min(self.stages, self.blocks) < 1:
            raise ValueError(f"stages and blocks must each be at least 1: {self}.")
        if self.wgmma and (self.rows != 2 * WGMMA_ROWS or self.stages < 2):  # With one stage it would deadlock.
            raise ValueError(f"A wgmma tile has 128 rows and at least 2 stages: {self}.")


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """A sequence whose rows fit in one decode tile takes that tile. Any other is cut into prefill tiles.

    `keys` and `span` fix the order of summation, so the two share them.
    """

    keys: int
    """Keys in a chunk, which is what one turn of a block's loop consumes."""
    span: int = 512
    """Keys in each of a context's first spans. Shorter ones spread a decode more widely, and slow prefill down."""
    decode: Tile
    prefill: Tile

    def __post_init__(self) -> None:
        if self.keys not in ((64, 128) if self.prefill.wgmma else (32, 64, 128)):
            raise ValueError(f"A chunk has 64 or 128 keys, or 32 without wgmma, not {self.keys}.")
        whole_pages = math.lcm(self.keys, 64)
        if self.span < 1 or self.span % whole_pages:
            raise ValueError(f"A span must be a positive multiple of {whole_pages} keys, not {self.span}.")


def takes_wgmma(*, compute_capability: int, head_dim: int) -> bool:
    """Only Hopper has it. The queries and sums of a wider head would not fit a warpgroup's registers."""
    return compute_capability == 90 and head_dim <= 128


def default_tiles(
    *, compute_capability: int, head_dim: int, fp8: bool = False, latent: bool = False, wgmma: bool = True
) -> Tiles:
    """The tuned tiles, if this case has any. `fp8` and `latent` describe the pool. `wgmma` allows that instruction."""
    if head_dim > WIDEST_IN_REGISTERS:
        return _wide_tiles(compute_capability, head_dim, fp8, latent)
    wgmma = wgmma and takes_wgmma(compute_capability=compute_capability, head_dim=head_dim)
    tuned = tuned_tiles("attention", compute_capability)
    name = _entry_name(head_dim, fp8, wgmma)
    if name not in tuned:
        return _untuned_tiles(compute_capability, head_dim, fp8, wgmma)
    decode = Tile(**tuned[f"{name}, decode"], wgmma=False)
    prefill = Tile(**tuned[f"{name}, prefill"], wgmma=wgmma)
    return Tiles(**tuned[name], decode=decode, prefill=prefill)


def tuned_entries(tiles: Tiles, *, head_dim: int, fp8: bool = False) -> Entries:
    """What a file of tuned tiles must hold for `default_tiles` to return these."""
    name = _entry_name(head_dim, fp8, tiles.prefill.wgmma)
    entries = {name: asdict(tiles)}
    for part in ("decode", "prefill"):
        tile = asdict(getattr(tiles, part))
        del tile["wgmma"], entries[name][part]
        entries[f"{name}, {part}"] = tile
    return entries


def _entry_name(head_dim: int, fp8: bool, wgmma: bool) -> str:
    return f"{'wgmma' if wgmma else 'mma'}, heads of {head_dim}, {8 if fp8 else 16}-bit pool"


def _untuned_tiles(compute_capability: int, head_dim: int, fp8: bool, wgmma: bool) -> Tiles:
    """Tiles that spill no registers. With mma they leave room for two blocks on an SM, where they can."""
    architecture = architecture_of(compute_capability)
    processors = architecture.multiprocessors
    widest_for_long_chunks = 128 if architecture.shared_kib > 100 else 64
    keys = 64 if head_dim <= widest_for_long_chunks else 32
    # A B200's SM has twice an H100's share of the memory's bandwidth, so it needs more loads in flight.
    decode_stages = 3 if compute_capability // 10 == 10 else 2
    decode = Tile(rows=16, stages=decode_stages, blocks=4 * processors)
    if wgmma:
        prefill = Tile(rows=2 * WGMMA_ROWS, stages=3 if fp8 else 4, blocks=processors, wgmma=True)
    else:
        prefill = Tile(rows=64 if head_dim <= 128 else 32, stages=2, blocks=2 * processors)
    return Tiles(keys=keys, decode=decode, prefill=prefill)


def _wide_tiles(compute_capability: int, head_dim: int, fp8: bool, latent: bool) -> Tiles:
    """Registers hold the sums of only a few such rows, and a small card's shared memory may hold only one chunk."""
    architecture = architecture_of(compute_capability)
    keys = 32
    stage_bytes = keys * head_dim * (1 if latent else 2) * (1 if fp8 else 2)
    widened_bytes = 2 * keys * head_dim if fp8 else 0

    def tile(rows: int, blocks: int) -> Tile:
        room = (architecture.shared_kib - _OTHER_SHARED_KIB) * 1024 - 2 * rows * head_dim - widened_bytes
        return Tile(rows=rows, stages=2 if room >= 2 * stage_bytes else 1, blocks=blocks)

    processors = architecture.multiprocessors
    prefill_rows = 32 if architecture.shared_kib > 100 else 16
    return Tiles(keys=keys, decode=tile(16, 4 * processors), prefill=tile(prefill_rows, 2 * processors))
