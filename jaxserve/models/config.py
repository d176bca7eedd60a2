"""A decoder's sizes and settings, read from config.json."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from jaxserve.errors import StartupError, brief
from jaxserve.models.rope import Rope

type _Size = Annotated[int, msgspec.Meta(gt=0)]


class _Fields(msgspec.Struct, kw_only=True):
    """The defaults are those of transformers' LlamaConfig."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_epsilon: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope: Rope

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> "ModelConfig":
        if quantization := config.get("quantization_config"):
            raise StartupError(
                f"This checkpoint is quantised ({brief(quantization)}), which is not supported. Use a 16-bit one."
            )
        try:
            given = msgspec.convert({key: value for key, value in config.items() if value is not None}, _Fields)
        except msgspec.ValidationError as error:
            raise StartupError(f"config.json cannot be used: {error}.") from error
        heads, kv_heads = given.num_attention_heads, given.num_key_value_heads or given.num_attention_heads
        if heads % kv_heads:
            raise StartupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide.")
        head_dim = given.head_dim or given.hidden_size // heads
        rope = Rope.from_json(config, head_dim=head_dim, trained_length=given.max_position_embeddings)
        return cls(
            vocab_size=given.vocab_size,
            hidden_size=given.hidden_size,
            intermediate_size=given.intermediate_size,
            num_layers=given.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            context_length=rope.context_length,
            norm_epsilon=given.rms_norm_eps,
            attention_bias=given.attention_bias,
            mlp_bias=given.mlp_bias,
            tied_embeddings=given.tie_word_embeddings,
            rope=rope,
        )
