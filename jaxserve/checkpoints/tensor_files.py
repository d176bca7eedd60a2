"""The tensors of a safetensors checkpoint, in one file or in shards, under the names that a family knows them by."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.errors import StartupError
from jaxserve.model_files import ModelFiles
from jaxserve.models.decoder import Decoder
from jaxserve.models.tensor_names import View

_INDEX = "model.safetensors.index.json"
_TYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": np.uint8,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
}


class Tensor(NamedTuple):
    name: str
    """As the file has it."""
    path: Path
    offset: int
    type: str
    stored_shape: tuple[int, ...]
    view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.of(np.broadcast_to(np.False_, self.stored_shape)).shape

    def read(self) -> np.ndarray:
        """Mapped, so only what is used is read, and it leaves memory with the array."""
        mapped = np.memmap(self.path, _TYPES[self.type], "r", self.offset, self.stored_shape or (1,))
        return self.view.of(np.asarray(mapped))


def read_index(files: ModelFiles) -> dict[str, str] | None:
    """Each tensor's file, if the checkpoint is in shards. This needs no weights to be downloaded."""
    index = files.read_json(_INDEX).get("weight_map")
    if index is not None and not (isinstance(index, dict) and all(isinstance(v, str) for v in index.values())):
        raise StartupError(f"The weight_map in {_INDEX} must map tensors' names to files' names.")
    return index or None


def open_tensors(files: ModelFiles, family: type[Decoder], on_progress: Callable[[], None]) -> dict[str, Tensor]:
    """Download the files that the family needs, and list their tensors."""
    index = read_index(files)
    tensors: dict[str, Tensor] = {}
    needed = {filename for name, filename in index.items() if family.rename(name)} if index else {"model.safetensors"}
    for filename in sorted(needed):
        for tensor in _list_tensors(files.fetch(filename)):
            # The index decides where a tensor comes from: shards may hold leftovers.
            if (not index or index.get(tensor.name) == filename) and (name := family.rename(tensor.name)):
                views = family.views(name, tensor.stored_shape)
                tensors |= {name: tensor._replace(view=view) for name, view in views.items()}
        on_progress()
    return tensors


def differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return True
    pieces = (slice(start, start + 4096) for start in range(0, first.shape[0], 4096))
    return any(not np.array_equal(first.read()[rows], second.read()[rows]) for rows in pieces)


def _list_tensors(path: Path) -> Iterator[Tensor]:
    try:
        # The library checks the file. It cannot give NumPy 8-bit floats, nor a part of a tensor without a copy.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from error
    header.pop("__metadata__", None)
    for name, about in header.items():
        yield Tensor(name, path, start + about["data_offsets"][0], about["dtype"], tuple(about["shape"]), View())
