"""The programs and the runner of a model that takes pictures. A picture's size is data, and no compile key."""

import time
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxserve.models.caches import PictureMemory
from jaxserve.models.towers.config import TowerConfig
from jaxserve.models.towers.patches import Grid, Slice, locate
from jaxserve.models.towers.tower import Tower
from jaxserve.protocol.prompt_parts import Picture
from jaxserve.runtime.execution.programs import Lowering, Programs
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.scheduling.plan import Encoding, Masks, Plan, Sample, StepResult
from jaxserve.runtime.scheduling.prompt_pictures import cells_of
from jaxserve.runtime.scheduling.tower_work import CELLS_PER_PAGE, TowerLimits

type _Slicer = Callable[[Array], Slice]
"""From a slice's number."""


def _begin(tower: Tower, memory: PictureMemory, slicer: _Slicer, number: Array, squares: Array, norm: Array) -> Any:
    patch_size = tower.config.patch_size
    patches = squares.swapaxes(2, 3).reshape(-1, patch_size, patch_size, 3)
    return tower.begin(memory, slicer(number), patches.astype(jnp.float32) * norm[0] + norm[1])


def _advance(tower: Tower, memory: PictureMemory, slicer: _Slicer, first: Array, end: Array, count: Array) -> Any:
    """Units are counted from the first layer's first slice, and each layer has `count`."""

    def unit(number: Array, memory: PictureMemory) -> PictureMemory:
        return tower.advance(memory, slicer(number % count), number // count)

    return lax.fori_loop(first, end, unit, memory)


def _tap(tower: Tower, memory: PictureMemory, slicer: _Slicer, number: Array, cells: Array, tap: Array | None) -> Any:
    return tower.merge(memory, slicer(number), cells, tap)


class TowerPrograms(Programs):
    def lowerings(self) -> dict[str, Lowering]:
        limits, config = self.shapes.limits.tower, self._config.tower
        assert limits and config and self._tower
        memory = [(array.shape, array.dtype) for array in self.cache.pictures or ()]
        description = repr((config, self._tower.description, memory, self._layout.dtype, self._layout.backend))
        number = self._everywhere()
        lowerings = super().lowerings()
        for size in limits.slices.sizes:
            cells = self._everywhere(size)
            squares = self._everywhere(size, *(config.merge, config.patch_size) * 2, 3, dtype=jnp.uint8)
            programs: dict[str, tuple[Any, ...]] = {
                "begin": (_begin, number, squares, self._everywhere(2, 3, dtype=jnp.float32)),
                "advance": (_advance, number, number, number),
                "tap": (_tap, number, cells, number),
                "merge": (partial(_tap, tap=None), number, cells),
            }
            for name in dict.fromkeys(stage.program for stage in limits.stages):
                lowerings[f"tower_{name}_{size}"] = Lowering(partial(self._lower, size, *programs[name]), description)
        return lowerings

    def _lower(self, size: int, function: Callable[..., PictureMemory], *arguments: Any) -> jax.stages.Lowered:
        layout, flat = self._layout, self._tower
        assert flat

        def run(weights: list[Array], memory: PictureMemory, grid: Int[Array, " 2"], *arguments: Array) -> Any:
            tower = flat.rebuild(weights)

            def slicer(number: Array) -> Slice:
                return Slice(Grid(grid[0], grid[1]), number * size, size, tower.config.merge, tower.config.window)

            # The memory is donated to the next program, so the host needs something else to wait for.
            return function(tower, memory, slicer, *arguments), grid + 1

        inputs = flat.abstract, self.cache.pictures, self._everywhere(2), *arguments
        shardings = jax.tree.map(lambda array: array.sharding, inputs)
        outputs = shardings[1], layout.sharding()
        on_each = layout.on_each_device(run, shardings, outputs)
        options = layout.backend.compiler_options
        with jax.default_matmul_precision(layout.matmul_precision):
            return jax.jit(on_each, donate_argnums=1, out_shardings=outputs, compiler_options=options).lower(*inputs)


class TowerRunner(Runner):
    def __init__(self, *arguments: Any, config: TowerConfig, weights: list[jax.Array]) -> None:
        super().__init__(*arguments)
        assert self._limits.tower
        self._config = config
        self._tower_limits: TowerLimits = self._limits.tower
        self._tower_weights = weights
        self._done: jax.Array | None = None
        self._picture: Picture
        self._grid: Grid[int]
        self._cells: np.ndarray

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        for encoding in plan.encodings:
            self._encode(encoding)

    def compute(self, plan: Plan, **cells: list[int]) -> Sample:
        """A step may have no tokens, if the tower has work in it."""
        if not plan.encodings:
            return super().compute(plan, **cells)
        done = self._done
        sample = super().compute(plan, **cells) if plan.slots else None

        def sample_and_wait(masks: Masks | None) -> Callable[[], StepResult]:
            fetch = sample(masks) if sample else lambda: StepResult(tokens=[], forward_ended_at=time.monotonic())

            def wait() -> StepResult:
                jax.block_until_ready(done)
                return fetch()

            return wait

        return sample_and_wait

    def _encode(self, encoding: Encoding) -> None:
        limits = self._tower_limits
        if encoding.picture:
            self._picture = encoding.picture
            self._grid = Grid(*limits.grid_of(encoding.picture))
            self._cells = cells_of(encoding.pages)
        size, count = limits.slicing(self._grid.rows * self._grid.columns)
        units = [(limits.stages[unit // count], unit % count) for unit in range(encoding.first_unit, encoding.end_unit)]
        for program, run in groupby(units, lambda unit: unit[0].program):
            if program == "advance":
                numbers = [stage.number * count + number for stage, number in run]
                self._call(program, size, numbers[0], numbers[-1] + 1, count)
                continue
            for stage, number in run:
                if program == "begin":
                    norm = np.array([self._picture.scale, self._picture.shift], np.float32)
                    self._call(program, size, number, self._squares_of(number, size), norm)
                else:
                    taps = [stage.number] if program == "tap" else []
                    self._call(program, size, number, self._cells_of(number, size), *taps)

    def _squares_of(self, number: int, size: int) -> np.ndarray:
        """The pixels of each of a slice's tokens."""
        rows, columns = self._grid
        side = self._config.merge, self._config.patch_size
        located = locate(np, np.arange(size) + number * size, self._grid, self._config.window)
        pixels = np.frombuffer(self._picture.pixels, np.uint8).reshape(rows, *side, columns, *side, 3)
        return pixels[located.row, :, :, located.column]

    def _cells_of(self, number: int, size: int) -> np.ndarray:
        rows, columns = self._grid
        tokens = np.arange(size) + number * size
        located = locate(np, tokens, self._grid, self._config.window)
        cells = self._cells[located.row * columns + located.column]
        return np.where(tokens < rows * columns, cells, self._tower_limits.num_pages * CELLS_PER_PAGE).astype(np.int32)

    def _call(self, program: str, size: int, *arguments: np.ndarray | int) -> None:
        arrays = [np.int32(argument) if isinstance(argument, int) else argument for argument in arguments]
        memory, self._done = self.programs[f"tower_{program}_{size}"](
            self._tower_weights, self.cache.pictures, np.array(self._grid, np.int32), *arrays
        )
        self.cache = self.cache._replace(pictures=memory)
