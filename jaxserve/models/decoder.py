"""What every family has in common: an embedding, a run of blocks, a last norm and a head."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxserve.models import plain
from jaxserve.models.attention import SelfAttention
from jaxserve.models.batch import Batch
from jaxserve.models.caches import Cache, CacheLayout, Place
from jaxserve.models.config import Fields, LayerKind, Mixer, ModelConfig
from jaxserve.models.delta_net import GatedDeltaNet
from jaxserve.models.experts import Experts
from jaxserve.models.layers import MLP, Embedding, Head, Hidden, RMSNorm
from jaxserve.models.linear import Linear
from jaxserve.models.low_rank import LowRank
from jaxserve.models.sharding import Layout
from jaxserve.models.tensor_names import View, canonical_name, split_experts
from jaxserve.models.weights import Entry, Schemes, Scope, find_modules
from jaxserve.pallas_kernels.attention import PagedAttention
from jaxserve.pallas_kernels.delta_rule import RecurrentState
from jaxserve.pallas_kernels.rowwise_xla import Rotation


class Block(nnx.Module):
    """A mixer and an MLP. `norms` names the norm before each, and `output_norms` any after."""

    def __init__(
        self,
        scope: Scope,
        mixer: SelfAttention | GatedDeltaNet,
        mlp: MLP | Experts,
        *,
        norm: type[RMSNorm] = RMSNorm,
        norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm"),
        output_norms: tuple[str, ...] = (),
    ) -> None:
        self.layout, self.mixer, self.mlp = scope.layout, mixer, mlp
        self.norms = nnx.List([norm(scope / name) for name in norms])
        self.output_norms = nnx.List([norm(scope / name) for name in output_norms])

    def __call__(self, hidden: Hidden, entry: Entry, place: Place, batch: Batch, cache: Cache) -> tuple[Hidden, Cache]:
        def finish(partial_sum: Hidden, half: int) -> Hidden:
            output = self.layout.total(partial_sum)
            return self.output_norms[half](output, entry) if len(self.output_norms) else output

        mixed, cache = self.mixer(self.norms[0](hidden, entry), entry, place, batch, cache)
        hidden += finish(mixed, 0)
        return hidden + finish(self.mlp(self.norms[1](hidden, entry), entry, batch), 1), cache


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
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        """What a renamed tensor holds, with every matrix as [outputs, inputs] and every expert on its own."""
        return split_experts(tensor, shape) or {tensor: View()}

    @classmethod
    def mtp_head(cls) -> type["Decoder"] | None:
        """The model that the family's checkpoints bring for drafting, if they do."""
        return None

    def __init__(self, config: ModelConfig, layout: Layout, schemes: Schemes) -> None:
        root = Scope(config=config, layout=layout, schemes=schemes)
        self.config, self.layout, self.cache_layout = config, layout, CacheLayout.of(config)
        self.embedding = Embedding(root, self.EMBEDDING, config.vocab_size)
        self.final_norm = self.NORM(root / self.FINAL_NORM)
        self.head = Head(root, self.embedding if config.tied_embeddings else None)

        stacks = self._group_layers(root / self.LAYER)
        self.blocks = nnx.List(
            [self.make_block(replace(root / self.LAYER, layers=stack), config.layers[stack[0]]) for stack in stacks]
        )
        places = {layer: (block, entry) for block, stack in enumerate(stacks) for entry, layer in enumerate(stack)}
        blocks, self.entries = zip(*(places[layer] for layer in range(len(config.layers))), strict=True)
        self.schedule = find_repeats(blocks)

    def embed(self, batch: Batch) -> Hidden:
        """A partial sum."""
        return self.embedding(batch.token_ids)

    def __call__(self, token_ids: ArrayLike) -> Float[Array, "batch length vocab"]:
        """The logits that follow each token of [batch, length] ids, which may be padded on the right with any token."""
        return plain.logits(self, token_ids)

    def logprobs(self, token_ids: ArrayLike) -> Float[Array, "batch length-1"]:
        """The logprob of every token but the first. It never holds all the logits at once."""
        return plain.logprobs(self, token_ids)

    def step(self, batch: Batch, attend: PagedAttention, cache: Cache) -> tuple[Hidden, Cache]:
        """Runs on each device, with that device's share of the weights and of the cache."""
        batch = self._prepare(batch, attend, cache)
        lookup = jnp.asarray(np.column_stack([self.entries, self.cache_layout.places]), jnp.int32)

        def layer(block: Block, first: Any, index: Any, carried: tuple[Hidden, Cache]) -> tuple[Hidden, Cache]:
            entry, *place = lax.dynamic_index_in_dim(lookup, first + index, 0, False, allow_negative_indices=False)
            return block(carried[0], entry, Place(*place), batch, carried[1])

        def period(repeat: Repeat, index: Any, carried: tuple[Hidden, Cache]) -> tuple[Hidden, Cache]:
            first = repeat.start + index * sum(count for _, count in repeat.runs)
            for block, count in repeat.runs:
                carried = _loop(count, partial(layer, self.blocks[block], first), carried)
                first += count
            return carried

        carried = self.layout.total(self.embed(batch)) * self.config.embedding_scale, cache
        for repeat in self.schedule:
            carried = _loop(repeat.times, partial(period, repeat), carried)
        return self.final_norm(carried[0]), carried[1]

    @property
    def heads_per_device(self) -> tuple[int, int]:
        """Query heads and KV heads, with their padding."""
        queries, keys = self.layout.place_heads(self.config.num_heads, self.config.num_kv_heads)
        return queries.shape[1], keys.shape[1]

    def rotations(self, batch: Batch) -> dict[Mixer, Rotation]:
        rowwise = self.layout.backend.rowwise
        ropes = {mixer: self.config.rope_of(mixer) for mixer in self.attending_mixers}
        return {mixer: rope.at(batch.rope_positions, batch.is_long, rowwise) for mixer, rope in ropes.items() if rope}

    @property
    def attending_mixers(self) -> list[Mixer]:
        return sorted({layer.mixer for layer in self.config.layers} - {"linear_attention"})

    def draft_for(self, target: "Decoder") -> None:
        """Take what is shared with the model that this one drafts for."""

    def adaptable(self) -> dict[str, tuple[int, int]]:
        return {name: shape for layer in find_modules(self, LowRank) for name, shape in layer.adaptable().items()}

    def recurrent_state(self, slots: int) -> RecurrentState | None:
        """Abstract arrays with room for this many sequences, if the model has recurrent layers."""
        layers = self.cache_layout.num_recurrent_layers
        return find_modules(self, GatedDeltaNet)[0].state_for(layers, slots) if layers else None

    def _prepare(self, batch: Batch, attend: PagedAttention, cache: Cache) -> Batch:
        """Add what all the layers share."""
        heads, delta_rule = self.heads_per_device[0], self.layout.backend.delta_rule
        return replace(
            batch,
            attention={
                mixer: attend.for_layers(cache.pool, heads=heads, window=self.config.window_of(mixer))
                for mixer in self.attending_mixers
            },
            rotations=self.rotations(batch),
            recurrence=delta_rule.for_step(attend.batch, batch.positions) if cache.recurrent else None,
        )

    def _group_layers(self, scope: Scope) -> list[tuple[int, ...]]:
        """Layers share a block if they are of one kind, and the checkpoint quantises them alike."""
        modules = {
            kind: [
                (run.source.scope.full_name(part.name), linear.is_delicate)
                for linear in find_modules(self.make_block(scope, kind), Linear)
                for run in linear.runs
                for part in run.source.parts
            ]
            for kind in set(self.config.layers)
        }
        stacks: dict[Hashable, tuple[int, ...]] = {}
        for layer, kind in enumerate(self.config.layers):
            schemes = [scope.schemes(n.format(layer=layer, expert=0), is_delicate=is_so) for n, is_so in modules[kind]]
            stacks[kind, *schemes] = (*stacks.get((kind, *schemes), ()), layer)
        return list(stacks.values())


class Repeat(NamedTuple):
    """From layer `start` on, `times` periods, each of which is these runs: a block and a number of layers."""

    start: int
    times: int
    runs: tuple[tuple[int, int], ...]


def find_repeats(blocks: Sequence[int]) -> tuple[Repeat, ...]:
    """Fold each layer's block into loops, so that a pattern is compiled once however often it repeats."""
    runs = [(block, len(list(run))) for block, run in groupby(blocks)]
    repeats, start = [], 0

    def times(length: int) -> int:
        return next(n for n in range(1, len(runs) + 1) if runs[n * length : (n + 1) * length] != runs[:length])

    while runs:
        length = max(range(1, len(runs) + 1), key=lambda length: (times(length) - 1) * length)
        repeats.append(repeat := Repeat(start, times(length), tuple(runs[:length])))
        start += repeat.times * sum(count for _, count in repeat.runs)
        runs = runs[repeat.times * length :]
    return tuple(repeats)


def _loop[C](times: int, body: Any, carried: C) -> C:
    return body(0, carried) if times == 1 else lax.fori_loop(0, times, body, carried)
