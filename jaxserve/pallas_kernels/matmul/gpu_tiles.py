"""The sizes that the GPU matmul kernel aims at on each architecture: defaults, under what `gpu_check` has measured."""

from dataclasses import dataclass, replace

from jaxserve.pallas_kernels.tuning import tuned_tiles

DENSE_ENTRY = "dense"
"""Its `cost_percent` is how much longer than the library's our plain, dense products took, at worst."""
_CHEAP_PERCENT = 10


@dataclass(frozen=True, kw_only=True)
class Tiles:
    width: int = 128
    """The most outputs in a block."""
    stages: int = 4
    """The most chunks in a block's shared memory."""
    line: int = 128
    """The most bytes of each output's weights in a chunk, if the tile is short."""
    blocks: int = 2
    """A matrix is cut into enough segments for one row to give each multiprocessor about so many blocks."""
    abreast: int = 16
    """So many tiles run side by side, and find each other's weights in the L2 cache."""


_WGMMA = Tiles(width=256, stages=8, blocks=1)
_MMA = {
    8: Tiles(),
    9: Tiles(stages=6),
    10: Tiles(stages=8, blocks=3, abreast=32),  # 8 TB/s needs many loads in flight.
    12: Tiles(abreast=32),  # It has sm_86's shared memory, and over ten times its L2 cache.
}
"""By generation."""


def entry_name(*, wgmma: bool, bits: int) -> str:
    return f"{'wgmma' if wgmma else 'mma'}, {bits}-bit weights"


def tiles_for(compute_capability: int, *, wgmma: bool, bits: int) -> Tiles:
    defaults = _WGMMA if wgmma else _MMA.get(compute_capability // 10, Tiles())
    tuned = tuned_tiles("matmul", compute_capability)
    return replace(defaults, **tuned.get(entry_name(wgmma=wgmma, bits=bits), {}))


def dense_is_cheap(compute_capability: int) -> bool:
    """Whether the kernel was measured to take plain, dense products nearly as fast as the library does."""
    measured = tuned_tiles("matmul", compute_capability).get(DENSE_ENTRY)
    return measured is not None and measured["cost_percent"] < _CHEAP_PERCENT
