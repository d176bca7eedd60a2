"""Mistral, whose layers all slide if it has a window, and Mixtral, which is the same with experts."""

from functools import partial

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, ModelConfig, all_sliding_if_windowed
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.tensor_names import View, split_experts
from jaxserve.models.weights import Scope


class Mistral(Decoder):
    ARCHITECTURES = ["MistralForCausalLM"]
    MODEL_TYPES = ["mistral"]
    DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(fields, mixer_of=all_sliding_if_windowed(fields))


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

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        experts = ExpertsConfig.in_place_of_the_mlp(fields)
        mixer_of = all_sliding_if_windowed(fields)
        return ModelConfig.from_fields(fields, mixer_of=mixer_of, is_sparse=lambda layer: True, experts=experts)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        experts = Experts(scope / "block_sparse_moe", partial(MLP, inner=("w1", "w3"), down="w2"))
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
