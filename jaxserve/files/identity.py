"""What decides a model's answers. Every core of one engine, and every host of one core, must agree on it."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import asdict

from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles

_SAMPLES_A_FILE, _SAMPLE_BYTES = 64, 1024
_LONGEST_HEADER = 100 << 20
_CODE_SUFFIXES = ".py", ".cc", ".h", ".json"
"""The JSON files hold tuned tiles, which shape the programs as the source does."""


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


CODE = digest(
    path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*")) if path.suffix in _CODE_SUFFIXES
)
"""Taken as this process imports it, since the files may be upgraded while a standby waits."""


class ModelIdentity(Struct, frozen=True, kw_only=True):
    weights: str = ""
    config: str = ""
    dtype: str = ""
    layout: str = ""
    """The sharding, and the kernels."""
    code: str = CODE

    def differences(self, other: "ModelIdentity") -> list[str]:
        return [name for name, value in asdict(self).items() if value != getattr(other, name)]


def weights_digest(files: ModelFiles) -> str:
    """Of samples, which tell one fine-tune from another at a cost that every restart can bear.

    This downloads the weights, if need be.
    """
    paths = [
        files.fetch(name) for name in files.weight_files() if files.repository or Path(files.folder, name).exists()
    ]
    if not paths:  # An orbax checkpoint is a tree of files.
        paths = sorted(path for path in Path(files.folder).glob("weights-*/**/*") if path.is_file())
    samples = []
    for path in paths:
        try:
            with path.open("rb") as file:
                size = path.stat().st_size
                offsets = [*range(0, size, max(size // _SAMPLES_A_FILE, _SAMPLE_BYTES)), *_middles_of_tensors(file)]
                for offset in offsets:
                    file.seek(min(offset, size))
                    samples.append(hashlib.sha256(file.read(_SAMPLE_BYTES)).digest())
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    return digest(samples)


def _middles_of_tensors(file: BinaryIO) -> Iterator[int]:
    """Nothing unless this is a sound file of safetensors. The loader explains one that is not."""
    size = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(size)) if size < _LONGEST_HEADER else {}
        spans = [about["data_offsets"] for name, about in header.items() if name != "__metadata__"]
        middles = [max(int(start), (int(start) + int(end) - _SAMPLE_BYTES) // 2, 0) for start, end in spans]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return
    yield from (8 + size + middle for middle in sorted(middles))
