"""Compiles the kernels with the C++ compiler in the `ziglang` package, so that a machine needs none of its own."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .targets import SOURCES, Target, library_name

GLIBC = "2.27"  # As for jaxlib's own wheels.
_FLAGS = (
    *("-std=c++20", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-Wall", "-Wno-nullability-completeness"),
    "-ffp-contract=off",  # Equal bits need every rounding to be where the source puts it.
)


def build(targets: Sequence[Target], folder: Path, flags: Sequence[str] = ()) -> list[Path]:
    """One library for each target. `flags` go to the compiler after its usual ones."""
    units = {target: [(source, _compiled_for(source, target)) for source in SOURCES.glob("*.cc")] for target in targets}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def object_of(source: Path, target: Target) -> str:
            return f"{scratch}/{source.stem}-{target.name}.o"

        def zig(*arguments: str) -> None:
            # Its caches would otherwise go in the home folder, which a build may be unable to write.
            caches = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
            subprocess.run([sys.executable, "-m", "ziglang", *arguments], env=caches | dict(os.environ), check=True)

        def compile_one(unit: tuple[Path, Target]) -> None:
            source, target = unit
            macros = [f"-D{macro}" for macro in target.macros]
            options = [*_FLAGS, *_platform(target), *macros, "-isystem", _xla_headers(), *flags]
            zig("c++", *options, "-c", str(source), "-o", object_of(source, target))

        list(pool.map(compile_one, {unit for some in units.values() for unit in some}))
        libraries = [folder / library_name(target) for target in targets]
        for target, library in zip(targets, libraries, strict=True):
            objects = sorted(object_of(*unit) for unit in units[target])
            # Linking as C leaves out the C++ runtime, of which the kernels use only headers.
            zig("cc", "-O2", "-shared", *_platform(target), *objects, "-lm", "-o", str(library))
    return libraries


def _compiled_for(source: Path, target: Target) -> Target:
    # Only AMD's processors, which have no AMX, multiply pairs of bfloat16 faster than floats.
    has_quick_pairs = "BF16" in target.macros and "AMX" not in target.macros
    is_own = source.stem.startswith("matmul") or (source.stem == "whole_attention" and has_quick_pairs)
    return target.base if target.base and not is_own else target


def _platform(target: Target) -> list[str]:
    system = "macos" if sys.platform == "darwin" else f"linux-gnu.{GLIBC}"
    features = [feature.replace("avx512_", "avx512") for feature in target.features]
    if "avx512f" in features:
        features.append("evex512")
    return ["-target", f"{target.machine}-{system}", f"-mcpu={'+'.join(['baseline', *features])}"]


def _xla_headers() -> str:
    spec = importlib.util.find_spec("jaxlib")
    assert spec and spec.origin
    return str(Path(spec.origin).parent / "include")
