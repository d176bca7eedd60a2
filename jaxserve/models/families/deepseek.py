"""DeepSeek V3, and those that took over its architecture, such as R1 and Kimi K2: latent attention, and experts."""

import math

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.latent_attention import LatentAttention, LatentConfig
from jaxserve.models.layers.router import SigmoidRouter
from jaxserve.models.mtp import MtpLayer, read_mtp_layers
from jaxserve.models.weights import Scope


class DeepseekV3(Decoder):
    ARCHITECTURES = ["DeepseekV3ForCausalLM"]
    MODEL_TYPES = ["deepseek_v3", "kimi_k2"]
    DEFAULTS = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }
    FITS_FLOAT16 = False

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        fields.require("moe_layer_freq", 1)
        sizes = LatentConfig(
            query_rank=fields.size("q_lora_rank", None),
            latent_dim=fields.size("kv_lora_rank"),
            content_dim=fields.size("qk_nope_head_dim"),
            rope_dim=fields.size("qk_rope_head_dim"),
            value_dim=fields.size("v_head_dim"),
        )
        num_dense = fields.count("first_k_dense_replace")
        return ModelConfig.from_fields(
            fields | {"head_dim": sizes.rope_dim, "num_key_value_heads": 1, "layer_types": None, "mlp_bias": False},
            is_sparse=lambda layer: layer >= num_dense,
            interleaved_rope=fields.flag("rope_interleave"),
            attention_scale=(sizes.content_dim + sizes.rope_dim) ** -0.5 * _yarn_gain(fields) ** 2,
            mixer_config=sizes,
            experts=ExpertsConfig.in_groups(fields),
            mtp_layers=read_mtp_layers(fields),
        )

    @classmethod
    def mtp_head(cls) -> type[Decoder]:
        return DeepseekV3Mtp

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        mlp = Experts(scope / "mlp", router=SigmoidRouter(scope / "mlp")) if kind.sparse else MLP(scope / "mlp")
        return Block(scope, LatentAttention(scope / "self_attn", kind.mixer), mlp)


class DeepseekV3Mtp(MtpLayer, DeepseekV3):
    pass


def _yarn_gain(fields: Fields) -> float:
    """DeepSeek's YaRN scales the whole of each query and key, and not only the part that is turned."""
    stretch = fields.within("rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters")
    if stretch.get("rope_type", str, stretch.get("type", str, "default")) == "default":
        return 1.0
    weight = stretch.get("mscale_all_dim", float, 0.0)
    return 1 + 0.1 * weight * math.log(max(stretch.factor("factor"), 1)) if weight else 1.0
