"""Finds the libraries that this processor can run, and calls their kernels from a JAX program."""

import ctypes
import importlib.util
import math
import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxserve.cpu_kernels.targets import LIBRARY_PACKAGE, Target, library_name

_KERNELS = (
    *("matmul", "take_rows", "attention", "convolve", "delta_rule", "sample"),
    *("norm", "rope_angles", "rotate", "activate", "route", "weighted_sum", "low_rank"),
)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Library:
    """The kernels for one instruction set. Its name, which holds a digest of their source, is in programs' keys."""

    name: str
    _loaded: ctypes.CDLL = field(repr=False, compare=False)

    def finish_panels(self, panels: np.ndarray, *, groups: int, is_fp8: bool) -> None:
        assert panels.flags.c_contiguous
        self._loaded.finish_panels(ctypes.c_void_p(panels.ctypes.data), *panels.shape[:2], groups, is_fp8)

    def call(
        self, kernel: str, results: Any, *arguments: ArrayLike, in_place: int | None = None, **options: Any
    ) -> Any:
        """`results` are abstract. The argument at `in_place` is changed where it lies, and is the last result."""
        aliases = None if in_place is None else {in_place: len(results) - 1}
        return jax.ffi.ffi_call(f"{self.name}:{kernel}", results, input_output_aliases=aliases)(*arguments, **options)


@cache
def load_library(path: Path) -> Library:
    """This must come before any stored program that uses the library is loaded."""
    loaded = ctypes.CDLL(str(path))
    loaded.set_num_threads(usable_processors())
    for kernel in _KERNELS:
        jax.ffi.register_ffi_target(f"{path.stem}:{kernel}", jax.ffi.pycapsule(loaded[f"jaxserve_{kernel}"]))
    return Library(path.stem, loaded)


def open_library(target: Target) -> Library:
    """Raises OSError if it is not installed, or may not be used."""
    spec = importlib.util.find_spec(LIBRARY_PACKAGE)
    folders = (spec and spec.submodule_search_locations) or []
    paths = [path for folder in folders for path in Path(folder).glob(library_name(target))]
    if not paths:
        raise OSError("they have not been built from this source for this processor. Install jaxserve again")
    if "AMX" in target.macros:  # Linux gives a process room for the tile registers only if it asks.
        arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
        if ctypes.CDLL(None).syscall(*arguments):
            raise OSError("the operating system does not allow the tile registers")
    return load_library(paths[0])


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
