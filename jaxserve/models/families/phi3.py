"""Phi-3, and Phi-4, which shares its architecture. Its checkpoints fuse the projections themselves."""

from typing import Any

from jaxserve.models.config import Fields, LayerKind, ModelConfig, all_sliding_if_windowed
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.weights import Scope


class Phi3(Decoder):
    ARCHITECTURES = ["Phi3ForCausalLM"]
    MODEL_TYPES = ["phi3"]
    DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        scaling = fields.get("rope_scaling", dict[str, Any], {})
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # Its first releases' names for LongRoPE.
            fields |= {"rope_scaling": scaling | {"rope_type": "longrope"}}
        return ModelConfig.from_fields(fields, mixer_of=all_sliding_if_windowed(fields), attention_bias=False)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        attention = SelfAttention(scope / "self_attn", kind.mixer, ("qkv_proj",))
        return Block(scope, attention, MLP(scope / "mlp", ("gate_up_proj",) * 2))
