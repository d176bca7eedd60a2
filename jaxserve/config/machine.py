"""The processors and the memory that this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# The limit, the usage, and the prefix of the statistics that count the groups below too.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class _MemoryLimit(NamedTuple):
    limit: int
    available: int


def host_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or those of the container that this runs in."""
    return min([psutil.virtual_memory().total, *(group.limit for group in _memory_limits(root))])


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be taken now, without swapping and within every cgroup's limit."""
    return min([psutil.virtual_memory().available, *(group.available for group in _memory_limits(root))])


def usable_processors(root: Path = Path("/")) -> int:
    """Those in the affinity mask, or fewer under a cgroup's quota. Threads beyond it would only get all throttled."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *(max(math.floor(quota), 1) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In processors."""
    for controllers, folder in _cgroups(root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        words = _words(*(folder / name for name in names))
        if words and words[0].isdigit():  # No limit is "max", or -1.
            yield int(words[0]) / int(words[1])


def _memory_limits(root: Path) -> Iterator[_MemoryLimit]:
    for controllers, folder in _cgroups(root):
        if controllers not in _MEMORY_FILES:
            continue
        limit_file, usage_file, prefix = _MEMORY_FILES[controllers]
        words = _words(folder / limit_file, folder / usage_file)
        if len(words) < 2 or not words[0].isdigit():
            continue
        limit, usage = map(int, words)
        statistics = _words(folder / "memory.stat")
        counts = dict(zip(statistics[::2], statistics[1::2], strict=True))
        # Usage includes cached files, which the kernel drops when it must. Shared memory is on neither list.
        cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
        yield _MemoryLimit(limit, max(limit - usage + cached, 0))


def _cgroups(root: Path) -> Iterator[tuple[str, Path]]:
    """This process's cgroups and those above them, each with its controllers, of which version 2 names none."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            yield controllers, root / "sys/fs/cgroup" / controllers / folder


def _words(*files: Path) -> list[str]:
    return [word for file in files if file.exists() for word in file.read_text().split()]
