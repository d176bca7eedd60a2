"""The tensors of a checkpoint, in safetensors or in orbax, under the names that a family knows them by."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoints import orbax_files
from jaxserve.checkpoints.tensors import TYPES
from jaxserve.checkpoints.tensors import Tensor as Tensor
from jaxserve.errors import StartupError
from jaxserve.files.model_files import WHOLE_FILE, ModelFiles
from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.tensor_names import View


def read_index(files: ModelFiles) -> dict[str, str] | None:
    """Each tensor's shard, if the checkpoint is in shards. This needs no weights to be downloaded."""
    if manifest := orbax_files.read_manifest(files):
        return {name: entry.shard for name, entry in manifest.tensors.items()}
    return files.shard_index()


def stored_tensors(files: ModelFiles, is_wanted: Callable[[str], Any] = lambda name: True) -> Iterator[Tensor]:
    """Whole tensors, as the checkpoint names them. Only the files that hold wanted ones are downloaded."""
    if manifest := orbax_files.read_manifest(files):
        yield from (tensor for tensor in orbax_files.list_tensors(files, manifest) if is_wanted(tensor.name))
        return
    files.settle_stale_index()
    index = read_index(files)
    needed = {filename for name, filename in index.items() if is_wanted(name)} if index else {WHOLE_FILE}
    for filename in sorted(needed):
        for tensor in _list_tensors(files.fetch(filename)):
            # The index decides where a tensor comes from: shards may hold leftovers.
            if (not index or index.get(tensor.name) == filename) and is_wanted(tensor.name):
                yield tensor


def open_tensors(files: ModelFiles, family: type[Decoder], config: ModelConfig | None = None) -> dict[str, Tensor]:
    """Download the files that the family needs, and list their tensors. `config` tells where an MTP layer's are."""
    rename = partial(family.name_of, config=config) if config else family.rename
    views = partial(family.views_of, config=config) if config else family.views
    return {
        name: tensor._replace(view=view)
        for tensor in stored_tensors(files, rename)
        for name, view in views(rename(tensor.name) or "", tensor.stored_shape).items()
    }


def open_module(files: ModelFiles, folder: str) -> dict[str, Tensor]:
    """The tensors of one of sentence-transformers' modules, with its folder before their names."""
    return {f"{folder}.{tensor.name}": tensor for tensor in _list_tensors(files.fetch(f"{folder}/{WHOLE_FILE}"))}


def differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return True
    pieces = (View((slice(start, min(start + 4096, first.shape[0])),)) for start in range(0, first.shape[0], 4096))
    return any(not np.array_equal(first._replace(view=at).read(), second._replace(view=at).read()) for at in pieces)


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
        kind, shape = about["dtype"], tuple(about["shape"])
        yield Tensor(name, kind, shape, partial(_map, path, start + about["data_offsets"][0], kind, shape))


def _map(path: Path, offset: int, kind: str, shape: tuple[int, ...], where: tuple[Any, ...]) -> np.ndarray:
    """Only what is used is read, and it leaves memory with the array."""
    return np.asarray(np.memmap(path, TYPES[kind], "r", offset, shape or (1,))).reshape(shape)[where]
