"""Faults against the page store. Each ends with the core's death, so that its successor meets the damage."""

import os
import random
import signal
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import numpy as np

from jaxserve.bench.chaos.faults import Action
from jaxserve.runtime.cache.page_store import PageStore
from jaxserve.runtime.cache.shelf import Shelf

_NEWEST_DAMAGED = 64


def strike(action: Action, store: PageStore) -> None:
    if action == "kill_in_a_copy":
        patch("os.pwritev", _write_half_and_die).start()
        return
    store.landed().result()
    for section in filter(None, (store.pages, store.states)):
        if action == "flipped_byte":
            _flip_bytes(section.shelf)
        else:
            _crowd_out(section.shelf)
    _die()


def _write_half_and_die(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    entry = b"".join(parts)
    os.pwrite(descriptor, entry[: len(entry) // 2], offset)
    _die()


def _flip_bytes(shelf: Shelf) -> None:
    """One in every other of the newest entries, which are those that a recovery reads."""
    committed = np.flatnonzero(shelf._used_at)
    newest = committed[np.argsort(-shelf._used_at[committed])]
    for place in newest[:_NEWEST_DAMAGED:2]:
        offset = shelf.offset_of(place) + random.randrange(shelf.entry_bytes)
        [byte] = os.pread(shelf._descriptor, 1, offset)
        os.pwrite(shelf._descriptor, bytes([byte ^ 1 << random.randrange(8)]), offset)


def _crowd_out(shelf: Shelf) -> None:
    """Strangers' entries take every place that has memory, as when the machine has no more to give."""
    rubbish = [random.randbytes(shelf.entry_bytes)]
    before = shelf._tags[shelf._tags != 0]
    while np.isin(before, shelf._tags).any():
        for _ in range(shelf.capacity // 16 + 1):
            shelf.write(random.randbytes(32), rubbish, may_grow=False)


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
