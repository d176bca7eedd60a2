"""Every program that runs on the devices, with the abstract arguments that it is compiled for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Int

from jaxserve.models.llama import Llama
from jaxserve.models.sharding import TENSOR, Layout
from jaxserve.pallas_kernels.attention import AttentionKernel, PagedAttention, Placement
from jaxserve.pallas_kernels.batch import Pool, RaggedBatch
from jaxserve.runtime import sampler
from jaxserve.runtime.plan import ON_DEVICE
from jaxserve.runtime.sampler import Adjustments, Sampled, Variant
from jaxserve.runtime.scheduler import Limits

type Lowering = Callable[[], jax.stages.Lowered]


@dataclass(frozen=True, kw_only=True)
class Shapes:
    limits: Limits
    max_model_len: int
    max_alternatives: int
    sampler_variants: tuple[Variant, ...]

    @property
    def table_width(self) -> int:
        return -(-self.max_model_len // self.limits.page_size)

    def batch_fields(self, bucket: int) -> dict[str, slice]:
        """Where each array lies in the one buffer that carries a step's batch to the devices."""
        sequences, rows = min(bucket, self.limits.num_slots), min(bucket, self.limits.row_buckets.sizes[-1])
        sizes = {
            **dict.fromkeys(("token_ids", "positions", "token_slots", "token_pages"), bucket),
            "query_starts": sequences + 1,
            "context_lengths": sequences,
            "slots": sequences,
            "row_tokens": rows,
            "num_sequences": 1,
            "num_decodes": 1,
        }
        ends = accumulate(sizes.values())
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


