"""The short ladders of sizes that programs are compiled for."""

from bisect import bisect_left
from dataclasses import dataclass


@dataclass(frozen=True)
class Ladder:
    sizes: tuple[int, ...]

    @classmethod
    def up_to(cls, largest: int, *, halves_from: int, smallest: int = 1) -> "Ladder":
        """Powers of two, with a rung halfway between each pair from `halves_from` on, and `largest` itself."""
        powers = [1 << exponent for exponent in range(largest.bit_length())]
        rungs = powers + [power * 3 // 2 for power in powers if power >= halves_from]
        return cls(tuple(sorted({size for size in rungs if smallest <= size < largest} | {largest})))

    def fit(self, size: int) -> int:
        """The smallest bucket that holds `size`."""
        return self.sizes[bisect_left(self.sizes, size)]

    def cut(self, size: int, *, keep: int, tolerated_padding: int) -> int:
        """How much of `size` to run now: all of it, or the bucket below, if that saves padding and exceeds `keep`."""
        rung = bisect_left(self.sizes, size)
        if rung == 0 or self.sizes[rung] - size <= tolerated_padding or self.sizes[rung - 1] <= keep:
            return size
        return self.sizes[rung - 1]
