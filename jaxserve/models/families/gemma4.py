"""The text model of Gemma 4. Its full layers have wider heads than its sliding ones.

The small models' last layers borrow earlier layers' keys and values, and each of their layers has an embedding of its
own. The sparse model has experts beside each MLP.
"""

import re
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxserve.models.batch import Batch
from jaxserve.models.caches import LayerCache
from jaxserve.models.config import Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.families.gemma4_config import Gemma4Config, read_gemma4_config
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import ACTIVATIONS, MLP, Embedding, Hidden, RMSNorm, scaled
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.router import Router, Routes
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Entry, Part, Schemes, Scope, Vector
from jaxserve.pallas_kernels.attention.batch import Pool

_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.")


class Gemma4(Decoder):
    ARCHITECTURES = ["Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"]
    MODEL_TYPES = ["gemma4_text", "gemma4"]
    DEFAULTS = {
        "vocab_size": 262144,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    }
    FITS_FLOAT16 = False
    config: Gemma4Config

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return read_gemma4_config(fields)

    @classmethod
    def name_of(cls, tensor: str, config: ModelConfig) -> str | None:
        """The published checkpoints have projections of keys and values even in the layers that borrow theirs."""
        name = super().name_of(tensor, config)
        found = _KEYS_AND_VALUES.match(name or "")
        return None if found and int(found[1]) in config.cache_sources else name

    def __init__(self, config: Gemma4Config, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        scope = Scope(config=config, layout=layout, schemes=schemes, name="model")
        self.layer_embedding = _LayerEmbedding(scope, config) if config.layer_input_size else None

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return _Gemma4Block(scope, kind, self.config)

    def begin(self, batch: Batch) -> tuple[Hidden, Batch]:
        hidden, batch = super().begin(batch)
        if self.layer_embedding:
            batch = replace(batch, layer_inputs=self.layer_embedding(hidden, batch))
        return hidden, batch


class Gemma4Unified(Gemma4):
    ARCHITECTURES = ["Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"]
    MODEL_TYPES = ["gemma4_unified_text", "gemma4_unified"]
    DEFAULTS = Gemma4.DEFAULTS | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


class _Gemma4Block(Block):
    def __init__(self, scope: Scope, kind: LayerKind, config: Gemma4Config) -> None:
        has_one_projection = config.keys_are_values and kind.mixer == "full_attention"
        heads = config.heads_of(kind.mixer)
        attention = SelfAttention(
            scope / "self_attn",
            kind.mixer,
            ("q_proj", "k_proj") if has_one_projection else ("q_proj", "k_proj", "v_proj"),
            cache=KeyValueSpec(num_heads=config.num_heads, window=config.window_of(kind.mixer), **heads._asdict()),
            borrows_cache=kind.borrows_cache,
            head_norm=RMSNorm,
            norms_values=True,
        )
        is_wide = kind.borrows_cache and config.borrowers_are_wide
        super().__init__(
            scope,
            attention,
            MLP(scope / "mlp", size=config.intermediate_size * (2 if is_wide else 1)),
            norms=("input_layernorm", "pre_feedforward_layernorm"),
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        )
        self.sparse = _ExpertsBesideMlp(scope) if kind.sparse else None
        self.layer_input = _LayerInput(scope, config) if config.layer_input_size else None
        self.output_scale = Vector(scope, [Part.whole("layer_scalar", 1)])

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch, cache: LayerCache | None) -> tuple[Hidden, Pool]:
        hidden, pool = super().__call__(hidden, entry, batch, cache)
        if self.layer_input:
            hidden += self.layer_input(hidden, entry, batch)
        return scaled(self.layout, hidden, lax.stop_gradient(self.output_scale[entry])), pool

    def feed_forward(self, hidden: Hidden, entry: Entry, batch: Batch) -> Hidden:
        if not self.sparse:
            return super().feed_forward(hidden, entry, batch)
        assert self.mlp
        return self.sparse(hidden, self.mlp(self.norms[-1](hidden, entry), entry, batch), entry, batch)


