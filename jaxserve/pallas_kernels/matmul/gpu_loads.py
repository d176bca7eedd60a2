"""Finds a block's part of each operand, and streams it through a ring of stages in shared memory."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxserve.pallas_kernels.matmul.gpu_plan import Blocking
from jaxserve.pallas_kernels.matmul.matrix import MatrixForm

type Ref = Any

BY_GROUP = "scales", "zeros", "row_scales"
"""The operands that each chunk needs, if a product has them. They are [matrices or tiles, groups, outputs or rows]."""


def tiled_stages(source: Array, shape: tuple[int, int, int], strip: int, *, tma: bool) -> Any:
    """Shared memory in pieces of 8 rows, which are read `strip` columns at a time without bank conflicts."""
    _, rows, columns = shape
    size = source.dtype.itemsize
    width = math.gcd(128 // size, source.shape[1], strip)
    if not tma:  # cp.async shares the pieces equally between four warps.
        width = math.gcd(width, rows // 8 * columns // 4)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width * size)  # type: ignore[abstract]
    return plgpu.SMEM(shape, source.dtype, transforms=transforms)


@dataclass(frozen=True, kw_only=True)
class Block:
    """What one block multiplies: a tile of rows, and some outputs of one matrix."""

    operands: dict[str, Ref]
    form: MatrixForm
    blocking: Blocking
    height: int
    tile: Array
    matrix: Array
    first_output: Array

    def vectors(self, name: str) -> Ref:
        """Its part of an operand of scales or zeros, as [groups, outputs or rows]."""
        if name.endswith("row_scales"):
            return self.operands[name].at[self.tile]
        return self.operands[name].at[self.matrix, :, pl.ds(self.first_output, self.blocking.width)]

    def group(self, chunk: Array, place: int = 0) -> Array:
        """The group of one of a chunk's inputs."""
        first = jnp.minimum(chunk * self.blocking.chunk, self.form.inputs - self.blocking.chunk)
        return lax.div(first + place, self.form.inputs // self.form.groups)

    def source(self, name: str, chunk: Array, rows: int, columns: int) -> Ref:
        """A chunk of an operand. The last chunk reaches back, so as to end where the weights' rows do."""
        if name in BY_GROUP:
            return self.vectors(name).at[pl.ds(self.group(chunk), rows)]
        # The stack is [rows, columns]. Row numbers fit 32 bits, and Mosaic scales them to addresses in 64.
        row = self.tile * self.height if name == "inputs" else self.matrix * self.form.outputs + self.first_output
        whole = self.operands[name]
        column = jnp.minimum(chunk * columns, whole.shape[1] - columns)
        column = pl.multiple_of(column, math.gcd(columns, whole.shape[1]))
        return whole.at[pl.ds(pl.multiple_of(row, 8), rows), pl.ds(column, columns)]


@dataclass(frozen=True, kw_only=True)
class Ring:
    """Holds the block's chunks from `first` up to `stop`, a few at a time. Chunk `i` lands in stage `i % length`."""

    block: Block
    first: Array
    stop: Array
    stages: dict[str, Ref]
    """By operand."""
    filled: Ref | None = None
    """A barrier for each stage, which TMA signals. cp.async has none."""
    emptied: Ref | None = None
    """The same, for the warpgroups that read a stage, if another warpgroup fills it."""

    @property
    def length(self) -> int:
        return self.block.blocking.stages

    def stage_of(self, chunk: Array) -> Array:
        return lax.rem(chunk, self.length)

    def is_refilled_after(self, chunk: Array) -> Array:
        return chunk + self.length < self.stop

    def fetch(self, chunk: Array) -> None:
        """Start to copy a chunk into its stage, which must no longer be in use."""
        stage = self.stage_of(chunk)
        for name, stages in self.stages.items():
            source = self.block.source(name, chunk, *stages.shape[1:])
            if self.filled is None:
                plgpu.copy_gmem_to_smem(source, stages.at[stage], oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
            else:
                plgpu.copy_gmem_to_smem(source, stages.at[stage], self.filled.at[stage])

    def wait(self, chunk: Array) -> dict[str, Ref]:
        """A chunk of each operand. With cp.async, the chunks for the other stages must have been fetched."""
        stage = self.stage_of(chunk)
        if self.filled is not None:
            plgpu.barrier_wait(self.filled.at[stage])
        else:  # cp.async waits until only so many copies are in flight. Near the end, fewer follow this chunk's.
            later = len(self.stages) * (self.length - 1)
            is_full = chunk + self.length <= self.stop
            lax.cond(is_full, lambda: plgpu.wait_gmem_to_smem(later), lambda: plgpu.wait_gmem_to_smem(0))
        return {name: stages.at[stage] for name, stages in self.stages.items()}
