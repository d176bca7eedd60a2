"""Paged attention behind one function, whichever kernel runs it."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.attention import xla as attention_xla
from jaxserve.pallas_kernels.attention.batch import Pool, RaggedBatch, locate_layer
from jaxserve.pallas_kernels.attention.gpu_tiles import HEAD_DIMS, Tiles, default_tiles
from jaxserve.pallas_kernels.attention.head_products import HeadStack, multiply_heads
from jaxserve.pallas_kernels.attention.pool_types import FP8, to_pool


class AttentionKernel(Protocol):
    @property
    def name(self) -> str: ...

    def pool_head_dim(self, head_dim: int) -> int:
        """A kernel may need the pool's heads wider than the model's."""

    def prepare(self, batch: RaggedBatch, **shape: Any) -> dict[str, Any]:
        """Arguments that all of a step's layers can share."""

    def store_and_attend(
        self,
        step: "PagedAttention",
        queries: Array,
        keys: Array | None,
        values: Array | None,
        pool: Pool,
        table: Array,
        layer: Array,
        *,
        scale: float,
        softcap: float | None,
        sinks: Array | None,
    ) -> tuple[Array, Pool]: ...

    def multiply_heads(
        self, inputs: Array, stack: HeadStack, entry: Array | int, slots: Array, *, rows: range, transposed: bool
    ) -> Array:
        """See `head_products.multiply_heads`."""


class _ReadsThePool:
    """A kernel that only reads the pool, once XLA has stored the step's keys and values."""

    multiply_heads = staticmethod(multiply_heads)

    def __call__(self, queries: Array, pool: Pool, layer: Array, batch: RaggedBatch, **options: Any) -> Array:
        raise NotImplementedError

    def query_dtype(self, model_dtype: Any) -> Any:
        return jnp.float32

    def store_and_attend(
        self,
        step: "PagedAttention",
        queries: Array,
        keys: Array | None,
        values: Array | None,
        pool: Pool,
        table: Array,
        layer: Array,
        **options: Any,
    ) -> tuple[Array, Pool]:
        head_dim, pages = queries.shape[-1], step.placement.pages
        declared_shape = pool.shape
        pool = pool.reshape(step.pool_shape or declared_shape)

        def widen(heads: Array) -> Array:
            return jnp.pad(heads, [(0, 0)] * (heads.ndim - 1) + [(0, pool.shape[-1] - head_dim)])

        if len(pages) > 1:
            options["slot_offset"] = step.first_slot(table)
        if keys is not None:
            new = widen(jnp.stack([keys] if values is None else [keys, values], axis=1))
            pool = _store(pool, layer, pages[table if len(pages) > 1 else 0], step.placement.offsets, new)
        queries = widen(queries).astype(self.query_dtype(step.dtype))
        options |= {"window": step.window, "value_dim": step.value_dim}
        output = self(queries, pool, layer, step.batch, **options, **step.prepared)
        return output[..., : step.value_dim or head_dim].astype(jnp.float32), pool.reshape(declared_shape)


