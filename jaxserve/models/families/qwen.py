"""Qwen2 and 2.5, Qwen3, which norms each head's queries and keys, and Qwen3 with experts."""

from collections.abc import Callable
from typing import Any

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, LayerType, ModelConfig, all_sliding_if_windowed
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, RMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.weights import Scope


class Qwen2(Decoder):
    ARCHITECTURES = ["Qwen2ForCausalLM"]
    MODEL_TYPES = ["qwen2"]
    DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(_with_window(fields), mixer_of=_later_layers_slide(fields), attention_bias=True)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer, output_bias=False), MLP(scope / "mlp"))


class Qwen3(Decoder):
    ARCHITECTURES = ["Qwen3ForCausalLM"]
    MODEL_TYPES = ["qwen3"]
    DEFAULTS = Qwen2.DEFAULTS | {"head_dim": 128}

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        return ModelConfig.from_fields(_with_window(fields), mixer_of=_later_layers_slide(fields))

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        attention = SelfAttention(scope / "self_attn", kind.mixer, head_norm=RMSNorm)
        return Block(scope, attention, (Experts if kind.sparse else MLP)(scope / "mlp"))


class Qwen3Moe(Qwen3):
    ARCHITECTURES = ["Qwen3MoeForCausalLM"]
    MODEL_TYPES = ["qwen3_moe"]
    DEFAULTS = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        fields = _with_window(fields)
        return ModelConfig.from_fields(fields, mixer_of=all_sliding_if_windowed(fields), **read_experts(fields))


def read_experts(fields: Fields, *, shared_size: int | None = None) -> dict[str, Any]:
    """The arguments of `ModelConfig.from_fields` that say which layers have which experts."""
    dense, step = fields.get("mlp_only_layers", list[int], []), fields.size("decoder_sparse_step", 1)
    experts = ExpertsConfig(
        count=fields.size("num_local_experts", fields.size("num_experts")),
        active=fields.size("num_experts_per_tok"),
        intermediate_size=fields.size("moe_intermediate_size"),
        renormalised=fields.flag("norm_topk_prob"),
        shared_size=shared_size,
    )
    return {"experts": experts, "is_sparse": lambda layer: layer not in dense and (layer + 1) % step == 0}


def _with_window(fields: Fields) -> Fields:
    return fields if fields.flag("use_sliding_window") else fields | {"sliding_window": None}


def _later_layers_slide(fields: Fields) -> Callable[[int], LayerType]:
    first = fields.get("max_window_layers", int, 0)
    return lambda layer: all_sliding_if_windowed(_with_window(fields))(layer) if layer >= first else "full_attention"
