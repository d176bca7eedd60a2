"""A prompt as the engine has it: a row of typed parts, each of which fills some positions.

A part says which token the model sees at each of its positions, and what tells that position from any other. Pages,
routing and blame go by the second alone. A picture's tokens are placeholders, and its keys come from its pixels.
"""

import hashlib
from collections.abc import Sequence
from itertools import chain

import numpy as np
from msgspec import Struct


class Tokens(Struct, frozen=True, tag=True):
    token_ids: list[int]

    @property
    def keys(self) -> list[int]:
        """A picture's are negative, and so never equal these."""
        return self.token_ids


class Picture(Struct, frozen=True, kw_only=True, tag=True):
    """What a vision tower encodes in one go. A model that cuts a picture into tiles gets one of these for each tile."""

    token_ids: list[int]
    """The first is the placeholder, which stands wherever the tower's outputs go. Any others are embedded as text."""
    digest: bytes
    """Of all the other fields."""
    height: int
    width: int
    pixels: bytes
    """Resized, and not yet normalised: [height, width, 3], a byte each."""
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    """The tower's input is pixel * scale + shift, for red, green and blue."""

    @classmethod
    def of(cls, pixels: np.ndarray, token_ids: list[int], scale: Sequence[float], shift: Sequence[float]) -> "Picture":
        height, width, _ = pixels.shape
        data = pixels.astype(np.uint8, casting="safe").tobytes()
        scale, shift = tuple(map(float, scale)), tuple(map(float, shift))
        digest = hashlib.sha256(repr((token_ids, height, width, scale, shift)).encode())
        digest.update(data)
        return cls(
            token_ids=token_ids,
            digest=digest.digest(),
            height=height,
            width=width,
            pixels=data,
            scale=scale,
            shift=shift,
        )

    @property
    def keys(self) -> list[int]:
        bits = np.frombuffer(hashlib.shake_128(self.digest).digest(8 * len(self.token_ids)), "<i8")
        return (bits | np.iinfo(np.int64).min).tolist()

    @property
    def num_placeholders(self) -> int:
        return self.token_ids.count(self.token_ids[0])


type Part = Tokens | Picture


def token_ids_of(parts: list[Part]) -> list[int]:
    return _joined([part.token_ids for part in parts])


def keys_of(parts: list[Part]) -> list[int]:
    return _joined([part.keys for part in parts])


def _joined(lists: list[list[int]]) -> list[int]:
    """Most prompts have one part, whose list is shared and not copied."""
    return lists[0] if len(lists) == 1 else list(chain.from_iterable(lists))
