"""MiniMax M2: Mixtral with a sigmoid router, and with norms across all the heads' queries and keys."""

from typing import Any

from jaxserve.models.config import Fields, LayerKind, ModelConfig
from jaxserve.models.families.mistral import Mixtral
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.router import SigmoidRouter
from jaxserve.models.weights import Scope


class MiniMaxM2(Mixtral):
    ARCHITECTURES = ["MiniMaxM2ForCausalLM"]
    MODEL_TYPES = ["minimax_m2"]
    DEFAULTS = {
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }

    @classmethod
    def read_config(cls, fields: Fields, **particulars: Any) -> ModelConfig:
        num_layers = fields.size("num_hidden_layers")
        fields.require("scoring_func", "sigmoid")
        fields.require("qk_norm_type", "per_layer")
        rotary_dim = fields.size("rotary_dim", None)
        if rotary_dim:
            share = fields.factor("partial_rotary_factor", rotary_dim / fields.size("head_dim"))
            fields |= {"partial_rotary_factor": share}
        return super().read_config(fields, mtp_layers=range(num_layers, num_layers + fields.count("num_mtp_modules")))

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        sparse = scope / "block_sparse_moe"
        experts = Experts(sparse, self.EXPERT, router=SigmoidRouter(sparse, "e_score_correction_bias"))
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer, norms_across_heads=True), experts)
