"""Finds the libraries that this processor can run, and calls their kernels from a JAX program."""

import ctypes
import importlib.util
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxserve.config.machine import usable_processors
from jaxserve.cpu_kernels.targets import LIBRARY_PACKAGE, Target, library_name

_KERNELS = (
    *("matmul", "take_rows", "attention", "whole_attention", "head_products"),
    *("convolve", "delta_rule", "mamba", "sample"),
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
