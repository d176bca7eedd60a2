"""ModernBERT: RoPE, a gated MLP, norms that come first, and a window in two layers of three."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxtyping import Array

from jaxserve.models.batch import Batch
from jaxserve.models.config import Activation, Fields, LayerKind
from jaxserve.models.encoders.encoder import Encoder, EncoderConfig, NoNorm
from jaxserve.models.encoders.steps import Norm, Projection, Step
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, Hidden, RMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.rope import Rope
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Entry, Part, Schemes, Scope, Vector

_UNUSED = re.compile(r"^decoder\.")  # It predicts masked words.


class _LayerNorm(RMSNorm):
    """It has a bias only if the config says so."""

    def __init__(self, scope: Scope, size: int | None = None) -> None:
        super().__init__(scope, size)
        assert isinstance(scope.config, EncoderConfig)
        self.bias = Vector(scope, [Part.whole("bias", scope.config.hidden_size)]) if scope.config.norm_bias else None

    def __call__(self, hidden: Array, entry: Entry = 0) -> Array:
        scaled = self.rowwise.norm(hidden, self.scale[entry], epsilon=self.epsilon, subtracts_mean=True)
        return scaled + self.bias[entry] if self.bias else scaled


@dataclass(frozen=True)
class _FirstLayer(LayerKind):
    """Its attention has no norm, since the embedding's has just been applied."""


class ModernBert(Encoder):
    ARCHITECTURES = ["ModernBertModel"]
    MODEL_TYPES = ["modernbert"]
    DEFAULTS = {
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
    }
    NORM = _LayerNorm
    EMBEDDING, LAYER, FINAL_NORM = "embeddings.tok_embeddings", "layers.{layer}", "final_norm"
    CLASSIFIER_MODULES = "head", "classifier"

    @classmethod
    def read_config(cls, fields: Fields) -> EncoderConfig:
        period = fields.size("global_attn_every_n_layers")
        by_mixer = fields.get("rope_parameters", dict[str, Any], {})
        full_theta = fields.get("global_rope_theta", float)
        local = {
            "rope_theta": fields.get("local_rope_theta", float, full_theta),
            "rope_parameters": by_mixer.get("sliding_attention"),
            "rope_scaling": fields.values.get("rope_scaling"),
        }
        usual = {
            "rope_theta": full_theta,
            "rope_parameters": by_mixer.get("full_attention"),
            "sliding_window": fields.size("local_attention") // 2 + 1,  # A token, and those on one side of it.
            "hidden_act": fields.get("hidden_activation", Activation, "gelu"),
        }
        config = EncoderConfig.from_fields(
            fields | usual,
            mixer_of=lambda layer: "sliding_attention" if layer % period else "full_attention",
            norm_epsilon=fields.get("norm_eps", float),
            norm_bias=fields.flag("norm_bias"),
            tied_embeddings=True,
            classifier_pooling=fields.get("classifier_pooling", Literal["cls", "mean"], "cls"),
            classifier_bias=fields.flag("classifier_bias"),
            classifier_activation=fields.get("classifier_activation", Literal["gelu", "silu", "tanh", "relu"], "gelu"),
        )
        rope = Rope.from_json(local, head_dim=config.head_dim, trained_length=config.context_length)
        first, *rest = config.layers
        return replace(config, windowed_rope=rope, layers=(_FirstLayer(first.mixer), *rest))

    def __init__(self, config: EncoderConfig, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        self.embedding_norm = _LayerNorm(Scope(config=config, layout=layout, schemes=schemes) / "embeddings.norm")

    def embed_inputs(self, words: Hidden, batch: Batch) -> Hidden:
        return self.embedding_norm(words)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        attention = SelfAttention(scope / "attn", kind.mixer, ("Wqkv",), "Wo")
        mlp = MLP(scope / "mlp", ("Wi", "Wi"), "Wo")
        block = Block(scope, attention, mlp, norm=_LayerNorm, norms=("attn_norm", "mlp_norm"))
        if isinstance(kind, _FirstLayer):
            block.norms[0] = NoNorm(scope)
        return block

    def make_classifier(self, scope: Scope, num_labels: int) -> list[Step]:
        config, size = self.config, self.config.hidden_size
        return [
            Projection(
                scope, "head.dense", size, size, bias=config.classifier_bias, activation=config.classifier_activation
            ),
            Norm(_LayerNorm(scope / "head.norm"), size),
            Projection(scope, "classifier", size, num_labels),
        ]

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        return None if _UNUSED.search(tensor) else tensor.removeprefix("model.")
