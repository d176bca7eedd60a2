"""Every program that runs on the devices, with the abstract arguments that it is compiled for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Int

from jaxserve.models.batch import Batch, Rows
from jaxserve.models.caches import Addresses, Cache
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.kernel import Placement
from jaxserve.runtime.cache.host_pages import PAGES_AT_ONCE, Pool, in_transit
from jaxserve.runtime.execution import sampler
from jaxserve.runtime.execution.adapter_slots import lower_loading, slots_of
from jaxserve.runtime.execution.sampler import Adjustments, Sampled, Variant
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import ON_DEVICE, mask_words


class Lowering(NamedTuple):
    lower: Callable[[], jax.stages.Lowered]
    description: str
    """With its name, this tells a program from any other that this version of the code can lower."""


@dataclass(frozen=True, kw_only=True)
class Shapes:
    limits: Limits
    max_model_len: int
    max_alternatives: int
    sampler_variants: tuple[Variant, ...]
    has_two_ropes: bool = False
    hidden_cells: int = 0
    """Hidden states that are kept for an MTP head."""
    is_draft: bool = False
    """A drafting model has no use for penalties."""
    position_offset: int = 0
    """An MTP head takes each token this many positions before its own."""

    @property
    def table_width(self) -> int:
        return -(-self.max_model_len // self.limits.page_size)

    def batch_fields(self, bucket: int) -> dict[str, slice]:
        """Where each array lies in the one buffer that carries a step's batch to the devices."""
        sequences, rows = min(bucket, self.limits.num_slots), min(bucket, self.limits.row_buckets.sizes[-1])
        sizes = {
            **dict.fromkeys(("token_ids", "positions", "token_slots"), bucket),
            "token_pages": len(self.limits.windows) * bucket,
            "token_adapters": bucket if self.limits.num_adapter_slots else 0,
            "token_is_long": bucket if self.has_two_ropes else 0,
            **dict.fromkeys(("hidden_sources", "hidden_targets"), bucket if self.hidden_cells else 0),
            "query_starts": sequences + 1,
            "context_lengths": sequences,
            "slots": sequences,
            "row_tokens": rows,
            "num_sequences": 1,
            "num_decodes": 1,
        }
        ends = accumulate(sizes.values())
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


class _Flat[M: nnx.Module]:
    """A module's weights cross into a program as a flat list, so that loading a compiled one needs no tracing."""

    def __init__(self, module: M) -> None:
        self._graph, state = nnx.split(module)
        weights, self._structure = jax.tree.flatten(state)
        self.abstract = [jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding) for array in weights]
        schemes = [(stack.source.scope.layers, stack.scheme, stack.form) for stack in find_modules(module, Matrices)]
        self.description = repr((schemes, [(array.shape, array.dtype, array.sharding.spec) for array in weights]))

    def rebuild(self, weights: list[Array]) -> M:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))


