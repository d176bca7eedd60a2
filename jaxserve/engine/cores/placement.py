"""Deals this machine's GPUs, or its processors, out among replicas. It opens none of them."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What a replica's cores may use. Where it names nothing, they may use whatever the front may."""

    gpus: tuple[str, ...] = ()
    cpus: tuple[int, ...] = ()

    def __str__(self) -> str:
        kind, names = ("GPU", self.gpus) if self.gpus else ("CPU", self.cpus)
        return f"{kind} {','.join(map(str, names))}" if names else "any CPU"

    @property
    def environment(self) -> dict[str, str]:
        return {_VISIBLE: ",".join(self.gpus)} if self.gpus else {}

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """A process started in here inherits these processors from this thread, before it has threads of its own."""
        if not self.cpus:
            yield
            return
        before = os.sched_getaffinity(0)
        with contextlib.suppress(OSError):  # A container's processors can be taken away while it runs.
            os.sched_setaffinity(0, self.cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


def place_replicas(args: EngineArgs, root: Path = Path("/")) -> list[Placement]:
    count, size = args.data_parallel_size, args.tensor_parallel_size
    if count == 1:
        return [Placement()]
    if args.device != "cpu" and (gpus := _gpus(root, wanted=count * size)):
        if len(gpus) < count * size:
            source = f"{_VISIBLE} names" if _VISIBLE in os.environ else "this machine has"
            raise StartupError(
                f"data_parallel_size {count} with tensor_parallel_size {size} needs {count * size} GPUs, "
                f"and {source} {len(gpus)}. Lower one of them."
            )
        return [Placement(gpus=tuple(gpus[number * size :][:size])) for number in range(count)]
    cpus = _cpus(root)
    if (most := max(len(cpus) or os.cpu_count() or 1, 4)) < count:
        raise StartupError(f"data_parallel_size is {count}, and this machine's CPU can run {most} replicas. Lower it.")
    # Equal shares, since XLA compiles for a number of threads and the replicas share their programs.
    if not (share := len(cpus) // count):
        logger.warning("The %d replicas share their processors, which is for testing and is no faster.", count)
    return [Placement(cpus=tuple(cpus[number * share :][:share])) for number in range(count)]


def _gpus(root: Path, *, wanted: int) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them. Empty if cores are going to run on the CPU."""
    present = len(list(root.glob("dev/nvidia[0-9]*")))
    has_driver = present or any((root / sign).exists() for sign in ("proc/driver/nvidia", "dev/dxg"))
    if not has_driver or os.environ.get("JAX_PLATFORMS", "").partition(",")[0] == "cpu":
        return []
    if _VISIBLE not in os.environ:  # Where they cannot be counted, a replica that finds none says so.
        return [str(number) for number in range(present or wanted)]
    names = (name.strip() for name in os.environ[_VISIBLE].split(","))
    # CUDA reads no further than the first entry that names no GPU.
    return list(dict.fromkeys(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names)))


def _cpus(root: Path) -> list[int]:
    """Those that this process may use, with the threads of one physical core, and of one socket, side by side."""

    def position(cpu: int) -> list[int]:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        try:
            return [int((folder / name).read_text()) for name in ("physical_package_id", "core_id")]
        except (OSError, ValueError):
            return []

    return sorted(sorted(os.sched_getaffinity(0)), key=position) if hasattr(os, "sched_getaffinity") else []
