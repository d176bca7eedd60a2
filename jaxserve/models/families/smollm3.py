"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace

from jaxserve.errors import StartupError
from jaxserve.models.config import Fields, LayerKind, LayerType, ModelConfig
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP
from jaxserve.models.layers.block import Block
from jaxserve.models.weights import Scope


class SmolLm3(Decoder):
    ARCHITECTURES = ["SmolLM3ForCausalLM"]
    MODEL_TYPES = ["smollm3"]
    DEFAULTS = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    @classmethod
    def read_config(cls, fields: Fields) -> ModelConfig:
        rope_flags = fields.get("no_rope_layers", list[int], None)  # Despite its name, 1 marks a layer with RoPE.
        num_layers = fields.size("num_hidden_layers")
        if rope_flags is not None and len(rope_flags) < num_layers:
            raise StartupError(f"config.json has {num_layers} layers, and no_rope_layers names {len(rope_flags)}.")
        interval = fields.size("no_rope_layer_interval", 4)
        is_windowed = fields.flag("use_sliding_window") and fields.size("sliding_window", None)

        def has_rope(layer: int) -> bool:
            return bool(rope_flags[layer] if rope_flags else (layer + 1) % interval)

        def mixer_of(layer: int) -> LayerType:
            return "sliding_attention" if is_windowed and not has_rope(layer) else "full_attention"

        config = ModelConfig.from_fields(fields, mixer_of=mixer_of)
        layers = [replace(kind, has_rope=has_rope(layer)) for layer, kind in enumerate(config.layers)]
        return replace(config, layers=tuple(layers))

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return Block(scope, SelfAttention(scope / "self_attn", kind.mixer, has_rope=kind.has_rope), MLP(scope / "mlp"))
