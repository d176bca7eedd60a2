"""Shares a product between the blocks of a GPU. It needs only shapes, and none of Mosaic."""

import math
from dataclasses import dataclass

from jaxserve.pallas_kernels.gpus import ARCHITECTURES
from jaxserve.pallas_kernels.matmul.matrix import Matrix

HEIGHTS = 8, 16, 32, 64, 128
BAND = 64
"""The outputs that a block's four warps multiply at once."""

_CACHE_LINE = 128
_LEAST_SPLIT = 512
_TILES_ABREAST = 16


@dataclass(frozen=True, kw_only=True)
class Blocking:
    """A block multiplies one tile of rows by `width` outputs, over one split of the inputs, a chunk at a time."""

    width: int
    chunk: int
    span: int
    """So many neighbouring inputs of a chunk are sure to share a scale."""
    strip: int
    """So many inputs of a tile are in registers at once."""
    stages: int
    splits: int
    abreast: int
    """So many tiles run side by side, and find each other's weights in the L2 cache."""


def takes(matrix: Matrix, height: int) -> bool:
    """Whether the kernel can multiply tiles of this height by this matrix."""
    stack, outputs, _ = matrix.values.shape
    inputs, groups = matrix.num_inputs, 1 if matrix.scales is None else matrix.scales.shape[1]
    fits_tiles = outputs % BAND == 0 and inputs % 64 == 0 and inputs % (32 * groups) == 0
    return fits_tiles and height in (8, *range(16, HEIGHTS[-1] + 1, 16)) and stack * outputs < 2**31


def even_height(rows: int) -> int:
    """The height that covers these rows with the fewest tiles, and then with the least padding."""
    return 8 if rows <= 8 else 16 * math.ceil(rows / math.ceil(rows / HEIGHTS[-1]) / 16)


def plan_blocks(matrix: Matrix, *, tiles: int, height: int, compute_capability: int) -> Blocking:
    """Aim at two blocks on each multiprocessor, so that one multiplies while the other waits."""
    _, outputs, columns = matrix.values.shape
    inputs, width = matrix.num_inputs, min(outputs, 2 * BAND)
    group_size = inputs if matrix.scales is None else inputs // matrix.scales.shape[1]
    weight_bytes = columns * matrix.values.dtype.itemsize / inputs
    architecture = ARCHITECTURES.get(compute_capability, ARCHITECTURES[89])
    shared_bytes = (architecture.shared_kib // 2 - 2) * 1024

    def span(chunk: int) -> int:
        return chunk if group_size == inputs else math.gcd(chunk, group_size)

    def stages(chunk: int) -> int:
        return int(shared_bytes / (chunk * (width * weight_bytes + 2 * height)))

    def fits(chunk: int) -> bool:
        # A chunk's scales and zeros wait in registers, beside the tile's sums.
        vectors = chunk // span(chunk) * (1 if matrix.zeros is None else 2)
        fits_registers = vectors <= (8 if height <= 32 else 4) and chunk * height <= 8192
        return fits_registers and chunk <= inputs and chunk * weight_bytes <= _CACHE_LINE and stages(chunk) >= 2

    chunk = next(filter(fits, (256, 128)), 64)
    room = 2 * architecture.multiprocessors // (tiles * math.ceil(outputs / width))
    return Blocking(
        width=width,
        chunk=chunk,
        span=span(chunk),
        strip=32 if height > 64 and span(chunk) == 32 else 64,
        stages=min(stages(chunk), 4) if stages(chunk) >= 2 else 3,  # A block that must run alone needs a longer ring.
        splits=max(1, min(room, inputs // _LEAST_SPLIT)),
        abreast=math.ceil(tiles / math.ceil(tiles / _TILES_ABREAST)),
    )
