"""Paged attention on the CPU kernel, which keeps keys transposed within a page. src/attention.cc has the layout."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.attention.batch import Pool, RaggedBatch
from jaxserve.pallas_kernels.attention.kernel import PagedAttention

STRIP = 16


@dataclass(frozen=True, kw_only=True)
class NativeAttention:
    library: Library
    name = "native"

    def pool_head_dim(self, head_dim: int) -> int:
        return head_dim + -head_dim % STRIP

    def prepare(self, batch: RaggedBatch, **shape: Any) -> dict[str, Any]:
        return {}

    def store_and_attend(
        self,
        step: PagedAttention,
        queries: Float[Array, "tokens heads head_dim"],
        keys: Float[Array, "tokens kv_heads head_dim"],
        values: Float[Array, "tokens kv_heads head_dim"],
        pool: Pool,
        table: Int[Array, ""],
        layer: Int[Array, ""],
        *,
        scale: float,
        softcap: float | None,
        sinks: Float[Array, " heads"] | None,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Pool]:
        """New keys and values find their pages through the page table, as the old ones do."""
        batch = step.batch
        return self.library.call(
            "attention",
            (jax.ShapeDtypeStruct(queries.shape, jnp.float32), jax.ShapeDtypeStruct(pool.shape, pool.dtype)),
            *(queries, keys, values, pool, jnp.int32(layer)),
            *(batch.query_starts, batch.context_lengths, batch.slots, batch.page_table, batch.num_sequences),
            jnp.int32(step.first_slot(table)),
            jnp.zeros(0) if sinks is None else sinks,
            in_place=3,
            scale=float(scale),
            softcap=float(softcap or 0),
            window=step.window or 0,
        )
