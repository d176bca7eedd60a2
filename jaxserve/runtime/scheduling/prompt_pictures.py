"""Where a prompt's pictures lie, and how they move its tokens' positions under M-RoPE.

There, a picture's tokens share one time and have their own rows and columns, and the text goes on from the greatest:

    position in the cache    0  1 | 2  3  4  5  6  7 | 8  9
    time                     0  1 | 2  2  2  2  2  2 | 5  6
    row                      0  1 | 2  2  2  3  3  3 | 5  6
    column                   0  1 | 2  3  4  2  3  4 | 5  6
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxserve.protocol.prompt_parts import Part, Picture
from jaxserve.runtime.scheduling.tower_work import CELLS_PER_PAGE, TowerLimits


@dataclass(frozen=True, eq=False)
class Placed:
    picture: Picture
    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + len(self.picture.token_ids)

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns

    @property
    def page_keys(self) -> list[bytes]:
        return [self.picture.digest + page.to_bytes(4) for page in range(-(-self.num_tokens // CELLS_PER_PAGE))]

    def cells_in(self, pages: list[int]) -> np.ndarray:
        """For each of its positions: its cell, if its outputs are in these pages, or else -1 for text."""
        cells = np.full(self.end - self.start, -1)
        is_placeholder = np.equal(self.picture.token_ids, self.picture.token_ids[0])
        cells[is_placeholder] = cells_of(pages)[: self.num_tokens]
        return cells


@dataclass(frozen=True)
class PromptPictures:
    placed: list[Placed]
    rope_shifts: np.ndarray | None
    """[3, positions]: from the position in the cache to M-RoPE's, up to the first token after the last picture."""

    @classmethod
    def of(cls, prompt: list[Part], limits: TowerLimits | None) -> "PromptPictures | None":
        """Raises ValueError for a picture that the tower cannot take."""
        placed = []
        start = 0
        for part in prompt:
            if isinstance(part, Picture):
                if limits is None:
                    raise ValueError("This prompt has a picture, and no vision tower is loaded.")
                placed.append(Placed(part, start, *limits.grid_of(part)))
            start += len(part.token_ids)
        return cls(placed, _rope_shifts(placed) if limits.has_mrope else None) if placed and limits else None

    @property
    def end(self) -> int:
        return self.placed[-1].end

    @property
    def last_rope_shift(self) -> int:
        """That of every token from `end` on."""
        return 0 if self.rope_shifts is None else int(self.rope_shifts[0, -1])

    def between(self, start: int, end: int) -> Iterator[Placed]:
        return (each for each in self.placed if each.end > start and each.start < end)


def cells_of(pages: list[int]) -> np.ndarray:
    return (np.array(pages)[:, None] * CELLS_PER_PAGE + np.arange(CELLS_PER_PAGE)).ravel()


def _rope_shifts(placed: list[Placed]) -> np.ndarray:
    shifts = np.zeros((3, placed[-1].end + 1), np.int32)
    for each in placed:
        places = np.arange(each.num_tokens)
        within = np.stack([np.zeros_like(places), *np.divmod(places, each.columns)])
        shifts[:, each.start : each.start + each.num_tokens] += within - places
        shifts[:, each.start + each.num_tokens :] += max(each.rows, each.columns) - each.num_tokens
    return shifts
