"""Every program that runs on the devices, with the abstract arguments that it is compiled for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Float, Int

from jaxserve.models.batch import Batch, Rows, Seen
from jaxserve.models.caches import Addresses, Cache
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.kernel import Placement
from jaxserve.runtime.execution import sampler
from jaxserve.runtime.execution.adapter_slots import lower_loading, slots_of
from jaxserve.runtime.execution.copy_programs import PAGES_AT_ONCE, lower_reading, lower_writing
from jaxserve.runtime.execution.recent_tokens import Fields, Recent, move_back, trim_replays
from jaxserve.runtime.execution.sampler import NO_DRAFT, Adjustments, Sampled, Variant
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.plan import ON_DEVICE, SAMPLE, mask_words
from jaxserve.runtime.scheduling.tower_work import CELLS_PER_PAGE

ROPE_SHIFTS = "time_shifts", "row_shifts", "column_shifts"


class Lowering(NamedTuple):
    lower: Callable[[], jax.stages.Lowered]
    description: str
    """With its name, this tells a program from any other that this version of the code can lower."""


class RowStates(NamedTuple):
    """What a forward pass hands to the sampler."""

    hidden: Float[Array, "rows hidden"]
    tokens: Int[Array, " rows"] | None = None
    """With drafts: the token that each row follows."""
    positions: Int[Array, " rows"] | None = None
    """With drafts: the position of the token that each row chooses."""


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
        self._tower = _Flat(model.tower) if model.tower else None
        self._head_settings = model.head.description
        self._taps_settings = model.taps.description if model.taps else None
        self._adapters = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in slots_of(model)]

        limits, config, layout = shapes.limits, model.config, model.layout
        pool = model.cache_layout.declare_pool(
            layout, pages=limits.num_pages, page_size=limits.page_size, dtype=pool_dtype
        )
        kept = self._everywhere(shapes.hidden_cells, model.kept_size, dtype=layout.dtype)
        recurrent = model.cache_layout.declare_recurrent(layout, slots=limits.num_slots + limits.num_snapshots)
        self.cache = Cache(pool, recurrent, kept if shapes.hidden_cells else None)
        if model.tower and limits.tower:
            tokens = math.prod(limits.tower.slicing(limits.tower.most_tokens))
            memory = model.tower.declare_memory(tokens=tokens, cells=limits.tower.num_pages * CELLS_PER_PAGE)
            self.cache = self.cache._replace(pictures=memory)
        self._table = self._everywhere(len(limits.windows), limits.num_slots, shapes.table_width)
        ring = limits.speculation.ring_size if limits.speculation else 1
        rejected: Any = self._everywhere(limits.num_slots) if limits.speculation else None
        self._recent = Recent(self._everywhere(limits.num_slots, ring), rejected)
        most_rows = limits.row_buckets.sizes[-1]
        of_row = self._everywhere(most_rows) if limits.speculation else None
        self._rows = RowStates(self._everywhere(most_rows, config.hidden_size, dtype=layout.dtype), of_row, of_row)
        adjusted = 1 if shapes.is_draft else limits.num_slots, config.vocab_size
        self._adjustments = Adjustments(
            history=self._everywhere(*adjusted), bias=self._everywhere(*adjusted, dtype=jnp.float32)
        )
        self._masks = {rows: self._everywhere(rows, mask_words(config.vocab_size)) for rows in limits.row_buckets.sizes}

    @property
    def state(self) -> tuple[Any, ...]:
        """All that lives on between steps, in the abstract. The masks are blanks, for steps that have none to send."""
        return self.cache, self._table, self._recent, self._adjustments, self._masks

    def lowerings(self) -> dict[str, Lowering]:
        limits, layout, config = self.shapes.limits, self._layout, self._config
        common = layout.dtype, layout.backend, _sizes((self._rows, self._adjustments, self._recent))
        of_model = self._family, config, self._model.description, self.shapes.max_model_len, self.shapes.has_two_ropes
        of_forward = repr((common, of_model, self._taps_settings, _sizes(self.state), self.shapes.has_replays))
        of_sample = repr(
            (common, self._head.description, self._head_settings, self.shapes.max_alternatives, self._has_drafts)
        )
        has_replays = self.shapes.has_replays
        load_adapter = Lowering(partial(lower_loading, self._adapters, layout.sharding()), self._model.description)
        return {
            **({"load_adapter": load_adapter} if self._adapters else {}),
            "load_pages": Lowering(self._load_pages, _sizes(self._table)),
            "load_adjustments": Lowering(self._load_adjustments, _sizes(self._adjustments)),
            **({"copy_state": Lowering(self._copy_state, _sizes(self.cache))} if self.cache.recurrent else {}),
            **({"roll_back": Lowering(self._roll_back, of_forward)} if self.cache.recurrent and has_replays else {}),
            **(self._copies("pool", PAGES_AT_ONCE) | self._copies("recurrent", 1) if limits.has_store else {}),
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
            weights: list[Array], cache: Cache, table: Array, recent: Recent, packed: Int[Array, " fields"]
        ) -> tuple[Cache, Array, RowStates, Array]:
            given = {name: packed[place] for name, place in fields.items()}
            pages = given["token_pages"].reshape(-1, bucket)
            # The table stays on the device and learns of each page from the tokens written to it.
            table = _entries(table, given, page_size).set(pages, mode="drop")
            new_indices = None
            if self.shapes.limits.speculation:
                given, new_indices = self._correct(given, recent)
                pages = _entries(table, given, page_size).get(mode="fill", fill_value=self.shapes.limits.num_pages)
            positions = given["positions"]
            next_positions = positions + self.shapes.position_offset + 1
            # A row that met NaN yields -1, and a draft model may have more tokens than the model.
            pending = jnp.clip(recent.read(given["token_slots"], next_positions - 1), 0, self._config.vocab_size - 1)
            sequences = RaggedBatch(
                query_starts=given["query_starts"],
                context_lengths=given["context_lengths"],
                slots=given["slots"],
                page_table=table.reshape(-1, table.shape[-1]),
                num_sequences=given["num_sequences"][0],
                num_decodes=given["num_decodes"][0],
                two_way=given["two_way"].reshape(-1, 2) if len(given["two_way"]) else None,
            )
            placement = Placement(pages=pages, offsets=positions % page_size)
            batch = Batch(
                token_ids=jnp.where(given["token_ids"] == ON_DEVICE, pending, given["token_ids"]),
                positions=positions,
                rope_positions=positions,
                rope_shifts=jnp.stack([given[name] for name in ROPE_SHIFTS]) if len(given["row_shifts"]) else None,
                seen=Seen(cache.pictures.outputs, given["token_cells"]) if cache.pictures else None,
                is_long=given["token_is_long"] != 0 if self.shapes.has_two_ropes else None,
                rows=Rows(given["query_starts"][-1], given["token_adapters"]),
                previous_hidden=cache.hidden[given["hidden_sources"]] if self.shapes.position_offset else None,  # type: ignore[index]
                hidden_targets=given["hidden_targets"],
            )
            model = self._model.rebuild(weights)
            hidden, cache = model.step(batch, Addresses(sequences, placement, positions), cache)
            rows = self._take_rows(RowStates(hidden, batch.token_ids, next_positions), given["row_tokens"])
            finite = jnp.isfinite(hidden).all(-1)
            return cache, table, rows, finite if new_indices is None else finite[new_indices]

        packed = self._everywhere(fields["num_decodes"].stop)
        inputs = self._model.abstract, self.cache, self._table, self._recent, packed
        outputs = _shardings(self.cache), *[layout.sharding()] * 3
        on_each = layout.on_each_device(forward, _shardings(inputs), outputs)
        with jax.default_matmul_precision(layout.matmul_precision):
            options = layout.backend.compiler_options
            return jax.jit(on_each, donate_argnums=(1, 2), out_shardings=outputs, compiler_options=options).lower(
                *inputs
            )

    def sample(self, bucket: int, variant: Variant) -> jax.stages.Lowered:
        layout, everywhere = self._layout, self._layout.sharding()

        def sample(
            weights: list[Array], states: RowStates, recent: Recent, adjustments: Adjustments, masks: Array, rows: Array
        ) -> tuple[Recent, Adjustments, Sampled]:
            num_slots = self.shapes.limits.num_slots
            if states.tokens is not None and states.positions is not None:
                rows = sampler.after_inputs(rows, states.tokens[:bucket], states.positions[:bucket])
            head = self._head.rebuild(weights)
            sampled, extends, adjustments = sampler.sample(
                head.all_logits(states.hidden[:bucket], Rows(sampler.count_real_rows(rows, num_slots))),
                rows,
                adjustments,
                masks,
                max_alternatives=self.shapes.max_alternatives,
                variant=variant,
                kernel=layout.backend.sampler,
                has_drafts=self._has_drafts,
            )
            row = sampler.unpack(rows)
            slots = jnp.where(row["target"] == SAMPLE, row["slot"], num_slots)
            recent = recent.write(slots, row["position"], sampled.tokens)
            if self._has_drafts:
                recent = recent.counting_rejected(row["slot"], (row["draft"] != NO_DRAFT) & ~extends)
            return recent, adjustments, sampled

        rows = self._everywhere(bucket, sampler.ROW.itemsize // 4)
        on_each = layout.on_each_device(sample, (_shardings(self._head.abstract), *[everywhere] * 5), everywhere)
        program = jax.jit(
            on_each, donate_argnums=(2, 3), out_shardings=everywhere, compiler_options=layout.backend.compiler_options
        )
        masks = self._everywhere(bucket, mask_words(self._config.vocab_size))
        return program.lower(self._head.abstract, self._rows, self._recent, self._adjustments, masks, rows)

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
            table, recent, masks = jax.tree.map(jnp.zeros_like, (self._table, self._recent, self._masks))
            return cache, table, recent, adjustments, masks

        return jax.jit(new_state, out_shardings=_shardings(self.state)).lower()

    def _correct(self, given: Fields, recent: Recent) -> tuple[Fields, Array | None]:
        """The step, given the drafts that the one before rejected. Also returns where its tokens went, if any moved."""
        shifts = recent.shifts(given)
        given = move_back(given, shifts, hidden_ring=self.shapes.hidden_ring)
        if self.shapes.has_replays:
            return trim_replays(given, shifts, self.shapes.token_padding)
        return given, None

    def _take_rows(self, of_tokens: RowStates, row_tokens: Array) -> RowStates:
        """They are padded to the most rows that a step can have, so that any sampler can follow any forward pass."""

        def take(abstract: jax.ShapeDtypeStruct, array: Array) -> Array:
            rows = array[row_tokens].astype(abstract.dtype)
            return jnp.pad(rows, [(0, abstract.shape[0] - len(rows))] + [(0, 0)] * (rows.ndim - 1))

        wanted = of_tokens if self.shapes.limits.speculation else RowStates(of_tokens.hidden)
        return jax.tree.map(take, self._rows, wanted)

    def _load_pages(self) -> jax.stages.Lowered:
        def load_pages(table: Array, slot: Array, pages: Array) -> Array:
            return lax.dynamic_update_index_in_dim(table, pages, slot, 1)

        program = jax.jit(load_pages, donate_argnums=0, out_shardings=self._layout.sharding())
        return program.lower(self._table, self._everywhere(), self._everywhere(*self._table.shape[::2]))

    def _copies(self, field: str, at_once: int) -> dict[str, Lowering]:
        """Between one field of the cache and the store."""
        arrays = getattr(self.cache, field)
        lowerers = {f"write_{field}": partial(lower_writing, arrays, self._everywhere(at_once))}
        for count in 1, at_once:
            lowerers[f"read_{field}_{count}"] = partial(lower_reading, arrays, self._everywhere(count))
        return {name: Lowering(lower, _sizes(arrays)) for name, lower in lowerers.items() if arrays}

    def _copy_state(self) -> jax.stages.Lowered:
        program = jax.jit(copy_state, donate_argnums=0, out_shardings=_shardings(self.cache.recurrent))
        return program.lower(self.cache.recurrent, self._everywhere(), self._everywhere())

    def _roll_back(self) -> jax.stages.Lowered:
        def roll_back(state: Any, backup: Array, slot: Array, rejected: Array) -> Any:
            return copy_state(state, jnp.where(rejected[slot] > 0, backup, slot), slot)

        program = jax.jit(roll_back, donate_argnums=0, out_shardings=_shardings(self.cache.recurrent))
        return program.lower(self.cache.recurrent, self._everywhere(), self._everywhere(), self._recent.rejected)

    def _load_adjustments(self) -> jax.stages.Lowered:
        def load_adjustments(state: Adjustments, slot: Array, history: Array, bias: Array) -> Adjustments:
            return Adjustments(history=state.history.at[slot].set(history), bias=state.bias.at[slot].set(bias))

        rows = (self._everywhere(self._config.vocab_size, dtype=dtype) for dtype in (jnp.int32, jnp.float32))
        program = jax.jit(load_adjustments, donate_argnums=0, out_shardings=self._layout.sharding())
        return program.lower(self._adjustments, self._everywhere(), *rows)

    def _everywhere(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._layout.sharding())


def copy_state(state: Any, source: Array, target: Array) -> Any:
    rows = jax.tree.map(partial(lax.dynamic_index_in_dim, index=source, axis=1), state)
    # Without the barrier, XLA reads as it writes, and copies the whole array to make that safe.
    rows = lax.optimization_barrier(rows)
    return jax.tree.map(partial(lax.dynamic_update_index_in_dim, index=target, axis=1), state, rows)


def _entries(table: Array, given: Fields, page_size: int) -> Any:
    """Each token's entry in each page table. Padding has none."""
    return table.at[jnp.arange(len(table))[:, None], given["token_slots"], given["positions"] // page_size]


def _shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, arrays)


def _sizes(arrays: Any) -> str:
    return repr([(array.shape, array.dtype) for array in jax.tree.leaves(arrays)])
