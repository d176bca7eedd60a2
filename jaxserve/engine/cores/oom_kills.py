"""Tells a core that the kernel killed for want of memory from one that was killed after a neighbour had been."""

import contextlib
import re
import time
from pathlib import Path

_SAMPLE_SECONDS = 1.0


class OomKills:
    """The kernel only counts its kills. One is taken for the core's if the core has hardly been heard from since."""

    def __init__(self) -> None:
        self._before = self._latest = _count()
        self._sampled_at = time.monotonic()

    def core_is_alive(self) -> None:
        """A message may have been sent just before the kill, so the latest sample is never the one that counts."""
        if time.monotonic() - self._sampled_at > _SAMPLE_SECONDS:
            self._before, self._latest, self._sampled_at = self._latest, _count(), time.monotonic()

    @property
    def has_struck(self) -> bool:
        return _count() > self._before


def _count() -> int:
    """In this process's cgroup, or failing that on the whole machine."""
    with contextlib.suppress(OSError):
        group = re.search(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
        own = [Path("/sys/fs/cgroup", group[1], "memory.events")] if group else []
        path = next((path for path in own if path.exists()), Path("/proc/vmstat"))
        if match := re.search(r"^oom_kill (\d+)", path.read_text(), re.MULTILINE):
            return int(match[1])
    return 0
