"""The config.json of Gemma 4, as it was published and as transformers now saves it."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from jaxserve.errors import StartupError, brief
from jaxserve.models.config import ExpertsConfig, Fields, LayerKind, LayerType, ModelConfig, full_in_every

_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_HEAD_KEYS = "head_dim", "num_key_value_heads"


class Heads(NamedTuple):
    head_dim: int
    num_kv_heads: int


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    """`head_dim` and `num_kv_heads` are the sliding layers'."""

    full_heads: Heads
    keys_are_values: bool
    """Whether one projection makes both, in the full layers."""
    borrowers_are_wide: bool
    """Whether a layer that borrows its cache has an MLP of twice the size."""
    layer_input_size: int
    """0 if the layers have no inputs of their own."""
    layer_input_vocab_size: int
    pad_token_id: int
    """A picture's tokens take its row of the layers' inputs."""

    def heads_of(self, mixer: LayerType | None) -> Heads:
        return self.full_heads if mixer == "full_attention" else Heads(self.head_dim, self.num_kv_heads)


def read_gemma4_config(fields: Fields) -> Gemma4Config:
    fields.get("use_bidirectional_attention", Literal["vision"], None)  # Text is causal unless it says "all".
    fields |= {"hidden_act": fields.get("hidden_activation", Literal["gelu_pytorch_tanh", "gelu"], "gelu_pytorch_tanh")}
    fields |= {"rope_parameters": fields.values.get("rope_parameters") or _ROPES}
    experts = _read_experts(fields)
    config = Gemma4Config.from_fields(
        fields.with_rope_of("sliding_attention"),
        mixer_of=full_in_every(6),
        is_sparse=lambda layer: experts is not None,
        experts=experts,
        attention_scale=1.0,
        logit_cap=fields.get("final_logit_softcapping", float, None),
        embedding_scale=fields.size("hidden_size") ** 0.5,
        full_heads=None,
        keys_are_values=fields.flag("attention_k_eq_v"),
        borrowers_are_wide=fields.flag("use_double_wide_mlp"),
        layer_input_size=fields.count("hidden_size_per_layer_input"),
        layer_input_vocab_size=fields.size("vocab_size_per_layer_input"),
        pad_token_id=fields.get("pad_token_id", int, 0),
    )
    if config.layer_input_size and config.layer_input_vocab_size < config.vocab_size:
        raise StartupError(
            f"config.json has {config.vocab_size:,} tokens, and vocab_size_per_layer_input covers only "
            f"{config.layer_input_vocab_size:,}."
        )
    layers = _with_borrowers(config.layers, fields.count("num_kv_shared_layers"))
    full_heads = _read_full_heads(fields, layers)
    if config.num_heads % full_heads.num_kv_heads:
        raise StartupError(
            f"config.json has {config.num_heads} attention heads, which the full layers' {full_heads.num_kv_heads} "
            "KV heads do not divide."
        )
    full_rope = fields.with_rope_of("full_attention").rope(full_heads.head_dim)
    return replace(
        config,
        layers=layers,
        full_heads=full_heads,
        rope=full_rope,
        windowed_rope=config.rope,
        context_length=full_rope.context_length,
    )


def _read_experts(fields: Fields) -> ExpertsConfig | None:
    if not fields.flag("enable_moe_block"):
        return None
    return ExpertsConfig(
        count=fields.size("num_experts"),
        active=fields.size("top_k_experts"),
        intermediate_size=fields.size("moe_intermediate_size"),
    )


def _with_borrowers(layers: tuple[LayerKind, ...], num_borrowers: int) -> tuple[LayerKind, ...]:
    """The last layers borrow. The very last is full whatever the config says, as in transformers."""
    layers = (*layers[:-1], replace(layers[-1], mixer="full_attention"))
    num_writers = max(len(layers) - num_borrowers, 0)
    if {kind.mixer for kind in layers[:num_writers]} != {kind.mixer for kind in layers}:
        raise StartupError(
            f"num_kv_shared_layers in config.json is {num_borrowers}, which leaves some layers with no keys to share. "
            "If this is a Gemma 4 assistant, it only drafts for another model, and is not supported."
        )
    return tuple(replace(kind, borrows_cache=layer >= num_writers) for layer, kind in enumerate(layers))


def _read_full_heads(fields: Fields, layers: tuple[LayerKind, ...]) -> Heads:
    by_layer = fields.get("per_layer_config", dict[str, dict[str, Any]], None)
    if by_layer is None:
        kv_heads = fields.size("num_global_key_value_heads", None) if fields.flag("attention_k_eq_v") else None
        return Heads(fields.size("global_head_dim", 512), kv_heads or fields.size("num_key_value_heads"))

    # transformers pads the layers' numbers with zeros, and may repeat settings that do not differ.
    changes = {
        number.lstrip("0") or "0": {name: value for name, value in own.items() if value != fields.values.get(name)}
        for number, own in by_layer.items()
    }
    of_full_layers = changes.get(str(len(layers) - 1), {})
    for layer, kind in enumerate(layers):
        own = changes.get(str(layer), {})
        if own != (of_full_layers if kind.mixer == "full_attention" else {}) or own.keys() - _HEAD_KEYS:
            raise StartupError(
                f"per_layer_config in config.json gives layer {layer} {brief(own)}. It may set only "
                f"{' and '.join(_HEAD_KEYS)}, alike for all the full layers and for no others."
            )
    return Heads(*map((fields | of_full_layers).size, _HEAD_KEYS))
