"""BERT; RoBERTa and XLM-R, which count positions in their own way; and DistilBERT, which has other names."""

import re
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.errors import StartupError
from jaxserve.models.batch import Batch
from jaxserve.models.config import Activation, Fields, LayerKind
from jaxserve.models.encoders.encoder import Encoder, EncoderConfig, FusedAttention, NoNorm, PostNormBlock
from jaxserve.models.encoders.steps import Projection, Step
from jaxserve.models.layers.basic import MLP, Hidden, LayerNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Part, Schemes, Scope, Vector

_PREFIX = re.compile(r"^(bert|roberta|distilbert|mpnet)\.")
# The heads that predict masked words or the next sentence, and tables that are computed anyway.
_UNUSED = re.compile(r"^(cls|lm_head|vocab_\w+)\.|^embeddings\.(position|token_type)_ids$")


class Bert(Encoder):
    ARCHITECTURES = ["BertModel"]
    MODEL_TYPES = ["bert"]
    DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
    NORM = NoNorm
    EMBEDDING, LAYER = "embeddings.word_embeddings", "encoder.layer.{layer}"
    CLASSIFIER_MODULES = "pooler", "pre_classifier", "classifier"
    CLASSIFIER: ClassVar[tuple[str, str]] = "pooler.dense", "classifier"

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> EncoderConfig:
        fields.require("position_embedding_type", "absolute")
        fields.require("is_decoder", False)
        usual: dict[str, Any] = {
            "rope": None,
            "norm_epsilon": fields.get("layer_norm_eps", float),
            "attention_bias": True,
            "mlp_bias": True,
            "tied_embeddings": True,
            "token_types": fields.size("type_vocab_size", 0),
        }
        return EncoderConfig.from_fields(fields, **usual | particulars)

    def __init__(self, config: EncoderConfig, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        scope = Scope(config=config, layout=layout, schemes=schemes) / "embeddings"

        def table(name: str, size: int) -> Vector:
            return Vector(scope, [Part.whole(f"{name}.weight", size)], row_shape=(config.hidden_size,))

        first_position = 0 if config.padding_token is None else config.padding_token + 1
        self.positions = table("position_embeddings", first_position + config.context_length)
        self.token_types = table("token_type_embeddings", config.token_types) if config.token_types else None
        self.embedding_norm = LayerNorm(scope / "LayerNorm")

    def embed_inputs(self, words: Hidden, batch: Batch) -> Hidden:
        if self.token_types:
            assert batch.token_types is not None
            words += self.token_types[0].at[batch.token_types].get(mode="clip")  # RoBERTa has one type for both.
        padding = self.config.padding_token
        positions = batch.positions if padding is None else _positions_past_padding(batch, padding)
        return self.embedding_norm(words + self.positions[0].at[positions].get(mode="clip"))

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return PostNormBlock(
            scope,
            FusedAttention(scope / "attention", kind.mixer, ("self.query", "self.key", "self.value"), "output.dense"),
            MLP(scope, ("intermediate.dense",), "output.dense"),
            norms=("attention.output.LayerNorm", "output.LayerNorm"),
        )

    def make_classifier(self, scope: Scope, num_labels: int) -> list[Step]:
        inner, outer = self.CLASSIFIER
        size = self.config.hidden_size
        return [
            Projection(scope, inner, size, size, activation=self.config.classifier_activation),
            Projection(scope, outer, size, num_labels),
        ]

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        name = _PREFIX.sub("", tensor)
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        return None if _UNUSED.search(name) else name


class Roberta(Bert):
    ARCHITECTURES = ["RobertaModel"]
    MODEL_TYPES = ["roberta", "xlm-roberta", "camembert"]
    DEFAULTS = Bert.DEFAULTS | {"pad_token_id": 1}
    CLASSIFIER = "classifier.dense", "classifier.out_proj"

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> EncoderConfig:
        padding = fields.get("pad_token_id", int)
        context = fields.size("max_position_embeddings") - padding - 1
        if padding < 0 or context < 1:
            raise StartupError(f"config.json has a pad_token_id of {padding}, which leaves no position for a token.")
        return super().read_config(fields, padding_token=padding, context_length=context, **particulars)

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        name = super().rename(tensor)
        return None if name and name.startswith("pooler.") else name  # Its classifier has a layer of its own.


class DistilBert(Bert):
    ARCHITECTURES = ["DistilBertModel"]
    MODEL_TYPES = ["distilbert"]
    DEFAULTS = {"max_position_embeddings": 512}
    LAYER = "transformer.layer.{layer}"
    CLASSIFIER = "pre_classifier", "classifier"

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> EncoderConfig:
        usual: dict[str, Any] = {
            "hidden_size": fields.size("dim"),
            "intermediate_size": fields.size("hidden_dim"),
            "num_hidden_layers": fields.size("n_layers"),
            "num_attention_heads": fields.size("n_heads"),
            "hidden_act": fields.get("activation", Activation, "gelu"),
            "layer_norm_eps": 1e-12,
        }
        return super().read_config(fields | usual, token_types=0, classifier_activation="relu")

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return PostNormBlock(
            scope,
            FusedAttention(scope / "attention", kind.mixer, ("q_lin", "k_lin", "v_lin"), "out_lin"),
            MLP(scope / "ffn", ("lin1",), "lin2"),
            norms=("sa_layer_norm", "output_layer_norm"),
        )


def _positions_past_padding(batch: Batch, padding: int) -> Int[Array, " tokens"]:
    """A text may spell the padding token out. It then has a position of its own, and is not counted."""
    is_counted = batch.token_ids != padding
    counts = jnp.cumsum(is_counted)
    before_its_input = (counts - is_counted)[jnp.arange(len(counts)) - batch.positions]
    return padding + jnp.where(is_counted, counts - before_its_input, 0)
