"""What a front holds after some faults, to compare with what it holds after many. Its cores come and go."""

from typing import NamedTuple

import psutil

_MEMORY_GROWTH = 1.1
_OF_A_STANDBY = {"processes": 1, "descriptors": 2}
"""For each replica. Either count may be taken between two standbys."""


class FrontHoldings(NamedTuple):
    processes: int
    descriptors: int
    """But for its clients' connections."""
    mib: float

    @classmethod
    def of(cls, pid: int) -> "FrontHoldings":
        front = psutil.Process(pid)
        return cls(len(front.children()), front.num_fds() - len(front.net_connections("tcp")), private_mib(front))

    def leaks_since(self, before: "FrontHoldings", *, replicas: int) -> list[str]:
        most = {name: getattr(before, name) + count * replicas for name, count in _OF_A_STANDBY.items()}
        most["mib"] = before.mib * _MEMORY_GROWTH
        return [
            f"The front's {name} grew from {getattr(before, name):,.0f} to {now:,.0f}."
            for name, now in self._asdict().items()
            if now > most[name]
        ]


def private_mib(process: psutil.Process) -> float:
    """Shared pages are libraries and kept weights, which the kernel brings in and drops as it pleases."""
    memory = process.memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20
