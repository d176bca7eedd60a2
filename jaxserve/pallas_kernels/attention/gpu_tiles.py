"""Tile sizes for the GPU attention kernel. The defaults follow from each card's limits; none has been timed."""

from dataclasses import dataclass

from jaxserve.pallas_kernels.gpus import architecture_of

HEAD_DIMS = (64, 96, 128, 192, 256)
MMA_ROWS = 16
"""The fewest rows that a tensor-core instruction multiplies."""
WARPS = 4
"""Warps in a block."""


@dataclass(frozen=True, kw_only=True)
class Tile:
    """How one launch of the kernel cuts up its work."""

    rows: int
    """Query rows in a block. A token has one row for each query head that shares the block's KV head."""
    keys: int
    """Keys in a chunk, which is what one turn of a block's loop consumes."""
    stages: int
    """Chunks that shared memory holds at once: one in use and the rest in flight."""
    blocks: int
    """Contexts are split until there are about this many blocks. 1 never splits."""
    min_split: int = 256
    """A context is split only if it is longer than this."""

    def __post_init__(self) -> None:
        if self.rows not in (16, 32, 64, 128):
            raise ValueError(f"A tile has 16, 32, 64 or 128 rows, not {self.rows}.")
        if self.keys < 32 or self.keys % 32:
            raise ValueError(f"A tile's keys must be a positive multiple of 32, not {self.keys}.")
        if min(self.stages, self.blocks, self.min_split) < 1:
            raise ValueError(f"stages, blocks and min_split must each be at least 1: {self}.")


@dataclass(frozen=True, kw_only=True)
class Tiles:
    """A sequence whose rows fit in one decode tile takes that tile. Any other is cut into prefill tiles."""

    decode: Tile
    prefill: Tile


def default_tiles(*, compute_capability: int, head_dim: int) -> Tiles:
    """Tiles that spill no registers and, where they can, leave room for two blocks on an SM."""
    architecture = architecture_of(compute_capability)
    processors = architecture.multiprocessors
    widest_for_long_chunks = 128 if architecture.shared_kib > 100 else 64
    keys = 64 if head_dim <= widest_for_long_chunks else 32
    return Tiles(
        decode=Tile(rows=16, keys=keys, stages=2, blocks=4 * processors),
        prefill=Tile(rows=64 if head_dim <= 128 else 32, keys=keys, stages=2, blocks=2 * processors, min_split=512),
    )
