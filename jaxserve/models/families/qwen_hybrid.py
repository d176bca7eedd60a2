"""Qwen3-Next and the text model of Qwen3.5: gated delta nets, with gated attention in every fourth layer."""

from typing import Any, Literal

import jax.numpy as jnp

from jaxserve.models.batch import Batch
from jaxserve.models.config import Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.families.qwen import read_experts
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, CentredRMSNorm, Hidden
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.linear import Linear
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Part, Schemes, Scope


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


class QwenMtp(Qwen35):
    """One more layer, which takes a hidden state and the token that followed it, and predicts the token after that."""

    LAYER, FINAL_NORM = "mtp.layers.{layer}", "mtp.norm"

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        name = tensor.removeprefix("model.")
        return name if name.startswith("mtp.") else None

    def __init__(self, config: ModelConfig, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        del self.embedding, self.head
        scope, size = Scope(config=config, layout=layout, schemes=schemes, name="mtp"), config.hidden_size
        self.token_norm = self.NORM(scope / "pre_fc_norm_embedding")
        self.hidden_norm = self.NORM(scope / "pre_fc_norm_hidden")
        self.join = Linear(
            scope, [Part.whole("fc", size)], (None, None), inputs=Part.whole("", 2 * size), keep_unquantised=True
        )

    def draft_for(self, target: Decoder) -> None:
        self.embedding, self.head = target.embedding, target.head

    def embed(self, batch: Batch) -> Hidden:
        assert batch.previous_hidden is not None
        tokens = self.token_norm(self.layout.total(self.embedding(batch.token_ids)))
        previous = self.hidden_norm(batch.previous_hidden.astype(jnp.float32))
        joined = self.join.fused(jnp.concatenate([tokens, previous], -1), 0, batch.rows)
        return jnp.where(self.layout.share_index("vocab") == 0, joined, 0)
