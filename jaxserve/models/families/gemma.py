"""Gemma 2, which caps its scores and logits, and the text model of Gemma 3. Both mix sliding and full layers."""

from typing import Any

from jaxserve.models.config import Activation, Fields, LayerKind, ModelConfig, full_in_every
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, CentredRMSNorm, RMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.weights import Scope


class Gemma2(Decoder):
    ARCHITECTURES = ["Gemma2ForCausalLM"]
    MODEL_TYPES = ["gemma2"]
    DEFAULTS = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    FITS_FLOAT16 = False
    NORM = CentredRMSNorm
    HEAD_NORM: type[RMSNorm] | None = None

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> ModelConfig:
        return ModelConfig.from_fields(
            fields | {"hidden_act": fields.get("hidden_activation", Activation, "gelu_pytorch_tanh")},
            mixer_of=full_in_every(fields.size("sliding_window_pattern")),
            attention_scale=fields.get("query_pre_attn_scalar", float) ** -0.5,
            score_cap=fields.get("attn_logit_softcapping", float, None),
            logit_cap=fields.get("final_logit_softcapping", float, None),
            embedding_scale=fields.size("hidden_size") ** 0.5,
            **particulars,
        )

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return Block(
            scope,
            SelfAttention(scope / "self_attn", kind.mixer, head_norm=self.HEAD_NORM),
            MLP(scope / "mlp"),
            norm=self.NORM,
            norms=("input_layernorm", "pre_feedforward_layernorm"),
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        )


class Gemma3(Gemma2):
    ARCHITECTURES = ["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"]
    MODEL_TYPES = ["gemma3_text", "gemma3"]
    DEFAULTS = Gemma2.DEFAULTS | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    HEAD_NORM = CentredRMSNorm

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> ModelConfig:
        local = fields.with_rope_of("sliding_attention") | {"rope_theta": fields.factor("rope_local_base_freq")}
        windowed_rope = local.rope(fields.size("head_dim"))
        return super().read_config(fields.with_rope_of("full_attention"), windowed_rope=windowed_rope)
