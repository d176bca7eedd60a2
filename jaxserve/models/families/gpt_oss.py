"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a short window in every other layer."""

import re
from functools import partial

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.router import Router
from jaxserve.models.tensor_names import View
from jaxserve.models.weights import Scope

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Decoder):
    ARCHITECTURES = ["GptOssForCausalLM"]
    MODEL_TYPES = ["gpt_oss"]
    DEFAULTS = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        fields.require("swiglu_limit", 7.0)
        fields.require("swiglu_alpha", 1.702)
        experts = ExpertsConfig.in_place_of_the_mlp(fields)
        return ModelConfig.from_fields(
            fields if fields.values.get("rope_parameters") else fields | {"rope_parameters": _YARN},
            mixer_of=lambda layer: "full_attention" if layer % 2 else "sliding_attention",
            is_sparse=lambda layer: True,
            experts=experts,
            mlp_bias=True,
        )

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        expert = partial(MLP, inner=("gate_up_proj",) * 2, interleaved=True, gate="clamped_swiglu")
        experts = Experts(scope / "mlp", expert, router=Router(scope / "mlp", "router", bias=True))
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer, sinks=True), experts)

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        found = re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:_(bias|blocks|scales))?", tensor)
        if not found or not shape:
            return {tensor: View()}
        experts, module, kind = found.groups()
        return {f"{experts}.{n}.{module}.{kind or 'weight'}": View((n,), not kind) for n in range(shape[0])}
