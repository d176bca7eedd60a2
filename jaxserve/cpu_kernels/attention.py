"""Paged attention on the CPU kernel, which keeps keys transposed within a page. src/attention.cc has the layout."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.attention.batch import Pool, RaggedBatch
from jaxserve.pallas_kernels.attention.head_products import HeadStack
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
        keys: Float[Array, "tokens kv_heads head_dim"] | None,
        values: Float[Array, "tokens kv_heads head_dim"] | None,
        pool: Pool,
        table: Int[Array, ""],
        layer: Int[Array, ""],
        *,
        scale: float,
        softcap: float | None,
        sinks: Float[Array, " heads"] | None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pool]:
        """New keys and values find their pages through the page table, as the old ones do."""
        batch = step.batch
        tokens, heads, head_dim = queries.shape
        # XLA would copy a pool that was reshaped on its way to the kernel.
        _, _, planes, kv_heads, _, pool_head_dim = step.pool_shape or pool.shape
        outputs = jax.ShapeDtypeStruct((tokens, heads, step.value_dim or head_dim), jnp.float32)
        return self.library.call(
            "attention",
            (outputs, jax.ShapeDtypeStruct(pool.shape, pool.dtype)),
            *(queries, _or_empty(keys), _or_empty(values), pool, jnp.int32(layer)),
            *(batch.query_starts, batch.context_lengths, batch.slots, batch.page_table, batch.num_sequences),
            jnp.int32(step.first_slot(table)),
            _or_empty(sinks),
            _or_empty(batch.two_way),
            in_place=3,
            scale=float(scale),
            softcap=float(softcap or 0),
            window=step.window or 0,
            planes=planes,
            kv_heads=kv_heads,
            pool_head_dim=pool_head_dim,
        )

    def multiply_heads(
        self, inputs: Array, stack: HeadStack, entry: Array | int, slots: Array, *, rows: range, transposed: bool
    ) -> Array:
        outputs = jax.ShapeDtypeStruct((*inputs.shape[:2], len(rows) if transposed else stack.shape[-1]), jnp.float32)
        arguments = inputs, stack, jnp.int32(entry), slots
        return self.library.call("head_products", outputs, *arguments, first_row=rows.start, transposed=int(transposed))


def _or_empty(array: Array | None) -> Array:
    return jnp.zeros(0) if array is None else array
