"""Paged attention behind one function, whichever kernel runs it and however many devices share the heads."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels import attention_xla
from jaxserve.pallas_kernels.batch import Pool, RaggedBatch
from jaxserve.pallas_kernels.gpu_tiles import HEAD_DIMS, Tiles


@dataclass(frozen=True, kw_only=True)
class XlaAttention:
    blocking: attention_xla.Blocking = attention_xla.CPU_BLOCKING
    name = "xla"

    def pool_head_dim(self, head_dim: int) -> int:
        return head_dim

    def unsupported(self, **shape: Any) -> str | None:
        return None

    def prepare(self, batch: RaggedBatch, **shape: Any) -> dict[str, Any]:
        return {}

    def __call__(self, queries: Array, pool: Pool, layer: Array, batch: RaggedBatch, **options: Any) -> Array:
        return attention_xla.paged_attention(queries, pool, layer, batch, blocking=self.blocking, **options)


@dataclass(frozen=True, kw_only=True)
class PallasAttention:
    compute_capability: int
    tiles: Tiles | None = None
    interpret: Any = None
    name = "pallas"

    def pool_head_dim(self, head_dim: int) -> int:
        return next((size for size in HEAD_DIMS if size >= head_dim), head_dim)

    def unsupported(self, **shape: Any) -> str | None:
        return _gpu_kernel().unsupported(compute_capability=self.compute_capability, **shape)

    def prepare(self, batch: RaggedBatch, **shape: Any) -> dict[str, Any]:
        """Arguments that all of a step's layers can share."""
        return {
            "work": _gpu_kernel().plan_work(
                batch, compute_capability=self.compute_capability, tiles=self.tiles, **shape
            )
        }

    def __call__(self, queries: Array, pool: Pool, layer: Array, batch: RaggedBatch, **options: Any) -> Array:
        options |= {"compute_capability": self.compute_capability, "tiles": self.tiles, "interpret": self.interpret}
        return _gpu_kernel().paged_attention(queries.astype(pool.dtype), pool, layer, batch, **options)


def _gpu_kernel() -> Any:
    from jaxserve.pallas_kernels import attention_gpu  # Slow to import, and a CPU never needs it.

    return attention_gpu


type AttentionKernel = XlaAttention | PallasAttention


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each token's key and value go. Padding names a page past the pool's end, and is dropped."""

    pages: Int[Array, " tokens"]
    offsets: Int[Array, " tokens"]


@dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """Attention for one step, over a pool whose KV heads are split along one axis of a mesh."""

    kernel: AttentionKernel
    mesh: Mesh
    head_axis: str
    batch: RaggedBatch
    placement: Placement
    window: int | None = None
    prepared: dict[str, Any] = field(default_factory=dict)

    def for_layers(self, pool: Pool, *, group: int, window: int | None = None) -> "PagedAttention":
        """Do once, outside the loop over layers, what is the same for all those with this window."""
        *_, kv_heads, page_size, head_dim = pool.shape
        kv_heads //= self.mesh.shape[self.head_axis]
        shape = {"tokens": len(self.placement.pages), "heads": kv_heads * group, "kv_heads": kv_heads}
        prepared = self.kernel.prepare(self.batch, **shape, head_dim=head_dim, page_size=page_size, window=window)
        return replace(self, window=window, prepared=prepared)

    def __call__(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys_and_values: Float[Array, "tokens 2 kv_heads head_dim"],
        pool: Pool,
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "tokens heads head_dim"], Pool]:
        """Store this step's keys and values, then attend each token to the earlier tokens of its own sequence."""
        head_dim = queries.shape[-1]

        def widen(heads: Array) -> Array:  # A kernel may need the pool's heads wider than the model's.
            return jnp.pad(heads, [(0, 0)] * (heads.ndim - 1) + [(0, pool.shape[-1] - head_dim)])

        def on_each_device(
            queries: Array,
            new: Array,
            pool: Pool,
            layer: Array,
            batch: RaggedBatch,
            placement: Placement,
            prepared: Any,
        ) -> tuple[Array, Pool]:
            pool = _store(pool, layer, placement, widen(new))
            output = self.kernel(
                widen(queries), pool, layer, batch, scale=head_dim**-0.5, window=self.window, **prepared
            )
            return output[..., :head_dim], pool

        heads, new_heads, pool_heads = (P(*[None] * axis, self.head_axis) for axis in (1, 2, 3))
        sharded = jax.shard_map(
            on_each_device,
            mesh=self.mesh,
            in_specs=(heads, new_heads, pool_heads, P(), P(), P(), P()),
            out_specs=(heads, pool_heads),
            check_vma=False,
        )
        run = sharded if self.mesh.size > 1 else on_each_device
        return run(queries, keys_and_values, pool, layer, self.batch, self.placement, self.prepared)


def _store(pool: Pool, layer: Array, placement: Placement, new: Float[Array, "tokens 2 kv_heads head_dim"]) -> Pool:
    # Indexing every axis but the last keeps XLA from transposing the pool to suit the scatter.
    pages, offsets = placement.pages[:, None, None], placement.offsets[:, None, None]
    places = (layer, pages, jnp.arange(2)[:, None], jnp.arange(pool.shape[3]), offsets)
    return pool.at[places].set(new.astype(pool.dtype), mode="drop")