class _ExpertsBesideMlp(nnx.Module):
    """The router, the experts and the MLP each norm their inputs in their own way, and the last two their outputs."""

    def __init__(self, scope: Scope) -> None:
        self.layout = scope.layout
        self.experts = Experts(scope, router=_ScaledRouter(scope / "router"))
        self.input_norm = RMSNorm(scope / "pre_feedforward_layernorm_2")
        self.dense_norm = RMSNorm(scope / "post_feedforward_layernorm_1")
        self.sparse_norm = RMSNorm(scope / "post_feedforward_layernorm_2")

    def __call__(self, hidden: Hidden, dense_share: Hidden, entry: Entry, batch: Batch) -> Hidden:
        routes = self.experts.router(hidden, entry, batch)
        sparse_share = self.experts.follow(routes, self.input_norm(hidden, entry), entry, batch)
        dense, sparse = self.layout.total(jnp.stack([dense_share, sparse_share]))
        return self.dense_norm(dense, entry) + self.sparse_norm(sparse, entry)


class _ScaledRouter(Router):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, "proj")
        self.epsilon = scope.config.norm_epsilon
        self.input_scale = Vector(scope, [Part.whole("scale", scope.config.hidden_size)])
        self.expert_scales = Vector(scope, [Part.whole("per_expert_scale", self.config.count)])

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch) -> Routes:
        normed = self.rowwise.norm(hidden, self.input_scale[entry] * hidden.shape[-1] ** -0.5, epsilon=self.epsilon)
        weights, chosen = super().__call__(normed, entry, batch)
        return Routes(weights * self.expert_scales[entry].at[chosen].get(mode="clip"), chosen)


class _LayerEmbedding(nnx.Module):
    """Each layer's input: a row of a table, mixed with a projection of the token's usual embedding."""

    def __init__(self, scope: Scope, config: Gemma4Config) -> None:
        self.layout = scope.layout
        self.size = config.layer_input_size
        self.picture_id = config.pad_token_id
        width = len(config.layers) * self.size
        self.table = Embedding(scope, "embed_tokens_per_layer", config.layer_input_vocab_size, width=width)
        parts = [Part.whole("per_layer_model_projection", width)]
        self.projection = Linear(scope, parts, (None, None), keep_unquantised=True)
        self.norm = RMSNorm(scope / "per_layer_projection_norm", self.size)

    def __call__(self, embedded: Hidden, batch: Batch) -> Float[Array, "layers tokens size"]:
        num_tokens, hidden_size = embedded.shape
        ids = jnp.where(batch.seen.cells >= 0, self.picture_id, batch.token_ids) if batch.seen else batch.token_ids
        rows = scaled(self.layout, self.layout.total(self.table(ids)), self.size**0.5)
        projected = self.projection.fused(embedded, 0, batch.rows) * hidden_size**-0.5
        normed = self.norm(projected.reshape(num_tokens, -1, self.size))
        return ((normed + rows.reshape(normed.shape)) * 0.5**0.5).swapaxes(0, 1)


class _LayerInput(nnx.Module):
    """An MLP in which the layer's input stands for the up projection. It is small, so every device holds all of it."""

    def __init__(self, scope: Scope, config: Gemma4Config) -> None:
        self.rowwise = scope.layout.backend.rowwise
        self.activation = ACTIVATIONS[config.activation]
        self.gate = Linear(scope, [Part.whole("per_layer_input_gate", config.layer_input_size)], (None, None))
        outputs = Part.whole("per_layer_projection", config.hidden_size)
        self.down = Linear(scope, [outputs], (None, None), inputs=Part.whole("", config.layer_input_size))
        self.norm = RMSNorm(scope / "post_per_layer_input_norm")

    def __call__(self, hidden: Hidden, entry: Entry, batch: Batch) -> Hidden:
        assert batch.layer_inputs is not None
        own = lax.dynamic_index_in_dim(batch.layer_inputs, batch.layer, keepdims=False, allow_negative_indices=False)
        gate = self.rowwise.activate(self.activation, self.gate.fused(hidden, entry, batch.rows))
        return self.norm(self.down.fused(gate * own, entry, batch.rows), entry)
