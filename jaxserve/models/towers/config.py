"""A vision tower's sizes and settings."""

from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxserve.errors import StartupError
from jaxserve.models.config import Activation, Fields, LayerKind, LayerType, ModelConfig

if TYPE_CHECKING:
    from jaxserve.models.towers.tower import Tower

_MOST_LAYERS = 1024


class Sources(NamedTuple):
    """What a tower's settings are read from."""

    whole: Fields
    vision: Fields
    text: Fields
    text_config: ModelConfig
    processors: list[dict[str, Any]]

    def processor_size(self, *paths: str) -> int | None:
        """The first of these settings, such as "size.longest_edge", that the image processor has."""
        for settings, path in product(self.processors, paths):
            value: Any = settings
            for key in path.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, int) and value > 0:
                return value
        return None


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    family: type["Tower"]
    layers: ModelConfig
    """The sizes of its layers, in the form that a decoder's have."""
    patch_size: int
    merge: int
    """A square of this many patches a side becomes one token."""
    output_size: int
    most_tokens: int
    side: int | None = None
    """In tokens, for a tower that takes only squares of one size."""
    window: int | None = None
    """The side, in tokens, of the squares within which layers attend, but for the `full_layers`."""
    full_layers: tuple[int, ...] = ()
    taps: tuple[int, ...] = ()
    """The output of the nth of these layers is merged too, and added after the decoder's nth."""

    # What the decoder does with a picture's tokens.
    rope_axes: tuple[int, ...] | None = None
    """For M-RoPE: whether each frequency turns with time (0), the row (1) or the column (2)."""
    two_way: tuple[LayerType, ...] = ()
    """In layers of these types, a picture's tokens see all of it."""


def read_layers(
    vision: Fields,
    *,
    depth: str = "num_hidden_layers",
    heads: str = "num_attention_heads",
    activation: str = "hidden_act",
    epsilon: float,
    bias: bool,
) -> ModelConfig:
    """`depth`, `heads` and `activation` are the keys of those settings."""
    size = vision.size("hidden_size")
    num_heads = vision.size(heads)
    num_kv_heads = vision.size("num_key_value_heads", num_heads)
    head_dim = vision.size("head_dim", size // num_heads)
    num_layers = vision.size(depth)
    if num_layers > _MOST_LAYERS or num_heads % num_kv_heads or head_dim % 4 or not head_dim:
        raise StartupError(
            f"vision_config has {num_layers:,} layers of {num_heads} heads of {head_dim}, and {num_kv_heads} KV heads."
        )
    return ModelConfig(
        vocab_size=0,
        hidden_size=size,
        intermediate_size=vision.size("intermediate_size"),
        layers=(LayerKind("full_attention"),) * num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        context_length=0,
        norm_epsilon=epsilon,
        activation=vision.get(activation, Activation),
        attention_bias=bias,
        mlp_bias=bias,
        tied_embeddings=False,
        rope=None,
        is_causal=False,
    )


def read_theta(vision: Fields, default: float) -> float:
    return vision.within("rope_parameters").factor("rope_theta", vision.factor("rope_theta", default))