class Programs:
    """Weights cross into a program as a flat list, so that loading a compiled one needs no tracing."""

    def __init__(self, model: Llama, layout: Layout, kernel: AttentionKernel, shapes: Shapes) -> None:
        self.shapes = shapes
        self._layout, self._kernel, self._config = layout, kernel, model.config
        self._graph, state = nnx.split(model)
        weights, self._structure = jax.tree.flatten(state)
        self._weights = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding) for array in weights]

        limits, config = shapes.limits, model.config
        head_dim = kernel.pool_head_dim(config.head_dim)
        self.pool = jax.ShapeDtypeStruct(
            (config.num_layers, limits.num_pages, 2, model.attention.num_kv_heads, limits.page_size, head_dim),
            layout.dtype,
            sharding=layout.sharding(None, None, None, "heads"),
        )
        self._table = self._everywhere(limits.num_slots, shapes.table_width)
        self._last_tokens = self._everywhere(limits.num_slots)
        self._hidden = self._everywhere(limits.row_buckets.sizes[-1], config.hidden_size, dtype=layout.dtype)
        self._adjustments = Adjustments(
            history=self._everywhere(limits.num_slots, config.vocab_size),
            bias=self._everywhere(limits.num_slots, config.vocab_size, dtype=jnp.float32),
        )

    @property
    def state(self) -> tuple[Any, ...]:
        """The abstract pool, page table, last tokens and adjustments: all that lives on between steps."""
        return self.pool, self._table, self._last_tokens, self._adjustments

    def lowerings(self) -> dict[str, Lowering]:
        limits = self.shapes.limits
        return {
            "load_pages": self._load_pages,
            "load_adjustments": self._load_adjustments,
            **{f"forward_{bucket}": partial(self.forward, bucket) for bucket in limits.token_buckets.sizes},
            **{
                f"sample_{variant}_{bucket}": partial(self.sample, bucket, variant)
                for variant in self.shapes.sampler_variants
                for bucket in limits.row_buckets.sizes
            },
        }

    def forward(self, bucket: int) -> jax.stages.Lowered:
        fields, page_size = self.shapes.batch_fields(bucket), self.shapes.limits.page_size

        def forward(
            weights: list[Array], pool: Pool, table: Array, last_tokens: Array, packed: Int[Array, " fields"]
        ) -> tuple[Pool, Array, Array, Array]:
            batch = {name: packed[place] for name, place in fields.items()}
            positions, slots, pages = batch["positions"], batch["token_slots"], batch["token_pages"]
            pending = last_tokens.at[slots].get(mode="clip")
            token_ids = jnp.where(batch["token_ids"] == ON_DEVICE, pending, batch["token_ids"])
            # The table stays on the device and learns of each page from the tokens written to it.
            table = table.at[slots, positions // page_size].set(pages, mode="drop")
            attend = PagedAttention(
                kernel=self._kernel,
                mesh=self._layout.mesh,
                head_axis=TENSOR,
                batch=RaggedBatch(
                    query_starts=batch["query_starts"],
                    context_lengths=batch["context_lengths"],
                    slots=batch["slots"],
                    page_table=table,
                    num_sequences=batch["num_sequences"][0],
                    num_decodes=batch["num_decodes"][0],
                ),
                placement=Placement(pages=pages, offsets=positions % page_size),
            )
            hidden, pool = self._model(weights)(token_ids, positions, attend, pool)
            rows = hidden[batch["row_tokens"]].astype(self._hidden.dtype)
            return (
                pool,
                table,
                jnp.pad(rows, ((0, self._hidden.shape[0] - len(rows)), (0, 0))),
                jnp.isfinite(hidden).all(-1),
            )

        packed = self._everywhere(fields["num_decodes"].stop)
        everywhere = self._layout.sharding()
        program = jax.jit(forward, donate_argnums=(1, 2), out_shardings=(self.pool.sharding, *[everywhere] * 3))
        return program.lower(self._weights, self.pool, self._table, self._last_tokens, packed)

    def sample(self, bucket: int, variant: Variant) -> jax.stages.Lowered:
        def sample(
            weights: list[Array], hidden: Array, last_tokens: Array, adjustments: Adjustments, rows: Array
        ) -> tuple[Array, Adjustments, Sampled]:
            logits = lax.with_sharding_constraint(self._model(weights).logits(hidden[:bucket]), self._layout.sharding())
            sampled, slots, adjustments = sampler.sample(
                logits, rows, adjustments, max_alternatives=self.shapes.max_alternatives, variant=variant
            )
            return last_tokens.at[slots].set(sampled.tokens, mode="drop"), adjustments, sampled

        rows = self._everywhere(bucket, sampler.ROW.itemsize // 4)
        program = jax.jit(sample, donate_argnums=(2, 3), out_shardings=self._layout.sharding())
        return program.lower(self._weights, self._hidden, self._last_tokens, self._adjustments, rows)

    def new_state(self) -> jax.stages.Lowered:
        """Not among `lowerings`, because on a CPU it holds a Python callback and so cannot be stored."""
        mesh = self._layout.mesh

        def unwritten(abstract: jax.ShapeDtypeStruct) -> Array:
            if not self._layout.on_cpu:
                return jnp.zeros_like(abstract)
            # Never read before it is written. Zeroing it would take a second, and commit memory that may never be used.
            sharding: Any = abstract.sharding
            shard = jax.ShapeDtypeStruct(sharding.shard_shape(abstract.shape), abstract.dtype)
            leave_alone = buffer_callback(lambda context, output: None, shard)
            return jax.shard_map(leave_alone, mesh=mesh, in_specs=(), out_specs=sharding.spec, check_vma=False)()

        def new_state() -> tuple[Any, ...]:
            pool, adjustments = jax.tree.map(unwritten, (self.pool, self._adjustments))
            return pool, jnp.zeros_like(self._table), jnp.zeros_like(self._last_tokens), adjustments

        return jax.jit(new_state, out_shardings=jax.tree.map(lambda array: array.sharding, self.state)).lower()

    def _load_pages(self) -> jax.stages.Lowered:
        def load_pages(table: Array, slot: Array, pages: Array) -> Array:
            return table.at[slot].set(pages)

        program = jax.jit(load_pages, donate_argnums=0, out_shardings=self._layout.sharding())
        return program.lower(self._table, self._everywhere(), self._everywhere(self.shapes.table_width))

    def _load_adjustments(self) -> jax.stages.Lowered:
        def load_adjustments(state: Adjustments, slot: Array, history: Array, bias: Array) -> Adjustments:
            return Adjustments(history=state.history.at[slot].set(history), bias=state.bias.at[slot].set(bias))

        rows = (self._everywhere(self._config.vocab_size, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
        program = jax.jit(load_adjustments, donate_argnums=0, out_shardings=self._layout.sharding())
        return program.lower(self._adjustments, self._everywhere(), *rows)

    def _model(self, weights: list[Array]) -> Llama:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))

    def _everywhere(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._layout.sharding())
