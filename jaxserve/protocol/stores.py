"""Memory that outlives a core: two anonymous files, which a front or an agent holds open and its cores inherit.

They have no name in any file system, so the kernel frees them with the last process that holds them.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct


class Stores(Struct, frozen=True, kw_only=True):
    """Descriptors, which have the same numbers in every process of one host. Cores size the files and lay them out."""

    weights: int
    pages: int

    @classmethod
    def create(cls) -> "Stores | None":
        """Both are empty. None where the system has no such files, or they could not be locked."""
        if not (hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")):
            return None
        try:
            return cls(weights=_new_file("weights"), pages=_new_file("pages"))
        except OSError:
            return None

    @property
    def descriptors(self) -> tuple[int, int]:
        return self.weights, self.pages

    def with_empty_weights(self) -> "Stores":
        """Sealed weights never change, so others need a new file, which only cores that start from now on inherit."""
        return Stores(weights=_new_file("weights"), pages=self.pages)

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


@contextmanager
def locked(descriptor: int, *, wait: bool = True) -> Iterator[None]:
    """Excludes other threads and processes, until the block ends or its process dies.

    Without `wait`, raises BlockingIOError if another holds it.
    """
    # A lock belongs to one opening of a file, and all who inherit a descriptor share that opening.
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    try:
        fcntl.flock(own, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(own)


def _new_file(name: str) -> int:
    return os.memfd_create(f"jaxserve-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
