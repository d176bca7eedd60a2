"""A decoder's sizes and settings, read from config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import msgspec

from jaxserve.errors import StartupError, brief
from jaxserve.models.layers.rope import QueryGrowth, Rope

if TYPE_CHECKING:
    from jaxserve.models.towers.config import TowerConfig

type LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]
"""How a layer sees earlier tokens: all of them, a window of them, or through a recurrent state of any kind."""
type Activation = Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu2"]

_SIZE = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_COUNT = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_FACTOR = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
_MOST_LAYERS = 1024


class Fields:
    """config.json with a family's defaults filled in. A value is checked as it is read."""

    def __init__(self, values: dict[str, Any], read: set[str] | None = None) -> None:
        self.values = values
        self.read = set() if read is None else read
        """The names that have been asked for, here or in fields that were made from these."""

    def __or__(self, changes: dict[str, Any]) -> Self:
        return type(self)(self.values | changes, self.read)

    def within(self, name: str) -> Self:
        """A nested object, which is empty if it is absent."""
        return type(self)(self.get(name, dict[str, Any], {}), self.read)

    def get(self, name: str, kind: Any, default: Any = ...) -> Any:
        """`default` stands in for a value that is absent or null."""
        self.read.add(name)
        if (value := self.values.get(name)) is None:
            if default is ...:
                raise StartupError(f"config.json lacks {name}.")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise StartupError(f"In config.json, {name} is {brief(value)}, which cannot be used: {error}.") from error

    def size(self, name: str, default: Any = ...) -> int:
        return self.get(name, _SIZE, default)

    def count(self, name: str) -> int:
        """A size that may be zero, as it is by default."""
        return self.get(name, _COUNT, 0)

    def factor(self, name: str, default: Any = ...) -> float:
        return self.get(name, _FACTOR, default)

    def flag(self, name: str) -> bool:
        return self.get(name, bool, False)

    def require(self, name: str, supported: Any) -> None:
        """For a key of which one value is implemented."""
        value = self.get(name, Any, supported)
        if value != supported:
            raise StartupError(f"In config.json, {name} is {brief(value)}, and only {supported!r} is supported.")

    def with_rope_of(self, layer_type: LayerType) -> Self:
        """For a family with a RoPE for each type of layer. Settings that name no type stretch the full layers'."""
        given = self.within("rope_parameters")
        is_by_type = any(name in given.values for name in ("full_attention", "sliding_attention"))
        if layer_type == "full_attention":
            return self | {"rope_parameters": given.within(layer_type).values} if is_by_type else self
        own = given.within(layer_type).values if is_by_type else {"rope_theta": given.values.get("rope_theta")}
        return self | {"rope_parameters": own, "rope_scaling": None}

    def rope(self, head_dim: int, *, interleaved: bool = False) -> Rope:
        trained_length = self.size("max_position_embeddings")
        return Rope.from_json(self.values, head_dim=head_dim, trained_length=trained_length, interleaved=interleaved)


def all_sliding_if_windowed(fields: Fields) -> Callable[[int], LayerType]:
    return lambda layer: "sliding_attention" if fields.size("sliding_window", None) else "full_attention"


def full_in_every(period: int) -> Callable[[int], LayerType]:
    """The last layer of each period is full, and the others slide."""
    return lambda layer: "sliding_attention" if (layer + 1) % period else "full_attention"


