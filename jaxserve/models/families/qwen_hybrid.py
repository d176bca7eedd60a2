"""Qwen3-Next and the text model of Qwen3.5: gated delta nets, with gated attention in every fourth layer."""

from typing import Any, Literal

from jaxserve.models.config import Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.families.qwen import read_experts
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, CentredRMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from jaxserve.models.layers.experts import Experts
from jaxserve.models.mtp import MtpLayer, MtpNames
from jaxserve.models.weights import Scope


class Qwen35(Decoder):
    ARCHITECTURES = ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"]
    MODEL_TYPES = ["qwen3_5_text", "qwen3_5"]
    DEFAULTS = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
    }
    NORM = CentredRMSNorm
    BY_KEY_HEAD = False

    @classmethod
    def read_config(cls, fields: Fields, **experts: Any) -> ModelConfig:
        fields.get("output_gate_type", Literal["swish", "silu"], None)
        delta_net = DeltaNetConfig(
            num_key_heads=fields.size("linear_num_key_heads"),
            num_value_heads=fields.size("linear_num_value_heads"),
            key_dim=fields.size("linear_key_head_dim"),
            value_dim=fields.size("linear_value_head_dim"),
            conv_width=fields.size("linear_conv_kernel_dim"),
        )
        interval = fields.size("full_attention_interval")
        return ModelConfig.from_fields(
            fields,
            mixer_of=lambda layer: "linear_attention" if (layer + 1) % interval else "full_attention",
            mixer_config=delta_net,
            **experts,
        )

    @classmethod
    def mtp_head(cls) -> type[Decoder]:
        return QwenMtp

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        mixer = (
            GatedDeltaNet(scope / "linear_attn", scope.config.mixer_config, by_key_head=self.BY_KEY_HEAD)
            if kind.mixer == "linear_attention"
            else SelfAttention(scope / "self_attn", kind.mixer, head_norm=self.NORM, gated=True)
        )
        if not kind.sparse:
            return Block(scope, mixer, MLP(scope / "mlp"), norm=self.NORM)
        experts = Experts(scope / "mlp", shared="shared_expert", shared_gate="shared_expert_gate")
        return Block(scope, mixer, experts, norm=self.NORM)


class Qwen35Moe(Qwen35):
    ARCHITECTURES = ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
    MODEL_TYPES = ["qwen3_5_moe_text", "qwen3_5_moe"]
    DEFAULTS = Qwen35.DEFAULTS | {"norm_topk_prob": True, "intermediate_size": 5632}

    @classmethod
    def read_config(cls, fields: Fields, **experts: Any) -> ModelConfig:
        shared = fields.size("shared_expert_intermediate_size")
        return super().read_config(fields, **read_experts(fields, shared_size=shared))


class Qwen3Next(Qwen35Moe):
    ARCHITECTURES = ["Qwen3NextForCausalLM"]
    MODEL_TYPES = ["qwen3_next"]
    BY_KEY_HEAD = True


class QwenMtp(MtpLayer, Qwen35):
    @classmethod
    def names(cls, config: ModelConfig) -> MtpNames:
        return MtpNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        return tensor.removeprefix("model.")
