"""How a model is laid over devices: the one table from logical axes to the mesh, and the padding that it needs.

A model runs under `shard_map`, so a layer's code sees one device's share of each weight.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxserve.models.backend import Backend

TENSOR = "tensor"
_SHARDED = frozenset({"heads", "mlp", "vocab"})
_UNITS, _TOLERATED_PADDING = (128, 64, 32), 1 / 16


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


@dataclass(frozen=True, kw_only=True)
class Layout:
    mesh: Mesh | AbstractMesh
    dtype: Any
    backend: Backend
    expert_parallel: bool = False
    """Give each device whole experts, and not a share of every expert."""
    adapter_slots: int = 0
    adapter_rank: int = 0

    @property
    def operand_dtype(self) -> Any:
        """Of what goes into a matmul, and of the partial sums that travel between devices."""
        return self.dtype if self.backend.defaults.has_narrow_operands else jnp.float32

    @property
    def matmul_precision(self) -> str | None:
        """For `jax.default_matmul_precision`. Left to itself, a GPU rounds float32 operands."""
        return "highest" if self.dtype == jnp.float32 else None

    def shares(self, axis: str | None) -> int:
        """Into how many shares a logical axis is cut."""
        return self.mesh.size if self._is_sharded(axis) else 1

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*(TENSOR if self._is_sharded(axis) else None for axis in axes)))

    def declare(self, shape: tuple[int, ...], dtype: Any, axes: tuple[str | None, ...]) -> nnx.Param[Any]:
        """A weight, which is abstract until a checkpoint fills it."""
        return nnx.Param(jax.ShapeDtypeStruct(shape, dtype, sharding=self.sharding(*axes)), logical_axes=axes)

    def split_evenly(self, size: int, axis: str | None) -> np.ndarray:
        """The indices that each device holds of an axis, as [shares, share], with -1 for padding at the end.

        Shares are of a round size where that wastes little: kernels and quantisation groups both need it.
        """
        shares = self.shares(axis)
        fitting = (unit for unit in _UNITS if -size % (unit * shares) <= size * _TOLERATED_PADDING)
        unit = next(fitting, 2) if shares > 1 else 1
        indices = np.arange(size + -size % (unit * shares))
        return np.where(indices < size, indices, -1).reshape(shares, -1)

    def place_heads(self, num_heads: int, num_kv_heads: int) -> tuple[np.ndarray, np.ndarray]:
        """Give every device the same number of KV heads, each beside its own query heads.

        Returns the checkpoint's query heads and KV heads, each as [devices, share], with -1 for padding. With devices
        to spare, a KV head is replicated, and its copies divide its query heads.
        """
        devices = self.mesh.size
        copies, group = max(devices // num_kv_heads, 1), num_heads // num_kv_heads
        queries = np.pad(np.arange(num_heads).reshape(-1, group), ((0, 0), (0, -group % copies)), constant_values=-1)
        queries, keys = queries.reshape(num_kv_heads * copies, -1), np.repeat(np.arange(num_kv_heads), copies)
        spare = -len(keys) % devices
        queries = np.pad(queries, ((0, spare), (0, 0)), constant_values=-1)
        return queries.reshape(devices, -1), np.pad(keys, (0, spare), constant_values=-1).reshape(devices, -1)

    def on_each_device[F: Callable[..., Any]](self, function: F, inputs: Any, outputs: Any) -> F:
        """`inputs` and `outputs` are trees of shardings."""
        if self.mesh.size == 1:
            return function
        in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def share_index(self, axis: str | None) -> Array | int:
        """Which share of an axis this device holds."""
        return lax.axis_index(TENSOR) if self.shares(axis) > 1 else 0

    def total(self, partial: Array) -> Array:
        """Add up the devices' partial sums."""
        if self.mesh.size == 1:
            return partial
        return self.backend.rowwise.sum_over_devices(partial.astype(self.operand_dtype), TENSOR).astype(jnp.float32)

    def gather(self, share: Array, axis: str | None) -> Array:
        """Join the devices' shares of an array's last axis."""
        return lax.all_gather(share, TENSOR, axis=share.ndim - 1, tiled=True) if self.shares(axis) > 1 else share

    def _is_sharded(self, axis: str | None) -> bool:
        return axis in _SHARDED or axis == ("experts" if self.expert_parallel else "expert_mlp")


def own_row(table: np.ndarray) -> Array:
    """This device's row of a table that has one for each device, or one for them all."""
    return jnp.asarray(table)[lax.axis_index(TENSOR) if len(table) > 1 else 0]


def spread(heads: np.ndarray, size: int, *, stride: int | None = None, start: int = 0) -> np.ndarray:
    """From each device's heads to their rows, where head h has `size` rows from `start + h * stride`."""
    rows = start + heads[..., None] * (stride or size) + np.arange(size)
    return np.where(heads[..., None] < 0, -1, rows).reshape(len(heads), -1)
