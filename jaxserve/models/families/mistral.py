"""Mistral, whose layers slide if it has a window; Ministral 3 and Devstral 2; and Mixtral, which has experts."""

from functools import partial
from typing import Any

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, ModelConfig, all_sliding_if_windowed
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.rope import QueryGrowth
from jaxserve.models.tensor_names import View, split_experts
from jaxserve.models.weights import Scope

_MINISTRAL3_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Decoder):
    ARCHITECTURES = ["MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration"]
    MODEL_TYPES = ["mistral", "ministral", "mistral3"]
    DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(fields, mixer_of=all_sliding_if_windowed(fields))


class Ministral3(Decoder):
    ARCHITECTURES = ["Ministral3ForCausalLM", "Mistral3ForConditionalGeneration"]
    MODEL_TYPES = ["ministral3", "mistral3"]
    DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        spelling = "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
        if not fields.values.get(spelling):
            fields |= {spelling: _MINISTRAL3_YARN}
        rope = fields.within(spelling)
        rate = rope.get("llama_4_scaling_beta", float, 0.0)
        growth = QueryGrowth(rate=rate, period=rope.size("original_max_position_embeddings")) if rate else None
        return ModelConfig.from_fields(fields, mixer_of=all_sliding_if_windowed(fields), query_growth=growth)


class Mixtral(Decoder):
    ARCHITECTURES = ["MixtralForCausalLM"]
    MODEL_TYPES = ["mixtral"]
    DEFAULTS = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    EXPERT = staticmethod(partial(MLP, inner=("w1", "w3"), down="w2"))

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> ModelConfig:
        return ModelConfig.from_fields(
            fields,
            mixer_of=all_sliding_if_windowed(fields),
            is_sparse=lambda layer: True,
            experts=ExpertsConfig.in_place_of_the_mlp(fields),
            **particulars,
        )

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        experts = Experts(scope / "block_sparse_moe", self.EXPERT)
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer), experts)

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        for new, old in {
            ".mlp.": ".block_sparse_moe.",
            ".gate_proj.": ".w1.",
            ".up_proj.": ".w3.",
            ".down_proj.": ".w2.",
        }.items():
            tensor = tensor.replace(new, old)
        return super().rename(tensor)

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        return split_experts(tensor, shape, ("w1", "w3", "w2")) or {tensor: View()}
