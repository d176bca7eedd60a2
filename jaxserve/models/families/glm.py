"""GLM-4 as transformers stores it: the first release, and the one of April 2025, which has more norms."""

from jaxserve.models.config import Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.weights import Scope


class Glm(Decoder):
    ARCHITECTURES = ["GlmForCausalLM"]
    MODEL_TYPES = ["glm"]
    DEFAULTS = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    }
    OUTPUT_NORMS: tuple[str, ...] = ()

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(fields, interleaved_rope=True)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        attention = SelfAttention(scope / "self_attn", kind.mixer, output_bias=False)
        return Block(scope, attention, MLP(scope / "mlp", ("gate_up_proj",) * 2), output_norms=self.OUTPUT_NORMS)


class Glm4(Glm):
    ARCHITECTURES = ["Glm4ForCausalLM"]
    MODEL_TYPES = ["glm4"]
    OUTPUT_NORMS = ("post_self_attn_layernorm", "post_mlp_layernorm")
