"""Granite: Llama with a scale on the embedding, the scores, each layer's outputs and the logits."""

from typing import Any

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.router import Router
from jaxserve.models.weights import Scope

_SPELLINGS = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}


class Granite(Decoder):
    ARCHITECTURES = ["GraniteForCausalLM"]
    MODEL_TYPES = ["granite"]
    DEFAULTS = {"max_position_embeddings": 2048}

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> ModelConfig:
        return ModelConfig.from_fields(
            fields,
            embedding_scale=fields.factor("embedding_multiplier", 1.0),
            attention_scale=fields.factor("attention_multiplier", 1.0),
            residual_scale=fields.factor("residual_multiplier", 1.0),
            logit_divisor=fields.factor("logits_scaling", 1.0),
            **particulars,
        )


class GraniteMoe(Granite):
    ARCHITECTURES = ["GraniteMoeForCausalLM"]
    MODEL_TYPES = ["granitemoe"]
    DEFAULTS = Granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> ModelConfig:
        experts = ExpertsConfig.in_place_of_the_mlp(fields)
        return super().read_config(fields, is_sparse=lambda layer: True, experts=experts)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        sparse = scope / "block_sparse_moe"
        experts = Experts(sparse, router=Router(sparse, "router.layer"))
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer), experts)

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        for spelling, ours in _SPELLINGS.items():
            if tensor.endswith(spelling):
                tensor = tensor.removesuffix(spelling) + ours
        return super().rename(tensor)