@dataclass(frozen=True)
class LayerKind:
    """Layers of one kind are built alike."""

    mixer: LayerType | None
    sparse: bool = False
    has_mlp: bool = True
    has_rope: bool = True
    borrows_cache: bool = False
    """It reads the keys and values of the last layer of its type that has its own."""


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    active: int
    intermediate_size: int
    renormalised: bool = True
    """Whether the chosen experts' weights are scaled to a sum of one."""
    shared_size: int | None = None
    """The intermediate size of an MLP that every token takes too."""
    latent_size: int | None = None
    """The width of the chosen experts' inputs and outputs, if that is not the hidden size."""

    # For a `SigmoidRouter`.
    groups: int = 1
    active_groups: int = 1
    """A token chooses its experts from only this many groups."""
    scale: float = 1.0
    """Of the weights, once they are renormalised."""

    @classmethod
    def in_place_of_the_mlp(cls, fields: Fields) -> "ExpertsConfig":
        """For a family that has no dense MLP, and so gives its experts' size as `intermediate_size`."""
        count, active = fields.size("num_local_experts"), fields.size("num_experts_per_tok")
        return cls(count=count, active=active, intermediate_size=fields.size("intermediate_size"))

    @classmethod
    def in_groups(cls, fields: Fields, **particulars: Any) -> "ExpertsConfig":
        """As DeepSeek V3 spells it, and the families that took over its router."""
        fields.require("scoring_func", "sigmoid")
        fields.require("topk_method", "noaux_tc")
        size = fields.size("moe_intermediate_size")
        common: dict[str, Any] = {
            "count": fields.size("n_routed_experts"),
            "active": fields.size("num_experts_per_tok"),
            "intermediate_size": size,
            "renormalised": fields.flag("norm_topk_prob"),
            "shared_size": size * fields.count("n_shared_experts") or None,
            "groups": fields.size("n_group", 1),
            "active_groups": fields.size("topk_group", 1),
            "scale": fields.factor("routed_scaling_factor", 1.0),
        }
        return cls(**common | particulars)

    def __post_init__(self) -> None:
        per_group, left_over = divmod(self.count, self.groups)
        if left_over or self.active_groups > self.groups or (self.groups > 1 and per_group < 2):
            raise StartupError(
                f"config.json has {self.count} experts, n_group = {self.groups} and topk_group = {self.active_groups}. "
                "The groups must be equal, of two experts or more, and at least as many as topk_group."
            )
        eligible = per_group * self.active_groups
        if self.active > eligible:
            raise StartupError(f"config.json asks for {self.active} experts a token, and has only {eligible}.")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: tuple[LayerKind, ...]
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_epsilon: float
    activation: Activation
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope: Rope | None
    window: int | None = None
    windowed_rope: Rope | None = None
    """For the sliding layers, if theirs differs."""
    has_head_norms: bool = False
    """Whether queries and keys are normed, in a family that leaves that open."""
    attention_scale: float | None = None
    """Default: head_dim ** -0.5."""
    scales_by_depth: bool = False
    """Whether the scores of the nth layer are also divided by n."""
    query_growth: QueryGrowth | None = None
    score_cap: float | None = None
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Of each mixer's and MLP's output, as it is added to the hidden state."""
    experts: ExpertsConfig | None = None
    mixer_config: Any = None
    """The frozen settings of a mixer other than `SelfAttention`, such as a `DeltaNetConfig`."""
    in_one_table: bool = False
    """Whether all layers share a page table, whatever their windows. A drafting model borrows its target's."""
    is_causal: bool = True
    """If not, each token sees those after it too."""
    has_head: bool = True
    mtp_layers: range = range(0)
    """The numbers of the layers that the checkpoint has for drafting, after the model's own."""
    cache_scales: tuple[tuple[float, float], ...] | None = None
    """For each layer, what its keys and its values are divided by in the pool."""
    tower: "TowerConfig | None" = None
    """Set if the model is to take pictures."""

    @classmethod
    def from_fields(
        cls,
        fields: Fields,
        *,
        mixer_of: Callable[[int], LayerType] = lambda layer: "full_attention",
        is_sparse: Callable[[int], bool] = lambda layer: False,
        interleaved_rope: bool = False,
        **particulars: Any,
    ) -> Self:
        """Read what most families spell alike. `mixer_of` serves where config.json has no `layer_types`."""
        heads, count = fields.size("num_attention_heads"), fields.size("num_hidden_layers")
        kv_heads = fields.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise StartupError(f"config.json has {heads} attention heads, which {kv_heads} KV heads do not divide.")
        if count > _MOST_LAYERS:
            raise StartupError(f"config.json has {count:,} layers, and the limit is {_MOST_LAYERS:,}.")
        head_dim = fields.size("head_dim", fields.size("hidden_size") // heads)
        rope = fields.rope(head_dim, interleaved=interleaved_rope)
        mixers = fields.get("layer_types", list[LayerType], None) or [mixer_of(layer) for layer in range(count)]
        if len(mixers) < count:
            raise StartupError(f"config.json has {count} layers, and layer_types names {len(mixers)}.")
        if "linear_attention" in mixers and not particulars.get("mixer_config"):
            raise StartupError("layer_types in config.json names linear_attention, which this architecture lacks.")
        common = {
            "vocab_size": fields.size("vocab_size"),
            "hidden_size": fields.size("hidden_size"),
            "intermediate_size": fields.size("intermediate_size"),
            "layers": tuple(LayerKind(mixers[layer], is_sparse(layer)) for layer in range(count)),
            "num_heads": heads,
            "num_kv_heads": kv_heads,
            "head_dim": head_dim,
            "context_length": rope.context_length,
            "norm_epsilon": fields.get("rms_norm_eps", float, 1e-6),
            "activation": fields.get("hidden_act", Activation, "silu"),
            "attention_bias": fields.flag("attention_bias"),
            "mlp_bias": fields.flag("mlp_bias"),
            "tied_embeddings": fields.flag("tie_word_embeddings"),
            "rope": rope,
            "window": fields.size("sliding_window", None) if "sliding_attention" in mixers else None,
        }
        return cls(**common | particulars)

    def window_of(self, mixer: LayerType | None) -> int | None:
        is_limited = mixer == "sliding_attention" and self.window and self.window < self.context_length
        return self.window if is_limited else None

    @property
    def attending_types(self) -> list[LayerType]:
        present = {layer.mixer for layer in self.layers}
        return [mixer for mixer in ("full_attention", "sliding_attention") if mixer in present]

    @property
    def cache_sources(self) -> dict[int, int]:
        """For each layer that borrows a cache, the layer that writes it."""
        sources = {}
        last_writers: dict[LayerType | None, int] = {}
        for layer, kind in enumerate(self.layers):
            if kind.borrows_cache:
                sources[layer] = last_writers[kind.mixer]
            else:
                last_writers[kind.mixer] = layer
        return sources

    def rope_of(self, mixer: LayerType) -> Rope | None:
        return (mixer == "sliding_attention" and self.windowed_rope) or self.rope