class Programs:
    def __init__(self, model: Decoder, shapes: Shapes, pool_dtype: Any) -> None:
        self.shapes, self._has_drafts = shapes, bool(shapes.limits.speculation) and not shapes.is_draft
        self._family, self._layout, self._config = type(model), model.layout, model.config
        self._model, self._head = _Flat(model), _Flat(model.head)
        self._adapters = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in slots_of(model)]

        limits, config, layout = shapes.limits, model.config, model.layout
        pool = model.cache_layout.declare_pool(
            layout, pages=limits.num_pages, page_size=limits.page_size, dtype=pool_dtype
        )
        kept = self._everywhere(shapes.hidden_cells, config.hidden_size, dtype=layout.dtype)
        recurrent = model.cache_layout.declare_recurrent(layout, slots=limits.num_slots + limits.num_snapshots)
        self.cache = Cache(pool, recurrent, kept if shapes.hidden_cells else None)
        self._table = self._everywhere(len(limits.windows), limits.num_slots, shapes.table_width)
        self._last_tokens = self._everywhere(limits.num_slots)
        self._hidden = self._everywhere(limits.row_buckets.sizes[-1], config.hidden_size, dtype=layout.dtype)
        adjusted = 1 if shapes.is_draft else limits.num_slots, config.vocab_size
        self._adjustments = Adjustments(
            history=self._everywhere(*adjusted), bias=self._everywhere(*adjusted, dtype=jnp.float32)
        )
        self._masks = {rows: self._everywhere(rows, mask_words(config.vocab_size)) for rows in limits.row_buckets.sizes}

    @property
    def state(self) -> tuple[Any, ...]:
        """All that lives on between steps, in the abstract. The masks are blanks, for steps that have none to send."""
        return self.cache, self._table, self._last_tokens, self._adjustments, self._masks

    def lowerings(self) -> dict[str, Lowering]:
        limits, layout, config = self.shapes.limits, self._layout, self._config
        common = layout.dtype, layout.backend, _sizes((self._hidden, self._adjustments, self._last_tokens))
        of_model = self._family, config, self._model.description, self.shapes.max_model_len, self.shapes.has_two_ropes
        of_forward = repr((common, of_model, _sizes(self.state)))
        of_sample = repr(
            (common, self._head.description, config.logit_cap, self.shapes.max_alternatives, self._has_drafts)
        )
        load_adapter = Lowering(partial(lower_loading, self._adapters, layout.sharding()), self._model.description)
        return {
            **({"load_adapter": load_adapter} if self._adapters else {}),
            "load_pages": Lowering(self._load_pages, _sizes(self._table)),
            "load_adjustments": Lowering(self._load_adjustments, _sizes(self._adjustments)),
            **({"copy_state": Lowering(self._copy_state, _sizes(self.cache))} if self.cache.recurrent else {}),
            **{
                f"{name}_pages": Lowering(lower, _sizes(self.cache.pool))
                for name, lower in {"read": self._read_pages, "write": self._write_pages}.items()
                if limits.num_host_pages
            },
            **{
                f"forward_{bucket}": Lowering(partial(self.forward, bucket), of_forward)
                for bucket in limits.token_buckets.sizes
            },
            **{
                f"sample_{variant}_{bucket}": Lowering(partial(self.sample, bucket, variant), of_sample)
                for variant in self.shapes.sampler_variants
                for bucket in limits.row_buckets.sizes
            },
        }

    def forward(self, bucket: int) -> jax.stages.Lowered:
        fields, page_size, layout = self.shapes.batch_fields(bucket), self.shapes.limits.page_size, self._layout

        def forward(
            weights: list[Array], cache: Cache, table: Array, last_tokens: Array, packed: Int[Array, " fields"]
        ) -> tuple[Cache, Array, Array, Array]:
            given = {name: packed[place] for name, place in fields.items()}
            positions, slots, pages = given["positions"], given["token_slots"], given["token_pages"].reshape(-1, bucket)
            pending = last_tokens.at[slots].get(mode="clip")
            # The table stays on the device and learns of each page from the tokens written to it.
            table = table.at[jnp.arange(len(table))[:, None], slots, positions // page_size].set(pages, mode="drop")
            sequences = RaggedBatch(
                query_starts=given["query_starts"],
                context_lengths=given["context_lengths"],
                slots=given["slots"],
                page_table=table.reshape(-1, table.shape[-1]),
                num_sequences=given["num_sequences"][0],
                num_decodes=given["num_decodes"][0],
            )
            placement = Placement(pages=pages, offsets=positions % page_size)
            batch = Batch(
                token_ids=jnp.where(given["token_ids"] == ON_DEVICE, pending, given["token_ids"]),
                positions=positions,
                rope_positions=positions,
                is_long=given["token_is_long"] != 0 if self.shapes.has_two_ropes else None,
                rows=Rows(given["query_starts"][-1], given["token_adapters"]),
                previous_hidden=cache.hidden[given["hidden_sources"]] if self.shapes.position_offset else None,  # type: ignore[index]
            )
            model = self._model.rebuild(weights)
            hidden, cache = model.step(batch, Addresses(sequences, placement, positions), cache)
            if (kept := cache.hidden) is not None:
                cache = cache._replace(
                    hidden=kept.at[given["hidden_targets"]].set(hidden.astype(kept.dtype), mode="drop")
                )
            rows = hidden[given["row_tokens"]].astype(self._hidden.dtype)
            return (
                cache,
                table,
                jnp.pad(rows, ((0, self._hidden.shape[0] - len(rows)), (0, 0))),
                jnp.isfinite(hidden).all(-1),
            )

        packed = self._everywhere(fields["num_decodes"].stop)
        inputs = self._model.abstract, self.cache, self._table, self._last_tokens, packed
        outputs = _shardings(self.cache), *[layout.sharding()] * 3
        on_each = layout.on_each_device(forward, _shardings(inputs), outputs)
        with jax.default_matmul_precision(layout.matmul_precision):
            options = layout.backend.compiler_options
            return jax.jit(on_each, donate_argnums=(1, 2), out_shardings=outputs, compiler_options=options).lower(
                *inputs
            )

    def sample(self, bucket: int, variant: Variant) -> jax.stages.Lowered:
        layout, everywhere = self._layout, self._layout.sharding()

        def all_logits(weights: list[Array], hidden: Array, num_rows: Array) -> Array:
            own = self._head.rebuild(weights)(hidden, Rows(num_rows))
            return layout.gather(own, "vocab")[:, : self._config.vocab_size]

        def sample(
            weights: list[Array], hidden: Array, last_tokens: Array, adjustments: Adjustments, masks: Array, rows: Array
        ) -> tuple[Array, Adjustments, Sampled]:
            num_rows = sampler.count_real_rows(rows, self.shapes.limits.num_slots)
            sampled, slots, adjustments = sampler.sample(
                all_logits(weights, hidden[:bucket], num_rows),
                rows,
                adjustments,
                masks,
                max_alternatives=self.shapes.max_alternatives,
                variant=variant,
                kernel=layout.backend.sampler,
                has_drafts=self._has_drafts,
            )
            return last_tokens.at[slots].set(sampled.tokens, mode="drop"), adjustments, sampled

        rows = self._everywhere(bucket, sampler.ROW.itemsize // 4)
        on_each = layout.on_each_device(sample, (_shardings(self._head.abstract), *[everywhere] * 5), everywhere)
        program = jax.jit(
            on_each, donate_argnums=(2, 3), out_shardings=everywhere, compiler_options=layout.backend.compiler_options
        )
        masks = self._everywhere(bucket, mask_words(self._config.vocab_size))
        return program.lower(self._head.abstract, self._hidden, self._last_tokens, self._adjustments, masks, rows)

    def new_state(self) -> jax.stages.Lowered:
        """Not among `lowerings`, because on a CPU it holds a Python callback and so cannot be stored."""
        mesh = self._layout.mesh

        def unwritten(abstract: jax.ShapeDtypeStruct) -> Array:
            # An MTP head leaves the last place of a page empty until the next token comes, which it may never do.
            if not self._layout.backend.defaults.has_host_memory or self.shapes.position_offset:
                return jnp.zeros_like(abstract)
            # Never read before it is written. Zeroing it would take a second, and commit memory that may never be used.
            sharding: Any = abstract.sharding
            shard = jax.ShapeDtypeStruct(sharding.shard_shape(abstract.shape), abstract.dtype)
            leave_alone = buffer_callback(lambda context, output: None, shard)
            return jax.shard_map(leave_alone, mesh=mesh, in_specs=(), out_specs=sharding.spec, check_vma=False)()

        def new_state() -> tuple[Any, ...]:
            cache, adjustments = jax.tree.map(unwritten, (self.cache, self._adjustments))
            table, last_tokens, masks = jax.tree.map(jnp.zeros_like, (self._table, self._last_tokens, self._masks))
            return cache, table, last_tokens, adjustments, masks

        return jax.jit(new_state, out_shardings=_shardings(self.state)).lower()

    def _load_pages(self) -> jax.stages.Lowered:
        def load_pages(table: Array, slot: Array, pages: Array) -> Array:
            return lax.dynamic_update_index_in_dim(table, pages, slot, 1)

        program = jax.jit(load_pages, donate_argnums=0, out_shardings=self._layout.sharding())
        return program.lower(self._table, self._everywhere(), self._everywhere(*self._table.shape[::2]))

    def _read_pages(self) -> jax.stages.Lowered:
        def read_pages(pool: Pool, pages: Array) -> Pool:
            return tuple(array.at[jnp.arange(len(array)), pages[:, None]].get(mode="clip") for array in pool)

        program = jax.jit(read_pages, out_shardings=_shardings(self.cache.pool))
        return program.lower(self.cache.pool, self._everywhere(PAGES_AT_ONCE))

    def _write_pages(self) -> jax.stages.Lowered:
        def write_pages(pool: Pool, pages: Array, contents: Pool) -> Pool:
            def write(array: Array, new: Array) -> Array:
                return array.at[jnp.arange(len(array)), pages[:, None]].set(new, mode="drop")

            return jax.tree.map(write, pool, contents)

        pool = self.cache.pool
        program = jax.jit(write_pages, donate_argnums=0, out_shardings=_shardings(pool))
        return program.lower(pool, self._everywhere(PAGES_AT_ONCE), jax.tree.map(in_transit, pool))

    def _copy_state(self) -> jax.stages.Lowered:
        def copy_state(state: Any, source: Array, target: Array) -> Any:
            rows = jax.tree.map(partial(lax.dynamic_index_in_dim, index=source, axis=1), state)
            # Without the barrier, XLA reads as it writes, and copies the whole array to make that safe.
            rows = lax.optimization_barrier(rows)
            return jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=target, axis=1), state, rows)

        program = jax.jit(copy_state, donate_argnums=0, out_shardings=_shardings(self.cache.recurrent))
        return program.lower(self.cache.recurrent, self._everywhere(), self._everywhere())

    def _load_adjustments(self) -> jax.stages.Lowered:
        def load_adjustments(state: Adjustments, slot: Array, history: Array, bias: Array) -> Adjustments:
            return Adjustments(history=state.history.at[slot].set(history), bias=state.bias.at[slot].set(bias))

        rows = (self._everywhere(self._config.vocab_size, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
        program = jax.jit(load_adjustments, donate_argnums=0, out_shardings=self._layout.sharding())
        return program.lower(self._adjustments, self._everywhere(), *rows)

    def _everywhere(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._layout.sharding())


def _shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)


def _sizes(arrays: Any) -> str:
    return repr([(array.shape, array.dtype) for array in jax.tree.leaves(arrays)])
