"""A tower's work on one picture, as the host counts it: a row of *units*, each of which is one stage of one slice."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxserve.protocol.prompt_parts import Picture
from jaxserve.runtime.scheduling.buckets import Ladder

CELLS_PER_PAGE = 16
"""The tower's outputs are kept in pages of their own. A *cell* holds one token's."""


class Stage(NamedTuple):
    program: Literal["begin", "advance", "tap", "merge"]
    number: int
    """Of its layer, or of its tap."""
    token_work: int
    pair_work: int = 0
    """For each of a token's meetings with another of its picture."""


@dataclass(frozen=True, kw_only=True)
class TowerLimits:
    token_pixels: int
    """The side of the square that a token stands for."""
    most_tokens: int
    side: int | None = None
    """In tokens, if the tower takes only squares of one size."""
    slices: Ladder
    """In tokens."""
    stages: tuple[Stage, ...]
    num_pages: int
    text_token_work: int
    """What a token costs the decoder."""
    has_mrope: bool = False
    is_two_way: bool = False

    def grid_of(self, picture: Picture) -> tuple[int, int]:
        """Its rows and columns of tokens. Raises ValueError if the tower cannot take it."""
        rows, columns = picture.height // self.token_pixels, picture.width // self.token_pixels
        is_whole = (
            len(picture.pixels) == 3 * picture.height * picture.width == 3 * rows * columns * self.token_pixels**2
        )
        if not is_whole or rows * columns != picture.num_placeholders:
            raise ValueError(
                f"A picture of {picture.width} x {picture.height} pixels cannot make {picture.num_placeholders} "
                f"tokens of {self.token_pixels} x {self.token_pixels}."
            )
        if rows * columns > self.most_tokens or (self.side and not self.side == rows == columns):
            sizes = f"only {self.side} x {self.side}" if self.side else f"at most {self.most_tokens:,}"
            raise ValueError(f"A picture has {columns} x {rows} tokens, and this tower takes {sizes}.")
        return rows, columns

    def slicing(self, num_tokens: int) -> tuple[int, int]:
        """The size of a picture's slices, and their number."""
        size = self.slices.fit(min(num_tokens, self.slices.sizes[-1]))
        return size, -(-num_tokens // size)

    def num_units(self, num_tokens: int) -> int:
        return len(self.stages) * self.slicing(num_tokens)[1]

    def unit_work(self, unit: int, num_tokens: int) -> int:
        size, count = self.slicing(num_tokens)
        stage = self.stages[unit // count]
        return size * (stage.token_work + stage.pair_work * num_tokens)
