"""The tower of Gemma 4. Its layers are normed as the decoder's are, and the small models clip every product."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxserve.models.batch import Rows
from jaxserve.models.key_value_cache import KeyValueSpec
from jaxserve.models.layers.attention import parts_of_separate_projections
from jaxserve.models.layers.basic import ACTIVATIONS, Embedding, Hidden, RMSNorm
from jaxserve.models.layers.linear import Axes, Linear
from jaxserve.models.tensor_names import View
from jaxserve.models.towers.config import Sources, TowerConfig, read_layers, read_theta
from jaxserve.models.towers.layers import Heads, TowerLayer, attended_inputs, whole_linear
from jaxserve.models.towers.patches import Slice
from jaxserve.models.towers.tower import Pixels, Tower
from jaxserve.models.weights import Entry, Part, Scope, Vector
from jaxserve.pallas_kernels.rowwise_xla import Rotation

_POSITIONS = "vision_tower.patch_embedder.position_embedding_table"
_BOUNDS = "input_min", "input_max", "output_min", "output_max"


@dataclass(frozen=True, kw_only=True)
class Gemma4TowerConfig(TowerConfig):
    theta: float
    num_positions: int
    is_clipped: bool
    is_standardised: bool


class Gemma4Tower(Tower):
    MODEL_TYPES = ("gemma4",)
    DEFAULTS: ClassVar = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    }
    MODULES = "vision_tower.", "embed_vision."
    LAYER = "vision_tower.encoder.layers.{layer}"
    config: Gemma4TowerConfig

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        vision = sources.vision
        layers = read_layers(vision, activation="hidden_activation", epsilon=vision.factor("rms_norm_eps"), bias=False)
        is_two_way = sources.text.values.get("use_bidirectional_attention") == "vision"
        return Gemma4TowerConfig(
            family=cls,
            layers=replace(layers, attention_scale=1.0),
            patch_size=vision.size("patch_size"),
            merge=vision.size("pooling_kernel_size"),
            output_size=sources.text_config.hidden_size,
            most_tokens=sources.processor_size("max_soft_tokens") or vision.size("default_output_length", 280),
            two_way=("sliding_attention",) if is_two_way else (),
            theta=read_theta(vision, 100.0),
            num_positions=vision.size("position_embedding_size"),
            is_clipped=vision.flag("use_clipped_linears"),
            is_standardised=vision.flag("standardize"),
        )

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        if tensor == _POSITIONS:  # The columns' table, and then the rows'.
            return {f"{tensor}.weight": View(shape=(-1, *shape[-1:]))}
        return {tensor: View(shape=shape or (1,))}

    def make_layers(self, scope: Scope) -> TowerLayer:
        return _Gemma4Layer(scope, is_clipped=self.config.is_clipped)

    def make_ends(self, root: Scope) -> None:
        config, size = self.config, root.config.hidden_size
        self.patches = whole_linear(root, "vision_tower.patch_embedder.input_proj", 3 * config.patch_size**2, size)
        self.positions = Embedding(root, _POSITIONS, 2 * config.num_positions)
        standards = [Part.whole("vision_tower.std_bias", size), Part.whole("vision_tower.std_scale", size)]
        self.standards = Vector(root, standards) if config.is_standardised else None
        self.projection = whole_linear(root, "embed_vision.embedding_projection", size, config.output_size)

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        row, column = jnp.minimum(part.positions(), self.config.num_positions - 1)
        positions = self.layout.total(self.positions(column) + self.positions(self.config.num_positions + row))
        return self.patches.fused(2 * pixels.reshape(len(pixels), -1) - 1, 0, part.patches) + positions

    def rotation(self, part: Slice) -> Rotation:
        pairs = self.config.layers.head_dim // 4
        frequencies = self.config.theta ** -(np.arange(pairs) / pairs)
        return self.axial_rotation(part, frequencies, frequencies)

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        size = hidden.shape[-1]
        pooled = hidden.mean(1) * size**0.5
        if self.standards:
            bias, scale = jnp.split(self.standards[0], 2)
            pooled = (pooled - bias) * scale
        normed = self.layout.backend.rowwise.norm(pooled, jnp.ones(size), epsilon=self.config.layers.norm_epsilon)
        return self.projection.fused(normed, 0, rows)


class _Clipped(nnx.Module):
    """One projection, whose whole outputs it returns. Each has bounds of its own, so none is fused with another."""

    def __init__(self, scope: Scope, part: Part, axes: Axes, inputs: Part | None, *, is_clipped: bool) -> None:
        scope /= part.name
        self.linear = Linear(scope, [part._replace(name="linear")], axes, inputs=inputs)
        self.bounds = Vector(scope, [Part.whole(name, 1) for name in _BOUNDS]) if is_clipped else None

    def __call__(self, inputs: Array, entry: Entry, rows: Rows) -> Array:
        if self.bounds:
            inputs = jnp.clip(inputs, *self.bounds[entry][:2])
        outputs = self.linear.fused(inputs, entry, rows)
        if self.linear.input_axis:
            outputs = self.linear.layout.total(outputs)
        return jnp.clip(outputs, *self.bounds[entry][2:]) if self.bounds else outputs


class _Gemma4Layer(TowerLayer):
    def __init__(self, scope: Scope, *, is_clipped: bool) -> None:
        config = scope.config
        self.config = config
        self.rowwise = scope.layout.backend.rowwise

        def linear(part: Part, axes: Axes, inputs: Part | None = None) -> _Clipped:
            return _Clipped(scope, part, axes, inputs, is_clipped=is_clipped)

        names = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
        parts = parts_of_separate_projections(names, KeyValueSpec.of(config), scope.layout, gated=False)
        self.qkv = nnx.List([linear(part, ("heads", None)) for part in parts])
        self.output = linear(
            Part.whole("self_attn.o_proj", config.hidden_size), (None, "heads"), attended_inputs(scope)
        )
        inner = Part("", config.intermediate_size, scope.layout.split_evenly(config.intermediate_size, "mlp"))
        self.gate = linear(inner._replace(name="mlp.gate_proj"), ("mlp", None))
        self.up = linear(inner._replace(name="mlp.up_proj"), ("mlp", None))
        self.down = linear(Part.whole("mlp.down_proj", config.hidden_size), (None, "mlp"), inner)

        self.query_norm = RMSNorm(scope / "self_attn.q_norm", config.head_dim)
        self.key_norm = RMSNorm(scope / "self_attn.k_norm", config.head_dim)
        self.input_norm = RMSNorm(scope / "input_layernorm")
        self.attended_norm = RMSNorm(scope / "post_attention_layernorm")
        self.mlp_input_norm = RMSNorm(scope / "pre_feedforward_layernorm")
        self.mlp_output_norm = RMSNorm(scope / "post_feedforward_layernorm")

    def project(self, hidden: Hidden, entry: Entry, rows: Rows, rotation: Rotation | None) -> list[Heads]:
        assert rotation
        head_dim = self.config.head_dim
        normed = self.input_norm(hidden, entry)
        queries, keys, values = (linear(normed, entry, rows).reshape(len(hidden), -1, head_dim) for linear in self.qkv)
        return [
            self.rowwise.rotate(_rows_pairs_first(self.query_norm(queries, entry)), rotation),
            self.rowwise.rotate(_rows_pairs_first(self.key_norm(keys, entry)), rotation),
            self.rowwise.norm(values, jnp.ones(head_dim), epsilon=self.config.norm_epsilon),
        ]

    def finish(self, hidden: Hidden, attended: Hidden, entry: Entry, rows: Rows) -> Hidden:
        hidden += self.attended_norm(self.output(attended, entry, rows), entry)
        normed = self.mlp_input_norm(hidden, entry)
        gate = self.rowwise.activate(ACTIVATIONS[self.config.activation], self.gate(normed, entry, rows))
        return hidden + self.mlp_output_norm(self.down(gate * self.up(normed, entry, rows), entry, rows), entry)


def _rows_pairs_first(heads: Heads) -> Heads:
    """A head's first half turns with the column, and its second with the row, each in pairs of its own two halves.

    This brings them into the usual order, which changes no product of a query and a key.
    """
    column_first, column_second, row_first, row_second = jnp.split(heads, 4, -1)
    return jnp.concatenate([row_first, column_first, row_second, column_second], -1)