@dataclass(frozen=True, kw_only=True)
class XlaAttention(_ReadsThePool):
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
class PallasAttention(_ReadsThePool):
    compute_capability: int
    wgmma: bool = True
    """Whether to prefill with wgmma, where the card and the heads allow it."""
    splits: bool = True
    """Whether to spread a context over several blocks, in a step that has too few. No result depends on it."""
    tiles: Tiles | None = None
    """In place of the defaults."""
    interpret: Any = None

    @property
    def name(self) -> str:
        return "pallas" if self.wgmma else "pallas-mma"

    def pool_head_dim(self, head_dim: int) -> int:
        return next((size for size in HEAD_DIMS if size >= head_dim), head_dim)

    def query_dtype(self, model_dtype: Any) -> Any:
        return model_dtype

    def unsupported(self, **shape: Any) -> str | None:
        return _gpu_kernel().unsupported(compute_capability=self.compute_capability, **shape)

    def plainer(self) -> "PallasAttention | None":
        """The kernel to try if this one fails its check: the same without wgmma, on a card that has it."""
        return replace(self, wgmma=False) if self.wgmma and self.compute_capability == 90 else None

    def tiles_for(self, head_dim: int, pool_dtype: Any, *, latent: bool = False) -> Tiles:
        tiles = self.tiles or default_tiles(
            compute_capability=self.compute_capability,
            head_dim=head_dim,
            fp8=pool_dtype == FP8,
            latent=latent,
            wgmma=self.wgmma,
        )
        if self.splits:
            return tiles
        return replace(tiles, decode=replace(tiles.decode, blocks=1), prefill=replace(tiles.prefill, blocks=1))

    def prepare(
        self, batch: RaggedBatch, *, pool_dtype: Any = None, latent: bool = False, **shape: Any
    ) -> dict[str, Any]:
        tiles = self.tiles_for(shape["head_dim"], pool_dtype, latent=latent)
        return {"work": _gpu_kernel().plan_work(batch, tiles=tiles, **shape)}

    def __call__(self, queries: Array, pool: Pool, layer: Array, batch: RaggedBatch, **options: Any) -> Array:
        tiles = self.tiles_for(pool.shape[-1], pool.dtype, latent=pool.shape[2] == 1)
        options |= {"compute_capability": self.compute_capability, "tiles": tiles, "interpret": self.interpret}
        return _gpu_kernel().paged_attention(queries, pool, layer, batch, **options)


def _gpu_kernel() -> Any:
    from jaxserve.pallas_kernels.attention import gpu as attention_gpu

    return attention_gpu


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each token's key and value go. Padding names a page past the pool's end, and is dropped."""

    pages: Int[Array, "tables tokens"]
    offsets: Int[Array, " tokens"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class PagedAttention:
    """Attention for one step on one device. The batch's page table holds the slots of one table after another."""

    kernel: AttentionKernel = field(metadata={"static": True})
    batch: RaggedBatch
    placement: Placement
    dtype: Any = field(metadata={"static": True})
    """The model's."""
    window: int | None = field(default=None, metadata={"static": True})
    value_dim: int | None = field(default=None, metadata={"static": True})
    """For a pool of latents: how many of a key's first elements are its value."""
    pool_shape: tuple[int, ...] | None = field(default=None, metadata={"static": True})
    """How these layers see the pool, if it was declared for layers of another shape."""
    prepared: dict[str, Any] = field(default_factory=dict)

    def for_layers(
        self, pool: Pool, *, heads: int, window: int | None, value_dim: int | None = None
    ) -> "PagedAttention":
        """Do once, outside the loop over layers, what is the same for all those with this window."""
        _, _, planes, kv_heads, page_size, head_dim = pool.shape
        prepared = self.kernel.prepare(
            self.batch,
            tokens=len(self.placement.offsets),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            page_size=page_size,
            pool_dtype=pool.dtype,
            latent=planes == 1,
            window=window,
        )
        return replace(self, window=window, value_dim=value_dim, pool_shape=pool.shape, prepared=prepared)

    def first_slot(self, table: Int[Array, ""]) -> Int[Array, ""] | int:
        """The row of the page table at which one of the tables begins."""
        tables = len(self.placement.pages)
        return table * (len(self.batch.page_table) // tables) if tables > 1 else 0

    def __call__(
        self,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"] | None,
        values: Float[Array, "tokens kv_heads head_dim"] | None,
        pool: Pool,
        table: Int[Array, ""],
        layer: Int[Array, ""],
        **options: Any,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        """Store this step's keys and values, then attend each token to the earlier tokens of its own sequence.

        Latents are keys without values. A layer that reads what another has stored has neither.
        """
        return self.kernel.store_and_attend(self, queries, keys, values, pool, table, layer, **options)


def _store(
    pool: Pool, layer: Array, pages: Array, offsets: Array, new: Float[Array, "tokens planes kv_heads head_dim"]
) -> Pool:
    entry, first_plane = locate_layer(pool.shape, layer)
    planes = first_plane + jnp.arange(new.shape[1])
    # Indexing every axis but the last keeps XLA from transposing the pool to suit the scatter.
    places = (entry, pages[:, None, None], planes[:, None], jnp.arange(pool.shape[3]), offsets[:, None, None])
    return pool.at[places].set(to_pool(new, pool.dtype), mode="drop")
