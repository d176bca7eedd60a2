"""Shares a product between the blocks of a GPU. It needs only shapes, and none of Mosaic.

A row gets equal bits in any batch because the matrix and the card alone fix the instruction and the *segments*, which
are runs of inputs. Each segment is summed from zero, and the segments' sums are added from first to last. The number
of rows only decides who adds them: one block, or XLA after a block for each.
"""

import math
from dataclasses import dataclass

from jaxserve.pallas_kernels.gpus import architecture_of
from jaxserve.pallas_kernels.matmul.gpu_tiles import Tiles
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, MatrixForm

HEIGHTS = 8, 16, 32, 64, 128
BAND = 64
"""The outputs that a warpgroup multiplies at once."""
LONGEST_CHUNK = 256
"""Every chunk divides this, and every segment starts at a multiple of it."""
MOST_SPLIT_ROWS = 512

_CACHE_LINE = 128
_W8A8_CHUNK = 128
"""Its sums may round at each chunk's end, so this must not follow the height."""
_SHORT = 32
"""The tallest tile whose sums leave most registers free."""


@dataclass(frozen=True, kw_only=True)
class Blocking:
    """A block multiplies one tile of rows by `width` outputs, over one segment or all, a chunk of inputs at a time."""

    wgmma: bool
    width: int
    chunk: int
    span: int
    """So many neighbouring inputs of a chunk are sure to share a scale."""
    strip: int
    """So many inputs are multiplied at once."""
    stages: int
    segments: int
    is_split: bool
    """Whether each segment has a block of its own."""
    abreast: int
    sums_each_chunk: bool
    """Whether a chunk is summed from zero, and then scaled and added to its segment's sums in float32."""


def weight_bits(form: MatrixForm) -> int:
    return 8 // CODES_PER_BYTE[form.code] if form.code else 16


def fits_tiles(form: MatrixForm) -> bool:
    """Whether the kernel can take this matrix."""
    if form.outputs % BAND or form.inputs % 64:
        return False
    if form.code == "nvfp4":
        return form.inputs == 16 * form.groups
    if form.code == "fp4" and form.groups == 1:  # Its scales are exponents, which only a group's unpacking reads.
        return False
    group_size = form.inputs // form.groups
    if form.activations:
        return group_size % _W8A8_CHUNK == 0 or (form.groups == 1 and group_size > _W8A8_CHUNK)
    return group_size % 32 == 0


def fits_wgmma(form: MatrixForm) -> bool:
    """That path needs a band for each of two warpgroups, and chunks that hold whole groups or lie within one."""
    group_size = form.inputs // form.groups
    return form.outputs >= 2 * BAND and (group_size % 64 == 0 or 64 % group_size == 0)


def is_tile_height(height: int) -> bool:
    return height in (8, *range(16, HEIGHTS[-1] + 1, 16))


