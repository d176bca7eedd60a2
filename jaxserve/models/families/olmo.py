"""OLMo 2, which norms each layer's outputs and not its inputs, and OLMo 3, in which most layers slide."""

from dataclasses import replace

from jaxserve.models.config import Fields, LayerKind, ModelConfig, full_in_every
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.weights import Scope


class Olmo2(Decoder):
    ARCHITECTURES = ["Olmo2ForCausalLM"]
    MODEL_TYPES = ["olmo2"]
    DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(fields)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        attention = SelfAttention(scope / "self_attn", kind.mixer, norms_across_heads=True)
        output_norms = "post_attention_layernorm", "post_feedforward_layernorm"
        return Block(scope, attention, MLP(scope / "mlp"), norms=(), output_norms=output_norms)


class Olmo3(Olmo2):
    ARCHITECTURES = ["Olmo3ForCausalLM"]
    MODEL_TYPES = ["olmo3"]
    DEFAULTS = Olmo2.DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        config = ModelConfig.from_fields(fields.with_rope_of("full_attention"), mixer_of=full_in_every(4))
        return replace(config, windowed_rope=fields.with_rope_of("sliding_attention").rope(config.head_dim))
