"""The towers of Qwen2.5-VL, most of whose layers attend within windows, and of Qwen3-VL and Qwen3.5."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxserve.errors import StartupError
from jaxserve.models.batch import Rows
from jaxserve.models.layers.basic import Embedding, Hidden, LayerNorm, RMSNorm
from jaxserve.models.towers.config import Sources, TowerConfig, read_layers, read_theta
from jaxserve.models.towers.layers import FeedForward, LayerNames, PreNormLayer, TowerLayer, whole_linear
from jaxserve.models.towers.patches import Slice
from jaxserve.models.towers.tower import Pixels, Tower
from jaxserve.models.weights import Entry, Scope
from jaxserve.pallas_kernels.rowwise_xla import Rotation

_USUAL_MOST_TOKENS = 16384
_ROUNDING_TOKENS = 256
"""A processor rounds each side, and so may pass its own limit."""


@dataclass(frozen=True, kw_only=True)
class QwenTowerConfig(TowerConfig):
    frames: int
    """A patch spans this many frames of a video. A picture is repeated."""
    theta: float
    table_side: int = 0
    """Of the square of learnt positions, which is stretched over the picture."""


class _QwenTower(Tower):
    MODULES = ("visual.",)
    LAYER = "visual.blocks.{layer}"
    config: QwenTowerConfig

    @classmethod
    def with_particulars(cls, sources: Sources, **particulars: Any) -> QwenTowerConfig:
        vision = sources.vision
        patch_size, merge = vision.size("patch_size"), vision.size("spatial_merge_size", 2)
        most_pixels = sources.processor_size("max_pixels", "size.longest_edge", "size.max_pixels")
        most_tokens = most_pixels // (patch_size * merge) ** 2 if most_pixels else _USUAL_MOST_TOKENS
        return QwenTowerConfig(
            family=cls,
            layers=read_layers(vision, depth="depth", heads="num_heads", epsilon=1e-6, bias=True),
            patch_size=patch_size,
            merge=merge,
            output_size=sources.text_config.hidden_size,
            most_tokens=most_tokens + _ROUNDING_TOKENS,
            frames=vision.size("temporal_patch_size", 2),
            theta=read_theta(vision, 1e4),
            **particulars,
        )

    def make_patches(self, root: Scope, *, bias: bool) -> None:
        inputs = 3 * self.config.frames * self.config.patch_size**2
        self.patches = whole_linear(root, "visual.patch_embed.proj", inputs, root.config.hidden_size, bias=bias)

    def make_merger(self, scope: Scope, names: tuple[str, str]) -> FeedForward:
        size = scope.config.hidden_size * self.config.merge**2
        return FeedForward(scope, names, (size, size, self.config.output_size), activation="gelu", bias=True)

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        frames = jnp.repeat(pixels.transpose(0, 3, 1, 2)[:, :, None], self.config.frames, 2)
        return self.patches.fused(frames.reshape(len(pixels), -1), 0, part.patches)

    def rotation(self, part: Slice) -> Rotation:
        pairs = self.config.layers.head_dim // 4
        frequencies = self.config.theta ** -(np.arange(pairs) / pairs)
        return self.axial_rotation(part, frequencies, frequencies)


class Qwen25Tower(_QwenTower):
    MODEL_TYPES = ("qwen2_5_vl",)
    DEFAULTS: ClassVar = {
        "depth": 32,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "num_heads": 16,
        "hidden_act": "silu",
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        sections, pairs = _mrope_sections(sources, (16, 24, 24))
        if sum(sections) != pairs:
            raise StartupError(f"mrope_section is {list(sections)}, and RoPE has {pairs} frequencies.")
        config = cls.with_particulars(sources, rope_axes=tuple(np.repeat(range(3), sections).tolist()))
        window = sources.vision.size("window_size") // (config.patch_size * config.merge)
        full_layers = sources.vision.get("fullatt_block_indexes", tuple[int, ...])
        return replace(config, window=max(window, 1), full_layers=full_layers)

    def make_layers(self, scope: Scope) -> TowerLayer:
        mlp = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
        return PreNormLayer(scope, LayerNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj", mlp), RMSNorm)

    def make_ends(self, root: Scope) -> None:
        self.make_patches(root, bias=False)
        self.final_norm = RMSNorm(root / "visual.merger.ln_q")
        self.merger = self.make_merger(root / "visual.merger", ("mlp.0", "mlp.2"))

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        return self.merger(self.final_norm(hidden).reshape(len(hidden), -1), 0, rows)


class Qwen3Tower(_QwenTower):
    MODEL_TYPES = "qwen3_vl", "qwen3_vl_moe"
    DEFAULTS: ClassVar = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    SECTIONS = 24, 20, 20

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        sections, pairs = _mrope_sections(sources, cls.SECTIONS)
        axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
        table_side = math.isqrt(sources.vision.size("num_position_embeddings"))
        config = cls.with_particulars(sources, rope_axes=axes, table_side=table_side, taps=cls.read_taps(sources))
        if list(config.taps) != [layer for layer in range(len(config.layers.layers)) if layer in config.taps]:
            raise StartupError(f"deepstack_visual_indexes is {list(config.taps)}, and must name layers in order.")
        return config

    @classmethod
    def read_taps(cls, sources: Sources) -> tuple[int, ...]:
        return sources.vision.get("deepstack_visual_indexes", tuple[int, ...], ())

    def make_layers(self, scope: Scope) -> TowerLayer:
        mlp = "mlp.linear_fc1", "mlp.linear_fc2"
        return PreNormLayer(scope, LayerNames(("norm1", "norm2"), ("attn.qkv",), "attn.proj", mlp), LayerNorm)

    def make_ends(self, root: Scope) -> None:
        config = self.config
        self.make_patches(root, bias=True)
        self.positions = Embedding(root, "visual.pos_embed", config.table_side**2)
        self.final_norm = LayerNorm(root / "visual.merger.norm")
        self.merger = self.make_merger(root / "visual.merger", ("linear_fc1", "linear_fc2"))
        if config.taps:
            taps = replace(root / "visual.deepstack_merger_list.{layer}", layers=tuple(range(len(config.taps))))
            self.tap_norms = LayerNorm(taps / "norm", root.config.hidden_size * config.merge**2)
            self.tap_mergers = self.make_merger(taps, ("linear_fc1", "linear_fc2"))

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        """The learnt positions are interpolated between the four nearest, with their corners on the picture's."""
        last = self.config.table_side - 1
        sides = jnp.stack(part.grid)[:, None] * part.merge
        below, remainder = jnp.divmod(part.positions() * last, jnp.maximum(sides - 1, 1))
        nearest = jnp.stack([below, jnp.minimum(below + 1, last)], -1)
        share_above = remainder / jnp.maximum(sides - 1, 1)
        shares = jnp.stack([1 - share_above, share_above], -1)
        ids = nearest[0, :, :, None] * (last + 1) + nearest[1, :, None, :]
        weights = shares[0, :, :, None] * shares[1, :, None, :]
        corners = self.positions(ids.ravel()).reshape(len(pixels), 4, -1)
        positions = self.layout.backend.rowwise.weighted_sum(corners, weights.reshape(-1, 4))
        return super().embed(pixels, part) + self.layout.total(positions)

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        return self.merger(self.final_norm(hidden).reshape(len(hidden), -1), 0, rows)

    def tap_to_tokens(self, hidden: Array, tap: Entry, rows: Rows) -> Hidden:
        return self.tap_mergers(self.tap_norms(hidden.reshape(len(hidden), -1), tap), tap, rows)


class Qwen35Tower(Qwen3Tower):
    MODEL_TYPES = "qwen3_5", "qwen3_5_moe"
    SECTIONS = 11, 11, 10

    @classmethod
    def read_taps(cls, sources: Sources) -> tuple[int, ...]:
        return ()


def _mrope_sections(sources: Sources, usual: tuple[int, int, int]) -> tuple[tuple[int, int, int], int]:
    """How many of the decoder's frequencies go to each axis, and how many it has."""
    assert sources.text_config.rope
    sections = usual
    for spelling in "rope_parameters", "rope_scaling":
        sections = sources.text.within(spelling).get("mrope_section", tuple[int, int, int], sections)
    return sections, len(sources.text_config.rope.frequencies)
