"""What a host's store of weights holds. The file is the arrays, this manifest, and the manifest's length.

Its writer seals it last. The kernel then refuses every change, so a sealed store is whole, and no other is ever read.
"""

import fcntl
import os

import msgspec

from jaxserve.config.machine import available_memory, host_memory
from jaxserve.files.identity import CODE
from jaxserve.protocol.stores import Stores

_VERSION = 1
_LENGTH_BYTES = 8
_LEAST_RESERVE = 1 << 30


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION
    code: str = CODE
    models: bytes
    """A pickle, which only a core with the same code reads."""
    digests: dict[str, str]
    """Of the files that were loaded, as hosts compare them. Empty if there is one host."""
    numa_nodes: list[int] | None
    """Those of the processors that wrote it. None if the weights are for GPUs."""


def seal(descriptor: int, manifest: Manifest) -> None:
    body = msgspec.msgpack.encode(manifest)
    write_at(descriptor, os.fstat(descriptor).st_size, memoryview(body + len(body).to_bytes(_LENGTH_BYTES)))
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)


def is_sealed(stores: Stores | None) -> bool:
    return stores is not None and bool(fcntl.fcntl(stores.weights, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE)


def read_manifest(stores: Stores | None) -> Manifest | None:
    """None unless the store is whole, and this very code wrote it."""
    if not (stores and is_sealed(stores)):
        return None
    end = os.fstat(stores.weights).st_size - _LENGTH_BYTES
    try:
        length = int.from_bytes(os.pread(stores.weights, _LENGTH_BYTES, end))
        if length > end:
            return None
        manifest = msgspec.msgpack.decode(os.pread(stores.weights, length, end - length), type=Manifest)
    except (OSError, msgspec.DecodeError):
        return None
    return manifest if (manifest.version, manifest.code) == (_VERSION, CODE) else None


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def has_room_for(size: int) -> bool:
    """Whether so many bytes can be taken for a quicker recovery, and leave enough for serving."""
    return available_memory() - size >= max(host_memory() // 10, _LEAST_RESERVE)
