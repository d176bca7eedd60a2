"""The processors and the memory that this process may use."""

import math
import os
import sys
from pathlib import Path


def host_memory() -> int:
    """The machine's bytes, or those of the container that this runs in."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), int(text) if text.isdigit() else sys.maxsize)


def usable_processors(root: Path = Path("/")) -> int:
    """Those in the affinity mask, or fewer under a cgroup's quota. Threads beyond it would only get all throttled."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *(max(math.floor(quota), 1) for quota in _quotas(root))])


def _quotas(root: Path) -> list[float]:
    """In processors, of this process's cgroup and of those above it, in either version of cgroups."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    quotas = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            files = [mount / controllers / folder / name for name in names]
            words = [word for file in files if file.exists() for word in file.read_text().split()]
            if words and words[0].isdigit():  # No limit is "max", or -1.
                quotas.append(int(words[0]) / int(words[1]))
    return quotas
