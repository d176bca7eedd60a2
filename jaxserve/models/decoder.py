"""What every family has in common: an embedding, a run of blocks, a last norm and a head."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxserve.models import training_forward
from jaxserve.models.batch import Batch
from jaxserve.models.caches import Addresses, Cache, CacheLayout, CacheSpec, LayerCache, PagedSpec
from jaxserve.models.config import Fields, LayerKind, LayerType, ModelConfig
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, Embedding, Head, Hidden, RMSNorm
from jaxserve.models.layers.block import Block, Repeat, find_repeats
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.low_rank import LowRank
from jaxserve.models.layers.taps import Tapped, Taps
from jaxserve.models.sharding import Layout
from jaxserve.models.tensor_names import View, canonical_name, split_experts
from jaxserve.models.weights import Schemes, Scope, find_modules
from jaxserve.pallas_kernels.rowwise_xla import Rotation

if TYPE_CHECKING:
    from jaxserve.models.towers.tower import Tower

type _Carried = tuple[Hidden, list[Any], Tapped | None]
"""From layer to layer: the hidden states, the caches' arrays in the order of `CacheLayout.index_of`, and any taps'."""


class Decoder(nnx.Module):
    """A family subclasses this. The defaults are Llama's."""

    ARCHITECTURES: ClassVar[list[str]]
    MODEL_TYPES: ClassVar[list[str]]
    """For a config.json that names no architecture."""
    DEFAULTS: ClassVar[dict[str, Any]]
    """What transformers takes for a key that config.json lacks."""
    FITS_FLOAT16: ClassVar[bool] = True
    """If not, a checkpoint that is stored in float16 runs in bfloat16 by default."""
    NORM: ClassVar[type[RMSNorm]] = RMSNorm
    EMBEDDING, LAYER, FINAL_NORM = "model.embed_tokens", "model.layers.{layer}", "model.norm"
    origin: Any = None
    """What `jaxserve.training` needs in order to save a model that it loaded."""

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        raise NotImplementedError

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer), MLP(scope / "mlp"))

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        """The name by which the modules know one of the checkpoint's tensors. None if they have no use for it."""
        return canonical_name(tensor)

    @classmethod
    def name_of(cls, tensor: str, config: ModelConfig) -> str | None:
        """As `rename`, but None too for a tensor that a model with this config has no use for."""
        name = cls.rename(tensor) or (config.tower.family.name_of(tensor) if config.tower else None)
        for_drafting = tuple(f"{cls.LAYER.format(layer=layer)}." for layer in config.mtp_layers)
        return None if name and name.startswith(for_drafting) else name

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        """What a renamed tensor holds, with every matrix as [outputs, inputs] and every expert on its own."""
        return split_experts(tensor, shape) or {tensor: View()}

    @classmethod
    def views_of(cls, tensor: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, View]:
        """As `views`, for any tensor that `name_of` has named."""
        if config.tower and config.tower.family.name_of(tensor):
            return config.tower.family.views(tensor, shape)
        return cls.views(tensor, shape)

    @classmethod
    def mtp_head(cls) -> type["Decoder"] | None:
        """The model that the family's checkpoints bring for drafting, if they do."""
        return None

    def __init__(self, config: ModelConfig, layout: Layout, schemes: Schemes) -> None:
        root = Scope(config=config, layout=layout, schemes=schemes)
        self.config = config
        self.layout = layout
        self.embedding = Embedding(root, self.EMBEDDING, config.vocab_size)
        self.final_norm = self.NORM(root / self.FINAL_NORM)
        self.head = Head(root, self.embedding if config.tied_embeddings else None)
        self.taps: Taps | None = nnx.data(None)  # An EAGLE-3 head sets these in its target.
        self.tower: Tower | None = config.tower.family(config.tower, layout, schemes) if config.tower else None

        stacks = self._group_layers(root / self.LAYER)
        self.blocks = nnx.List(
            [self.make_block(replace(root / self.LAYER, layers=stack), config.layers[stack[0]]) for stack in stacks]
        )
        places = {layer: (block, entry) for block, stack in enumerate(stacks) for entry, layer in enumerate(stack)}
        blocks, self.entries = zip(*(places[layer] for layer in range(len(config.layers))), strict=True)
        self.schedule = find_repeats(blocks)

        self.cache_specs = tuple(self.blocks[block].cache_spec for block in blocks)
        # The scheduler counts in pages, so a model with no paged layer has a pool all the same.
        has_pages = any(isinstance(spec, PagedSpec) for spec in self.cache_specs)
        unread = [] if has_pages else [KeyValueSpec.of(config)]
        self.cache_layout = CacheLayout.of(
            [*self.cache_specs, *unread], layout, sources=config.cache_sources, in_one_table=config.in_one_table
        )

    def embed(self, batch: Batch) -> Hidden:
        """A partial sum."""
        return self.embedding(batch.token_ids)

    def begin(self, batch: Batch) -> tuple[Hidden, Batch]:
        """The first layer's input, and the batch with what all the layers need of the model."""
        hidden = self.layout.total(self.embed(batch)) * self.config.embedding_scale
        if batch.seen:
            hidden = batch.seen.in_place_of(hidden)
        return hidden, replace(batch, rotations=self.rotations(batch))

    def __call__(self, token_ids: ArrayLike) -> Float[Array, "batch length vocab"]:
        """The logits that follow each token of [batch, length] ids, which may be padded on the right with any token."""
        return training_forward.logits(self, token_ids)

    def logprobs(self, token_ids: ArrayLike) -> Float[Array, "batch length-1"]:
        """The logprob of every token but the first. It never holds all the logits at once."""
        return training_forward.logprobs(self, token_ids)

    def step(self, batch: Batch, addresses: Addresses, cache: Cache) -> tuple[Hidden, Cache]:
        """Runs on each device, with that device's share of the weights and of the cache."""
        index_of = self.cache_layout.index_of
        arrays = [*cache.pool, *cache.recurrent]
        specs = dict.fromkeys(spec for spec in self.cache_specs if spec)
        kernels = {spec: spec.for_step(self.layout, addresses, arrays[index_of(spec)]) for spec in specs}
        return self.run_layers(batch, kernels, cache)

    def run_layers(self, batch: Batch, kernels: Mapping[CacheSpec, Any], cache: Cache) -> tuple[Hidden, Cache]:
        """From the embedding to the last norm, with a kernel for each kind of cache."""
        index_of = self.cache_layout.index_of
        arrays = [*cache.pool, *cache.recurrent]
        hidden, batch = self.begin(batch)
        places = self.cache_layout.places[: len(self.entries)]
        lookup = jnp.asarray(np.column_stack([self.entries, places]), jnp.int32)

        def layer(block: Block, first: Any, index: Any, carried: _Carried) -> _Carried:
            hidden, arrays, tapped = carried
            number = first + index
            entry, table, depth = lax.dynamic_index_in_dim(lookup, number, 0, False, allow_negative_indices=False)
            own_batch = replace(batch, layer=number)
            if block.cache_spec is None:
                hidden, _ = block(hidden, entry, own_batch, None)
            else:
                own = index_of(block.cache_spec)
                own_cache = LayerCache(kernels[block.cache_spec], arrays[own], table, depth)
                hidden, written = block(hidden, entry, own_batch, own_cache)
                arrays = [*arrays[:own], written, *arrays[own + 1 :]]
            if batch.seen:
                hidden = batch.seen.added_to(hidden, number + 1)
            if self.taps and tapped is not None:
                tapped = self.taps.record(tapped, hidden, number + 1)
            return hidden, arrays, tapped

        def period(repeat: Repeat, index: Any, carried: _Carried) -> _Carried:
            first = repeat.start + index * sum(count for _, count in repeat.runs)
            for block, count in repeat.runs:
                carried = _loop(count, partial(layer, self.blocks[block], first), carried)
                first += count
            return carried

        tapped = self.taps.begin(hidden) if self.taps else None
        for repeat in self.schedule:
            hidden, arrays, tapped = _loop(repeat.times, partial(period, repeat), (hidden, arrays, tapped))
        num_paged = len(cache.pool)
        cache = cache._replace(pool=tuple(arrays[:num_paged]), recurrent=tuple(arrays[num_paged:]))
        normed = self.final_norm(hidden)
        if cache.hidden is not None and batch.hidden_targets is not None:
            state = self.state_for_drafts(hidden, normed)
            if self.taps and tapped is not None:
                state = self.taps.fuse(tapped, batch.rows)
            kept = cache.hidden.at[batch.hidden_targets].set(state.astype(cache.hidden.dtype), mode="drop")
            cache = cache._replace(hidden=kept)
        return normed, cache

    def state_for_drafts(self, unnormed: Hidden, normed: Hidden) -> Hidden:
        """Which form of the last layer's output a drafting head takes next."""
        return normed

    @property
    def kept_size(self) -> int:
        """The width of `Cache.hidden`."""
        return self.taps.output_size if self.taps else self.config.hidden_size

    def rotations(self, batch: Batch) -> dict[LayerType | None, Rotation]:
        rowwise = self.layout.backend.rowwise
        ropes = {mixer: self.config.rope_of(mixer) for mixer in self.config.attending_types}
        axes = self.config.tower and self.config.tower.rope_axes
        if axes and batch.rope_shifts is not None:
            positions = batch.rope_positions + batch.rope_shifts
            return {mixer: rope.along_axes(positions, axes, rowwise) for mixer, rope in ropes.items() if rope}
        return {mixer: rope.at(batch.rope_positions, batch.is_long, rowwise) for mixer, rope in ropes.items() if rope}

    def draft_for(self, target: "Decoder") -> None:
        """Share weights with the model that this one drafts for, in either direction. Each loads only its own."""

    def adaptable(self) -> dict[str, tuple[int, int]]:
        return {name: shape for layer in find_modules(self, LowRank) for name, shape in layer.adaptable().items()}

    def _group_layers(self, scope: Scope) -> list[tuple[int, ...]]:
        """Layers share a block if they are of one kind, and the checkpoint quantises them alike."""
        modules = {
            kind: [
                (run.source.scope.full_name(part.name), linear.keep_unquantised)
                for linear in find_modules(self.make_block(scope, kind), Linear)
                for run in linear.runs
                for part in run.source.parts
            ]
            for kind in set(self.config.layers)
        }
        stacks: dict[Hashable, list[int]] = {}
        for layer, kind in enumerate(self.config.layers):
            schemes = tuple(
                scope.schemes(name.format(layer=layer, expert=0), keep_unquantised=keep_unquantised)
                for name, keep_unquantised in modules[kind]
            )
            stacks.setdefault((kind, schemes), []).append(layer)
        return [tuple(layers) for layers in stacks.values()]


def _loop[C](times: int, body: Any, carried: C) -> C:
    return body(0, carried) if times == 1 else lax.fori_loop(0, times, body, carried)
