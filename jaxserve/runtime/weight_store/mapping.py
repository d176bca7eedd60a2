"""Maps a file of memory so that it reads as fast as a process's own, which takes huge pages."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

HUGE_PAGE_BYTES = 2 << 20
# Linux's, which Python does not name.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def map_read_only(descriptor: int) -> np.ndarray:
    """The file's bytes, from an address at which a huge page can begin. They stay mapped while any view lives."""
    size = os.fstat(descriptor).st_size
    reserved = np.frombuffer(mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
    mapped = reserved[-reserved.ctypes.data % HUGE_PAGE_BYTES :][:size]
    # A mapping of a descriptor that can write would keep the file from being sealed.
    with open(f"/proc/self/fd/{descriptor}", "rb") as file:
        address = _libc.mmap(mapped.ctypes.data, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0)
    if address != mapped.ctypes.data:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


def commit_huge_pages(descriptor: int, mapped: np.ndarray, start: int, end: int) -> None:
    """Those that begin in this range. Shared memory gets none by default, and none at all before Linux 6.1."""
    for offset in range(start + -start % HUGE_PAGE_BYTES, end, HUGE_PAGE_BYTES):
        os.posix_fallocate(descriptor, offset, 1)  # The kernel does not collapse a range that is empty.
        _advise(mapped[offset : offset + HUGE_PAGE_BYTES], _MADV_COLLAPSE)


def populate(mapped: np.ndarray) -> None:
    """Fill in the page tables now, so that the first reader takes no faults."""
    _advise(mapped, _MADV_POPULATE_READ)


def discard(own: np.ndarray) -> None:
    """Free the memory under these bytes at once, whoever still refers to them. They read as zeros from now on."""
    _advise(own, mmap.MADV_DONTNEED)


def numa_nodes(root: Path = Path("/")) -> list[int]:
    """Those of the processors that this process may use."""
    links = (link for cpu in os.sched_getaffinity(0) for link in root.glob(f"sys/devices/system/cpu/cpu{cpu}/node*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def _advise(view: np.ndarray, advice: int) -> None:
    """For the pages that lie wholly within it. A kernel that cannot follow the advice only costs speed or memory."""
    skipped = -view.ctypes.data % mmap.PAGESIZE
    pages = (view.nbytes - skipped) // mmap.PAGESIZE
    if pages > 0:
        _libc.madvise(view.ctypes.data + skipped, pages * mmap.PAGESIZE, advice)
