"""The paged cache of ordinary attention: a key and a value for each token and KV head."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxserve.models.caches import Addresses, PagedSpec
from jaxserve.models.config import ModelConfig
from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.attention.batch import Pool
from jaxserve.pallas_kernels.attention.dense import PlainAttention
from jaxserve.pallas_kernels.attention.kernel import PagedAttention


@dataclass(frozen=True, kw_only=True)
class KeyValueSpec(PagedSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, config: ModelConfig, window: int | None = None) -> "KeyValueSpec":
        """For a model whose layers all have the same heads."""
        return cls(
            num_heads=config.num_heads, num_kv_heads=config.num_kv_heads, head_dim=config.head_dim, window=window
        )

    @property
    def flops_per_pair(self) -> int:
        return 4 * self.num_heads * self.head_dim

    def place_heads(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """The query heads and the KV heads that each device holds."""
        return layout.place_heads(self.num_heads, self.num_kv_heads)

    def declare(self, layout: Layout, *, layers: int, pages: int, page_size: int, dtype: Any) -> jax.ShapeDtypeStruct:
        _, kv_heads = self.place_heads(layout)
        head_dim = layout.backend.attention.pool_head_dim(self.head_dim)
        shape = (layers, pages, 2, kv_heads.size, page_size, head_dim)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(None, None, None, "heads"))

    def shareable_size(self, layout: Layout) -> int | None:
        _, kv_heads = self.place_heads(layout)
        return 2 * kv_heads.shape[1] * layout.backend.attention.pool_head_dim(self.head_dim)

    def for_step(self, layout: Layout, addresses: Addresses, arrays: Pool) -> PagedAttention:
        query_heads, kv_heads = self.place_heads(layout)
        entries, pages, _, _, page_size, _ = arrays.shape
        head_dim = layout.backend.attention.pool_head_dim(self.head_dim)
        pool = arrays.reshape(entries, pages, -1, kv_heads.shape[1], page_size, head_dim)
        attention = PagedAttention(
            kernel=layout.backend.attention,
            batch=addresses.sequences if self.is_two_way else replace(addresses.sequences, two_way=None),
            placement=addresses.placement,
            dtype=layout.dtype,
        )
        return attention.for_layers(pool, heads=query_heads.shape[1], window=self.window)

    def for_training(self, layout: Layout, length: int) -> PlainAttention:
        return PlainAttention(length=length, window=self.window, stored_dtype=layout.dtype, dtype=layout.operand_dtype)
