"""Where the pieces of a weight go as they are read: straight into each device's share."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Region = tuple[slice, ...]
"""Some entries of one device's share of a stack."""


def own_places(mesh: Any) -> dict[int, jax.Device]:
    """This host's devices, by their places in the mesh. Other hosts fill in their own shares."""
    return {place: device for place, device in enumerate(mesh.devices.flat) if device in mesh.local_devices}


class Arena:
    """Zeroed, aligned host memory, cut from large blocks.

    A CPU device adopts an aligned array without copying it. NumPy asks the kernel for huge pages only for large
    arrays, and weights stream faster from those. A block is freed with the last array that was cut from it.
    """

    _BLOCK_BYTES, _ALIGNMENT = 64 << 20, 64

    def __init__(self) -> None:
        self._rest = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size + self._ALIGNMENT > len(self._rest):
            self._rest = np.zeros(max(size + self._ALIGNMENT, self._BLOCK_BYTES), np.uint8)
        start = -self._rest.ctypes.data % self._ALIGNMENT
        array, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return array.view(dtype).reshape(shape)


class Sink:
    """Fills one array. With an arena, for CPU devices, pieces are written in place; else each is sent as it is done."""

    def __init__(self, abstract: jax.ShapeDtypeStruct, arena: Arena | None) -> None:
        sharding: Any = abstract.sharding
        self._abstract, self._shape = abstract, sharding.shard_shape(abstract.shape)
        self._devices, self._lock, self._is_in_place = own_places(sharding.mesh), threading.Lock(), bool(arena)
        shape, dtype = self._shape, abstract.dtype
        self._shares: dict[int, Any] = {
            place: arena.zeros(shape, dtype) if arena else _zeros_on(device, shape, dtype)
            for place, device in self._devices.items()
        }

    @contextmanager
    def piece(self, device: int, region: Region) -> Iterator[np.ndarray]:
        """Zeros, to be filled in."""
        if self._is_in_place:
            yield self._shares[device][region]
            return
        piece = np.zeros(np.broadcast_to(0, self._shape)[region].shape, self._abstract.dtype)
        yield piece
        self.put(device, region, piece)

    def put(self, device: int, region: Region, piece: np.ndarray) -> None:
        if self._is_in_place:
            self._shares[device][region] = piece
            return
        starts = [np.int32(axis.start) for axis in region] + [np.int32(0)] * (piece.ndim - len(region))
        sent = jax.device_put(piece, self._devices[device])
        with self._lock:
            self._shares[device] = _write(self._shares[device], sent, starts).block_until_ready()

    def finish(self) -> jax.Array:
        shares = jax.device_put(list(self._shares.values()), list(self._devices.values()))
        return jax.make_array_from_single_device_arrays(self._abstract.shape, self._abstract.sharding, shares)


def _zeros_on(device: jax.Device, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Given only `device=`, JAX fills the array on the default device, and then copies it."""
    with jax.default_device(device):
        return jnp.zeros(shape, dtype, device=device)


@partial(jax.jit, donate_argnums=0)
def _write(share: jax.Array, piece: jax.Array, starts: list[np.int32]) -> jax.Array:
    return lax.dynamic_update_slice(share, piece, starts)
