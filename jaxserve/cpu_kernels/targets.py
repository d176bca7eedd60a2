"""The instruction sets that the kernels are built for. The build reads this file too, so it imports nothing of ours."""

import hashlib
import platform
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "src"
LIBRARY_PACKAGE = "jaxserve_cpu_libraries"
"""Where the built libraries are installed. It is apart from the source, which a checkout would otherwise shadow."""


class Target(NamedTuple):
    name: str
    machine: str
    features: tuple[str, ...]
    """As Linux lists them. The compiler's names differ only in their punctuation."""
    macros: tuple[str, ...]
    base: "Target | None" = None
    """A target whose code it shares in all but the matmul."""


_AVX2 = "avx2", "fma", "f16c", "bmi2"
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"
_VNNI = *_AVX512, "avx512_vnni"
_BF16 = *_VNNI, "avx512_bf16"

_PLAIN_AVX512 = Target("avx512", "x86_64", _AVX512, ("AVX512",))

# The fastest first.
TARGETS = (
    Target("amx", "x86_64", (*_BF16, "amx_tile", "amx_bf16"), ("AVX512", "VNNI", "BF16", "AMX"), _PLAIN_AVX512),
    Target("avx512_bf16", "x86_64", _BF16, ("AVX512", "VNNI", "BF16"), _PLAIN_AVX512),
    Target("avx512_vnni", "x86_64", _VNNI, ("AVX512", "VNNI"), _PLAIN_AVX512),
    _PLAIN_AVX512,
    Target("avx2", "x86_64", _AVX2, ("AVX2",)),
    Target("neon", "aarch64", (), ("NEON",)),
)


def targets_for(machine: str) -> list[Target]:
    """`machine` is as `platform.machine` gives it."""
    return [target for target in TARGETS if target.machine == machine.replace("arm64", "aarch64")]


def runnable_targets(root: Path = Path("/")) -> list[Target]:
    """The fastest first."""
    features = set(processor_features(root))
    return [target for target in targets_for(platform.machine()) if features.issuperset(target.features)]


def processor_features(root: Path = Path("/")) -> list[str]:
    description = root / "proc/cpuinfo"
    lines = description.read_text().splitlines() if description.exists() else []
    return next((line.split()[2:] for line in lines if line.startswith(("flags", "Features"))), [])


def _source_digest() -> str:
    digest = hashlib.sha256(repr(TARGETS).encode())
    for path in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


SOURCE_DIGEST = _source_digest()
"""Taken at import, since the files may be upgraded while a standby waits."""


def library_name(target: Target) -> str:
    """It holds the source's digest, so a library that was built from other source is never found."""
    return f"{target.name}-{SOURCE_DIGEST}.so"
