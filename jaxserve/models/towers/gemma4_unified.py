"""The unified Gemma 4, whose tower has no layers: each token is a projection of its own pixels."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.models.batch import Rows
from jaxserve.models.layers.basic import Embedding, Hidden, LayerNorm
from jaxserve.models.tensor_names import View
from jaxserve.models.towers.config import Sources, TowerConfig
from jaxserve.models.towers.layers import whole_linear
from jaxserve.models.towers.patches import Slice
from jaxserve.models.towers.tower import Pixels, Tower
from jaxserve.models.weights import Scope

_POSITIONS = "embed_vision.pos_embedding"
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedConfig(TowerConfig):
    num_positions: int
    final_epsilon: float


class Gemma4UnifiedTower(Tower):
    MODEL_TYPES = ("gemma4_unified",)
    DEFAULTS: ClassVar = {"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120}
    MODULES = ("embed_vision.",)
    config: Gemma4UnifiedConfig

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        vision = sources.vision
        no_layers = {"layers": (), "num_heads": 1, "num_kv_heads": 1, "head_dim": 1}
        sizes = replace(sources.text_config, hidden_size=vision.size("mm_embed_dim"), **no_layers)  # type: ignore[arg-type]
        is_two_way = sources.text.values.get("use_bidirectional_attention", "vision") == "vision"
        return Gemma4UnifiedConfig(
            family=cls,
            layers=replace(sizes, norm_epsilon=_LAYER_NORM_EPSILON),
            patch_size=vision.size("patch_size") * vision.size("pooling_kernel_size"),
            merge=1,
            output_size=sources.text_config.hidden_size,
            most_tokens=sources.processor_size("max_soft_tokens") or 280,
            two_way=("sliding_attention",) if is_two_way else (),
            num_positions=vision.size("mm_posemb_size"),
            final_epsilon=vision.factor("rms_norm_eps", 1e-6),
        )

    @classmethod
    def name_of(cls, tensor: str) -> str | None:
        """As it was published, or as transformers has it in memory."""
        return super().name_of(tensor.replace("vision_embedder.", "embed_vision.").replace("multimodal_embedder.", ""))

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        if tensor == _POSITIONS:  # A column's embedding, and then the same row's.
            return {f"{tensor}.weight": View(shape=(-1, *shape[-1:]))}
        return {tensor: View()}

    def make_ends(self, root: Scope) -> None:
        scope = root / "embed_vision"
        inputs, size = 3 * self.config.patch_size**2, root.config.hidden_size
        self.pixel_norm = LayerNorm(scope / "patch_ln1", inputs)
        self.patches = whole_linear(scope, "patch_dense", inputs, size, bias=True)
        self.patch_norm = LayerNorm(scope / "patch_ln2")
        self.positions = Embedding(root, _POSITIONS, 2 * self.config.num_positions)
        self.final_norm = LayerNorm(scope / "pos_norm")
        self.projection = whole_linear(scope, "embedding_projection", size, self.config.output_size)

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        row, column = jnp.minimum(part.positions(), self.config.num_positions - 1)
        positions = self.layout.total(self.positions(2 * column) + self.positions(2 * row + 1))
        patches = self.patches.fused(self.pixel_norm(pixels.reshape(len(pixels), -1)), 0, part.patches)
        return self.final_norm(self.patch_norm(patches) + positions)

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        ones = jnp.ones(hidden.shape[-1])
        normed = self.layout.backend.rowwise.norm(hidden[:, 0], ones, epsilon=self.config.final_epsilon)
        return self.projection.fused(normed, 0, rows)
