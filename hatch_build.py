"""Builds the CPU kernels into every wheel, an editable one included."""

import importlib
import platform
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CpuKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Imported as a package of its own, since jaxserve's dependencies are not installed yet.
        sys.path.append(str(Path(self.root, "jaxserve")))
        targets = importlib.import_module("cpu_kernels.targets")
        compiler = importlib.import_module("cpu_kernels.build")
        sys.path.pop()

        self._folder = tempfile.TemporaryDirectory()
        machine = platform.machine()
        # A wheel may go anywhere. A checkout stays on this machine, and its first start should not wait for the rest.
        is_checkout = version == "editable"
        wanted = targets.runnable_targets() if is_checkout else targets.targets_for(machine)
        included = build_data["force_include_editable" if is_checkout else "force_include"]
        for library in compiler.build(wanted, Path(self._folder.name)):
            included[str(library)] = f"{targets.LIBRARY_PACKAGE}/{library.name}"
        system = "macosx_13_0" if sys.platform == "darwin" else f"manylinux_{compiler.GLIBC.replace('.', '_')}"
        build_data["tag"] = f"py3-none-{system}_{machine}"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
