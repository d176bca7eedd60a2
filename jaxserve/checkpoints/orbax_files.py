"""A model's tensors in orbax: whole, under their own names, so that they suit any mesh and any platform.

    config.json, the tokenizer and so on
    jaxserve.json                          the version, and each tensor's shard, type and shape
    weights-<random>/<number>/             a shard: an orbax checkpoint of a flat dictionary of arrays

Orbax holds all that it saves in memory, hence the shards. The random name keeps a reader from mixing two checkpoints
if the folder is replaced under it.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxserve.checkpoints.folders import replacing
from jaxserve.checkpoints.tensors import TYPES, Tensor
from jaxserve.errors import StartupError, brief
from jaxserve.files.model_files import ModelFiles

MANIFEST, VERSION = "jaxserve.json", 1

_SHARD_BYTES, _CHUNK_BYTES = 256 << 20, 4 << 20
_SMALL_FILES = (
    *("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*"),
    *("additional_chat_templates/*.jinja", "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"),
)


class _Entry(msgspec.Struct):
    shard: str
    type: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class Manifest(msgspec.Struct):
    version: int
    contents: list[str]
    """All else that was written to the folder."""
    tensors: dict[str, _Entry]


def read_manifest(files: ModelFiles) -> Manifest | None:
    if not Path(files.folder, MANIFEST).exists():
        return None
    given = files.read_json(MANIFEST)
    if isinstance(version := given.get("version"), int) and version > VERSION:
        raise StartupError(
            f"{files.folder} is a checkpoint of version {brief(version)}, and this jaxserve reads version {VERSION}. "
            "Upgrade jaxserve."
        )
    try:
        return msgspec.convert(given, Manifest)
    except msgspec.ValidationError as error:
        raise StartupError(f"{Path(files.folder, MANIFEST)} is damaged: {error}.") from error


def list_tensors(files: ModelFiles, manifest: Manifest) -> Iterator[Tensor]:
    """They are read with TensorStore, as orbax would read them, but a slice at a time."""
    import tensorstore

    @cache
    def open_shard(shard: str) -> Any:
        base = {"driver": "file", "path": f"{files.fetch(shard)}/"}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=context).result()

    def fetch(name: str, entry: _Entry, where: tuple[Any, ...]) -> np.ndarray:
        if not all(entry.shape):
            return np.zeros(entry.shape, TYPES[entry.type])[where]
        try:
            store, dtype = open_shard(entry.shard) / f"{name}/", TYPES[entry.type]
            array = tensorstore.open({"driver": "zarr3"}, kvstore=store, shape=entry.shape, dtype=dtype, read=True)
            return array.result()[where].read().result()
        except ValueError as error:
            raise StartupError(
                f"{brief(name)} cannot be read from {files.folder}, which is damaged, or was replaced meanwhile: "
                f"{str(error).partition(' [')[0]}"
            ) from error

    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 16 << 20}})
    for name, entry in manifest.tensors.items():
        yield Tensor(name, entry.type, entry.shape, partial(fetch, name, entry))


def read_small_files(files: ModelFiles) -> dict[str, bytes]:
    """The config, the tokenizer, the template and the like."""
    paths = {path for pattern in _SMALL_FILES for path in Path(files.folder).glob(pattern) if path.is_file()}
    wanted = (path for path in sorted(paths) if path.name != MANIFEST and not path.name.endswith(".index.json"))
    return {str(path.relative_to(files.folder)): path.read_bytes() for path in wanted}


def write_checkpoint(
    folder: Path,
    tensors: Iterable[Tensor],
    small_files: Mapping[str, bytes],
    on_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """`folder` is absent, empty, or holds a checkpoint to be replaced. `on_progress` is told of the bytes written."""
    former, weights = read_manifest(ModelFiles(str(folder))), f"weights-{secrets.token_hex(4)}"
    with replacing(folder, [MANIFEST, *former.contents] if former else []) as new:
        (new / weights).mkdir()
        entries: dict[str, _Entry] = {}
        for number, some in enumerate(_in_shards(tensors)):
            _save(new / (shard := f"{weights}/{number}"), some)
            entries |= {tensor.name: _Entry(shard, tensor.type, tensor.stored_shape) for tensor in some}
            on_progress(sum(tensor.stored_bytes for tensor in some))
        for name, content in small_files.items():
            (new / name).parent.mkdir(exist_ok=True)
            (new / name).write_bytes(content)
        manifest = Manifest(VERSION, [weights, *dict.fromkeys(Path(name).parts[0] for name in small_files)], entries)
        (new / MANIFEST).write_text(json.dumps(msgspec.to_builtins(manifest)))


def _in_shards(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    shard: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if tensor.type not in TYPES:
            raise StartupError(f"{brief(tensor.name)} has the type {brief(tensor.type)}, which is not supported.")
        if shard and size + tensor.stored_bytes > _SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(tensor)
        size += tensor.stored_bytes
    yield shard


def _save(path: Path, tensors: list[Tensor]) -> None:
    import orbax.checkpoint as ocp

    # Orbax refuses an array without elements, and the manifest says all that there is to say of one.
    if not (arrays := {tensor.name: tensor.fetch((...,)) for tensor in tensors if tensor.stored_bytes}):
        return
    # A tensor of many experts has chunks of one expert each, so that one can be read without the others.
    stacks = {name for name, array in arrays.items() if array.ndim > 2 and array.nbytes > _CHUNK_BYTES}
    options = {
        name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) if name in stacks else ()) for name in arrays
    }
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(path, args=ocp.args.PyTreeSave(arrays, save_args=options))
    except ValueError as error:  # TensorStore's way of saying that a disk is full.
        raise OSError(str(error).partition(" [")[0]) from error