@dataclass(frozen=True, kw_only=True)
class Planner:
    """For one matrix on one card."""

    form: MatrixForm
    is_grouped: bool
    wgmma: bool
    compute_capability: int
    tiles: Tiles

    @property
    def segments(self) -> int:
        """Enough to fill the card with one row. That row would go to two experts at least, and mostly to more."""
        if self.is_grouped and self._sums_each_chunk:  # The tallest tiles have no registers for a third set of sums.
            return 1
        least_tiles, shortest = (2, 2048) if self.is_grouped else (1, 512)
        blocks = least_tiles * math.ceil(self.form.outputs / (2 * BAND))
        room = self.tiles.blocks * self._multiprocessors // blocks
        return max(1, min(room, self.form.inputs // shortest))

    def even_height(self, rows: int) -> int:
        """The height that covers a dense product's rows with the fewest tiles, and then with the least padding."""
        if rows <= 8:
            return 8
        heights = range(HEIGHTS[-1], 0, -16)
        tallest = next(height for height in heights if self._fits_registers(2 * BAND, height, is_split=False))
        count = math.ceil(rows / tallest)
        return 16 * math.ceil(rows / count / 16)

    def blocking(self, count: int, height: int) -> Blocking:
        """For `count` tiles of this height."""
        resident = self._resident_blocks(height)
        blocks = count * math.ceil(self.form.outputs / (2 * BAND))
        is_half_idle = 2 * blocks <= resident * self._multiprocessors
        is_split = self.segments > 1 and is_half_idle and count * height <= MOST_SPLIT_ROWS
        width = self._width(count, height, is_split=is_split)
        shared_bytes = (architecture_of(self.compute_capability).shared_kib // resident - 2) * 1024
        chunk = self._chunk(width, height, shared_bytes)
        stages = shared_bytes // self._stage_bytes(width, height, chunk)
        return Blocking(
            wgmma=self.wgmma,
            width=width,
            chunk=chunk,
            span=self._span(chunk),
            strip=self._strip(height, chunk),
            stages=min(stages, self.tiles.stages) if stages >= 2 else 3,  # A block that runs alone needs a longer ring.
            segments=self.segments,
            is_split=is_split,
            abreast=math.ceil(count / math.ceil(count / self.tiles.abreast)),
            sums_each_chunk=self._sums_each_chunk,
        )

    @property
    def _multiprocessors(self) -> int:
        return architecture_of(self.compute_capability).multiprocessors

    @property
    def _group_size(self) -> int:
        return self.form.inputs // self.form.groups

    @property
    def _sums_each_chunk(self) -> bool:
        """Groups have scales of their own, and FP8's instructions keep only about 14 bits of a sum."""
        return self.form.activations is not None and (self.form.groups > 1 or self.form.code == "fp8")

    def _resident_blocks(self, height: int) -> int:
        """How many share a multiprocessor, so that one multiplies while another waits."""
        if height <= _SHORT:
            return max(2, self.tiles.blocks)
        return 1 if self.wgmma else 2

    def _fits_registers(self, width: int, height: int, *, is_split: bool) -> bool:
        """A thread has a set of sums for its segment, and perhaps for the total and the chunk (with `mma`, in part)."""
        sets = 2 if self.segments > 1 and not is_split else 1
        if self.wgmma:
            return (sets + self._sums_each_chunk) * width * height // 256 <= 192
        each_set = width * height // 128
        if self._sums_each_chunk:
            return each_set <= 64 and sets * each_set <= 96
        return sets * each_set <= 128

    def _width(self, count: int, height: int, *, is_split: bool) -> int:
        """The widest that fits. Over two bands only save loads of a tall tile, if there are blocks to spare."""
        narrowest = 2 * BAND if self.wgmma else BAND
        for width in (4 * BAND, 2 * BAND):
            has_blocks_to_spare = count * self.form.outputs // width >= self._multiprocessors
            is_useful = width == 2 * BAND or (self.wgmma and height > 64 and has_blocks_to_spare)
            is_allowed = width <= min(self.tiles.width, self.form.outputs)
            if is_useful and is_allowed and self._fits_registers(width, height, is_split=is_split):
                return width
        return narrowest

    def _span(self, chunk: int) -> int:
        return chunk if self.form.groups == 1 else math.gcd(chunk, self._group_size)

    def _vectors(self, chunk: int) -> int:
        """How many vectors of scales and zeros a chunk needs."""
        has_scales = self.form.groups > 1 or self._sums_each_chunk
        return chunk // self._span(chunk) * (has_scales + self.form.has_zeros)

    def _stage_bytes(self, width: int, height: int, chunk: int) -> int:
        weights = width * chunk * weight_bits(self.form) // 8
        activations = height * chunk * (1 if self.form.activations else 2)
        vectors = self._vectors(chunk) * (width + self._sums_each_chunk * HEIGHTS[-1]) if self.wgmma else 0
        return weights + activations + vectors * (1 if self.form.code in ("fp4", "nvfp4") else 4)

    def _chunk(self, width: int, height: int, shared_bytes: int) -> int:
        """The longest that fits."""
        if self.form.activations:  # FP8's `mma` needs more registers on sm_100.
            is_halved = self.form.code == "fp8" and self.compute_capability // 10 == 10
            return _W8A8_CHUNK // 2 if is_halved else _W8A8_CHUNK
        line = self.tiles.line if height <= _SHORT else _CACHE_LINE

        def fits(chunk: int) -> bool:
            if self.wgmma:
                suits_scales = self._span(chunk) in (chunk, self._group_size)
            else:  # They wait in registers, beside the tile's sums.
                suits_scales = self._vectors(chunk) <= (8 if height <= _SHORT else 4)
            is_short = chunk * weight_bits(self.form) <= 8 * line and chunk * height <= 8192
            fits_twice = 2 * self._stage_bytes(width, height, chunk) <= shared_bytes
            return suits_scales and is_short and fits_twice and chunk <= self.form.inputs

        return next(filter(fits, (LONGEST_CHUNK, 128)), 64)

    def _strip(self, height: int, chunk: int) -> int:
        if self.wgmma:
            return chunk if self.form.activations else 64
        return 32 if height > 64 and self._span(chunk) <= 32 else 64
