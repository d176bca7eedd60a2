"""The order in which a tower takes a picture's patches. No layer cares, since each patch brings its own position.

The patches of one token lie together, so that any run of tokens can be merged by itself. Tokens go row by row, or if
the tower has windows, window by window:

    0  1  2  3  4        0  1 | 4  5 | 8
    5  6  7  8  9        2  3 | 6  7 | 9
   10 11 12 13 14       ------+------+---
                        10 11 |12 13 |14
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.models.batch import Rows


class Grid[T](NamedTuple):
    """A picture's size in tokens."""

    rows: T
    columns: T


class Located[T](NamedTuple):
    """Where some tokens are in their picture, and the tokens at which each one's window begins and ends."""

    row: T
    column: T
    window_start: T
    window_end: T


def locate(numpy: Any, tokens: Any, grid: Grid[Any], window: int | None) -> Located[Any]:
    """`numpy` is NumPy or JAX's. A token past the picture's end stands for its last."""
    tokens = numpy.minimum(tokens, grid.rows * grid.columns - 1)
    side = window or numpy.maximum(grid.rows, grid.columns)
    band, in_band = numpy.divmod(tokens, side * grid.columns)
    height = numpy.minimum(side, grid.rows - band * side)
    number, in_window = numpy.divmod(in_band, height * side)
    width = numpy.minimum(side, grid.columns - number * side)
    row, column = numpy.divmod(in_window, width)
    start = tokens - in_window
    return Located(band * side + row, number * side + column, start, start + height * width)


class Slice(NamedTuple):
    """Some neighbouring tokens of a picture. Those past its end are padding."""

    grid: Grid[Int[Array, ""]]
    first: Int[Array, ""]
    size: int
    merge: int
    window: int | None

    @property
    def first_patch(self) -> Int[Array, ""]:
        return self.first * self.merge**2

    @property
    def num_patches(self) -> int:
        return self.size * self.merge**2

    @property
    def num_real(self) -> Int[Array, ""]:
        return jnp.minimum(self.grid.rows * self.grid.columns - self.first, self.size)

    @property
    def tokens(self) -> Rows:
        return Rows(self.num_real)

    @property
    def patches(self) -> Rows:
        return Rows(self.num_real * self.merge**2)

    def positions(self) -> Int[Array, "2 patches"]:
        """Each patch's row and column."""
        located = self._located()
        row, column = jnp.divmod(jnp.arange(self.merge**2), self.merge)
        rows = located.row[:, None] * self.merge + row
        columns = located.column[:, None] * self.merge + column
        return jnp.stack([rows, columns]).reshape(2, -1)

    def runs(self, sees_all: Array | bool) -> tuple[Int[Array, " runs+1"], Int[Array, "runs 2"]]:
        """The runs of its patches that see the same keys: where each starts, and where those keys start and end."""
        whole = jnp.stack([0, self.grid.rows * self.grid.columns])
        if not self.window:
            return jnp.stack([0, self.num_real]) * self.merge**2, whole[None] * self.merge**2
        located = self._located()
        spans = jnp.where(sees_all, whole, jnp.stack([located.window_start, located.window_end], 1))
        is_first = jnp.diff(spans[:, 0], prepend=-1) != 0
        [starts] = jnp.nonzero(is_first, size=self.size + 1, fill_value=self.size)
        starts = jnp.minimum(starts, self.num_real)
        return starts * self.merge**2, spans.at[starts[:-1]].get(mode="clip") * self.merge**2

    def _located(self) -> Located[Array]:
        return locate(jnp, self.first + jnp.arange(self.size), self.grid, self.window)
