"""How a model is laid over devices: the one table from logical axes to the mesh, and the padding that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TENSOR = "tensor"
_MESH_AXES = {"heads": TENSOR, "mlp": TENSOR, "vocab": TENSOR, "hidden": None, None: None}


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


@dataclass(frozen=True, kw_only=True)
class Layout:
    mesh: Mesh
    dtype: Any

    @property
    def on_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    def sharding(self, *logical_axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*(_MESH_AXES[axis] for axis in logical_axes)))

    def split_evenly(self, size: int) -> np.ndarray:
        """The indices that each device holds of an axis, as [devices, share], with -1 for padding."""
        indices = np.arange(size + -size % self.mesh.size)
        return np.where(indices < size, indices, -1).reshape(self.mesh.size, -1)

    def place_heads(self, num_heads: int, num_kv_heads: int) -> tuple[np.ndarray, np.ndarray]:
        """Give every device the same number of KV heads, each beside its own query heads.

        Returns the checkpoint's query heads as [kv_heads, group] and its KV heads as [kv_heads], with -1 for
        padding. With devices to spare, a KV head is replicated, and its copies divide its query heads.
        """
        copies, group = max(self.mesh.size // num_kv_heads, 1), num_heads // num_kv_heads
        queries = np.pad(np.arange(num_heads).reshape(-1, group), ((0, 0), (0, -group % copies)), constant_values=-1)
        queries, keys = queries.reshape(num_kv_heads * copies, -1), np.repeat(np.arange(num_kv_heads), copies)
        spare = -len(keys) % self.mesh.size
        return np.pad(queries, ((0, spare), (0, 0)), constant_values=-1), np.pad(keys, (0, spare), constant_values=-1)
