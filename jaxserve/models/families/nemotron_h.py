"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. Each layer is just one of Mamba2, attention, an MLP and experts."""

import math
from functools import partial
from typing import Literal

from jaxserve.errors import StartupError, brief
from jaxserve.models.config import Activation, ExpertsConfig, Fields, LayerKind, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.experts import Experts
from jaxserve.models.layers.mamba import Mamba, MambaConfig
from jaxserve.models.layers.router import SigmoidRouter
from jaxserve.models.weights import Scope

_KINDS = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], LayerKind("linear_attention", has_mlp=False)),
    **dict.fromkeys(["*", "attention", "full_attention"], LayerKind("full_attention", has_mlp=False)),
    **dict.fromkeys(["-", "mlp"], LayerKind(None)),
    **dict.fromkeys(["E", "moe"], LayerKind(None, sparse=True)),
}
# Older spellings, which win in transformers too.
_RENAMED = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
type _Limit = float | dict[Literal["__float__"], Literal["Infinity"]]
"""transformers saves infinity as an object."""


class NemotronH(Decoder):
    ARCHITECTURES = ["NemotronHForCausalLM"]
    MODEL_TYPES = ["nemotron_h"]
    DEFAULTS = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "norm_topk_prob": True,
    }
    EMBEDDING, FINAL_NORM = "model.embeddings", "model.norm_f"

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        fields |= {new: fields.values[old] for old, new in _RENAMED.items() if old in fields.values}
        layers = _read_layers(fields)
        fields.require("sliding_window", None)
        head_dim = fields.size("head_dim", fields.size("attention_head_dim", 128))
        return ModelConfig.from_fields(
            fields | {"num_hidden_layers": len(layers), "layer_types": None, "head_dim": head_dim},
            layers=layers,
            rope=None,  # The Mamba layers give it the order of the tokens.
            norm_epsilon=fields.get("layer_norm_epsilon", float, 1e-5),
            activation=fields.get("mlp_hidden_act", Activation, "relu2"),
            mixer_config=_read_mamba(fields),
            experts=_read_experts(fields) if any(layer.sparse for layer in layers) else None,
        )

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        inner, make_mlp = scope / "mixer", partial(MLP, inner=("up_proj",))
        block = partial(Block, scope, norms=("norm",))
        if kind.mixer == "linear_attention":
            return block(Mamba(inner, scope.config.mixer_config), None)
        if kind.mixer:
            return block(SelfAttention(inner, kind.mixer), None)
        return block(None, Experts(inner, make_mlp, router=SigmoidRouter(inner)) if kind.sparse else make_mlp(inner))


def _read_layers(fields: Fields) -> tuple[LayerKind, ...]:
    names = fields.get("layers_block_type", list[str], None) or list(fields.get("hybrid_override_pattern", str))
    if unknown := [name for name in names if name not in _KINDS]:
        raise StartupError(f"config.json names a layer {brief(unknown[0])}. The known are {', '.join(_KINDS)}.")
    return tuple(_KINDS[name] for name in names)


def _read_mamba(fields: Fields) -> MambaConfig:
    fields.require("mamba_hidden_act", "silu")
    least, most = fields.get("time_step_limit", tuple[float, _Limit], (0.0, math.inf))
    return MambaConfig(
        num_key_heads=fields.size("n_groups"),
        num_value_heads=fields.size("mamba_num_heads"),
        key_dim=fields.size("ssm_state_size"),
        value_dim=fields.size("mamba_head_dim"),
        conv_width=fields.size("conv_kernel"),
        has_bias=fields.flag("use_bias"),
        has_conv_bias=fields.flag("use_conv_bias"),
        step_limits=(least, math.inf if isinstance(most, dict) else most),
    )


def _read_experts(fields: Fields) -> ExpertsConfig:
    fields.require("mlp_bias", False)
    return ExpertsConfig.in_groups(
        fields,
        shared_size=fields.size("moe_shared_expert_intermediate_size"),
        latent_size=fields.size("moe_latent_size", None),
    )
