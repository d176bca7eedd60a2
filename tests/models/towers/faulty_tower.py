"""A core whose tower crashes on a white picture and makes NaN of a black one. It also obeys a FaultFolder."""

import ctypes
import math

from msgspec.structs import replace

from jaxserve.bench.chaos import faulty_core
from jaxserve.runtime import process
from jaxserve.runtime.execution.tower import TowerRunner
from jaxserve.runtime.scheduling.buckets import Ladder

_encode = TowerRunner._encode


def encode(self, encoding):
    if encoding.picture and not any(encoding.picture.pixels):
        encoding = replace(encoding, picture=replace(encoding.picture, shift=(math.nan,) * 3))
    if not encoding.picture and set(self._picture.pixels) == {255}:  # In a step that has none of its tokens.
        ctypes.memset(0, 0, 1)
    _encode(self, encoding)


if __name__ == "__main__":
    TowerRunner._encode = encode
    Ladder.up_to = lambda largest, **_: Ladder((largest,))
    process.main(lambda: faulty_core.start, faulty_core.FaultyCore)
