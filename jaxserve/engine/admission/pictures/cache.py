"""Pictures that were resized lately, so that a conversation's are not decoded again at every turn."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.protocol.prompt_parts import Picture

_MOST_BYTES = 256 << 20
_MOST_PICTURES = 1024

type Tiles = tuple[Picture, ...]
"""Without their token ids, which the prompt holds in a smaller form."""


@dataclass(kw_only=True)
class PlacedPicture:
    """One picture of a checked prompt."""

    spans: list[tuple[int, int]]
    """Where each of its tiles starts and ends among the prompt's tokens."""
    num_bytes: int
    key: bytes = b""
    """A digest of its file, its plan and its cache's scope. Empty if it had no file."""
    tiles: Tiles = ()
    """Empty if the cache has them, until `PictureCache.exchange`."""


class PictureCache:
    """Safe to use from many threads. A copy in another process is empty, and is told the keys of this one."""

    def __init__(self) -> None:
        self._kept: OrderedDict[bytes, PlacedPicture] = OrderedDict()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureCache, ()

    def snapshot(self) -> dict[bytes, PlacedPicture]:
        with self._lock:
            return dict(self._kept)

    def exchange(self, pictures: Iterable[PlacedPicture], snapshot: Mapping[bytes, PlacedPicture]) -> None:
        """Give those that were not decoded their tiles, and keep them all."""
        with self._lock:
            for picture in pictures:
                picture.tiles = picture.tiles or snapshot[picture.key].tiles
                if picture.key:
                    self._num_bytes += 0 if self._kept.pop(picture.key, None) else picture.num_bytes
                    self._kept[picture.key] = picture
            while self._num_bytes > _MOST_BYTES or len(self._kept) > _MOST_PICTURES:
                self._num_bytes -= self._kept.popitem(last=False)[1].num_bytes
