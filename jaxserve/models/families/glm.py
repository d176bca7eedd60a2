"""GLM-4 as transformers stores it: the first release, that of April 2025 with more norms, and GLM-4.5 with experts."""

from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, RMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.router import SigmoidRouter
from jaxserve.models.mtp import MtpLayer, read_mtp_layers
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


class Glm4Moe(Decoder):
    ARCHITECTURES = ["Glm4MoeForCausalLM"]
    MODEL_TYPES = ["glm4_moe"]
    DEFAULTS = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        num_dense = fields.count("first_k_dense_replace")
        return ModelConfig.from_fields(
            fields,
            is_sparse=lambda layer: layer >= num_dense,
            experts=ExpertsConfig.in_groups(fields),
            has_head_norms=fields.flag("use_qk_norm"),
            mtp_layers=read_mtp_layers(fields),
        )

    @classmethod
    def mtp_head(cls) -> type[Decoder]:
        return Glm4MoeMtp

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        head_norm = RMSNorm if scope.config.has_head_norms else None
        attention = SelfAttention(scope / "self_attn", kind.mixer, output_bias=False, head_norm=head_norm)
        mlp = Experts(scope / "mlp", router=SigmoidRouter(scope / "mlp")) if kind.sparse else MLP(scope / "mlp")
        return Block(scope, attention, mlp)


class Glm4MoeMtp(MtpLayer, Glm4Moe):
    pass
