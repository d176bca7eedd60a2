"""Pixtral's tower, with the projector of Mistral 3."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from jaxtyping import Array

from jaxserve.models.batch import Rows
from jaxserve.models.config import Activation
from jaxserve.models.layers.basic import Hidden, RMSNorm
from jaxserve.models.towers.config import Sources, TowerConfig, read_layers, read_theta
from jaxserve.models.towers.layers import FeedForward, LayerNames, PreNormLayer, TowerLayer, whole_linear
from jaxserve.models.towers.patches import Slice
from jaxserve.models.towers.tower import Pixels, Tower, channels_first
from jaxserve.models.weights import Scope
from jaxserve.pallas_kernels.rowwise_xla import Rotation

_NAMES = LayerNames(
    norms=("attention_norm", "ffn_norm"),
    projections=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.o_proj",
    mlp=("feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"),
)


@dataclass(frozen=True, kw_only=True)
class PixtralConfig(TowerConfig):
    theta: float
    projector_epsilon: float
    projector_activation: Activation
    projector_bias: bool


class PixtralTower(Tower):
    MODEL_TYPES = ("mistral3",)
    DEFAULTS: ClassVar = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
    }
    MODULES = "vision_tower.", "multi_modal_projector."
    LAYER = "vision_tower.transformer.layers.{layer}"
    config: PixtralConfig

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        whole, vision = sources.whole, sources.vision
        whole.require("vision_feature_layer", -1)
        patch_size, merge = vision.size("patch_size"), whole.size("spatial_merge_size", 2)
        longest = sources.processor_size("size.longest_edge") or vision.size("image_size")
        return PixtralConfig(
            family=cls,
            layers=read_layers(vision, epsilon=1e-5, bias=False),
            patch_size=patch_size,
            merge=merge,
            output_size=sources.text_config.hidden_size,
            most_tokens=(-(-longest // (patch_size * merge))) ** 2,
            theta=read_theta(vision, 1e4),
            projector_epsilon=sources.text_config.norm_epsilon,
            projector_activation=whole.get("projector_hidden_act", Activation, "gelu"),
            projector_bias=whole.flag("multimodal_projector_bias"),
        )

    def make_layers(self, scope: Scope) -> TowerLayer:
        return PreNormLayer(scope, _NAMES, RMSNorm)

    def make_ends(self, root: Scope) -> None:
        config, size = self.config, root.config.hidden_size
        self.patches = whole_linear(root, "vision_tower.patch_conv", 3 * config.patch_size**2, size)
        self.first_norm = RMSNorm(root / "vision_tower.ln_pre")
        projector = replace(
            root / "multi_modal_projector", config=replace(root.config, norm_epsilon=config.projector_epsilon)
        )
        self.final_norm = RMSNorm(projector / "norm")
        self.merger = whole_linear(projector, "patch_merger.merging_layer", size * config.merge**2, size)
        self.projector = FeedForward(
            projector,
            ("linear_1", "linear_2"),
            (size, config.output_size, config.output_size),
            activation=config.projector_activation,
            bias=config.projector_bias,
        )

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        return self.first_norm(self.patches.fused(channels_first(pixels), 0, part.patches))

    def rotation(self, part: Slice) -> Rotation:
        pairs = self.config.layers.head_dim // 2
        frequencies = self.config.theta ** -(np.arange(pairs) / pairs)
        return self.axial_rotation(part, frequencies[0::2], frequencies[1::2])

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        by_channel = self.final_norm(hidden).swapaxes(1, 2).reshape(len(hidden), -1)
        return self.projector(self.merger.fused(by_channel, 0, rows), 0, rows)
