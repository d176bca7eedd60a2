"""SigLIP, which takes squares of one size. Gemma 3 averages its patches, and SmolVLM lays them side by side."""

import math
from typing import Any, ClassVar

from jaxtyping import Array

from jaxserve.errors import StartupError
from jaxserve.models.batch import Rows
from jaxserve.models.layers.basic import CentredRMSNorm, Embedding, Hidden, LayerNorm
from jaxserve.models.tensor_names import View
from jaxserve.models.towers.config import Sources, TowerConfig, read_layers
from jaxserve.models.towers.layers import LayerNames, PreNormLayer, TowerLayer, whole_linear
from jaxserve.models.towers.patches import Slice
from jaxserve.models.towers.tower import Pixels, Tower, channels_first
from jaxserve.models.weights import Scope

_NAMES = LayerNames(
    norms=("layer_norm1", "layer_norm2"),
    projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
)
_GEMMA3_PROJECTION = "multi_modal_projector.mm_input_projection_weight"


class _Siglip(Tower):
    DEFAULTS: ClassVar = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }

    @classmethod
    def with_merge(cls, sources: Sources, merge: int, **particulars: Any) -> TowerConfig:
        vision = sources.vision
        patch_size = vision.size("patch_size")
        side, left_over = divmod(vision.size("image_size"), patch_size * max(merge, 1))
        if left_over or not (side and merge):
            raise StartupError(f"image_size in vision_config does not divide into squares of {merge} patches.")
        return TowerConfig(
            family=cls,
            layers=read_layers(vision, epsilon=vision.factor("layer_norm_eps"), bias=True),
            patch_size=patch_size,
            merge=merge,
            output_size=sources.text_config.hidden_size,
            most_tokens=side**2,
            side=side,
            **particulars,
        )

    def make_layers(self, scope: Scope) -> TowerLayer:
        return PreNormLayer(scope, _NAMES, LayerNorm)

    def make_ends(self, root: Scope) -> None:
        config = self.config
        scope = root / self.MODULES[0].removesuffix(".")
        inputs = 3 * config.patch_size**2
        self.patches = whole_linear(scope, "embeddings.patch_embedding", inputs, root.config.hidden_size, bias=True)
        self.positions = Embedding(scope, "embeddings.position_embedding", config.most_tokens * config.merge**2)
        self.final_norm = LayerNorm(scope / "post_layernorm")

    def embed(self, pixels: Pixels, part: Slice) -> Hidden:
        row, column = part.positions()
        positions = self.layout.total(self.positions(row * part.grid.columns * part.merge + column))
        return self.patches.fused(channels_first(pixels), 0, part.patches) + positions


class Gemma3Tower(_Siglip):
    MODEL_TYPES = ("gemma3",)
    MODULES = "vision_tower.", "multi_modal_projector."
    LAYER = "vision_tower.encoder.layers.{layer}"

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        patches = sources.vision.size("image_size") // sources.vision.size("patch_size")
        merge = patches // math.isqrt(sources.whole.size("mm_tokens_per_image", 256))
        return cls.with_merge(sources, merge, two_way=("full_attention", "sliding_attention"))

    @classmethod
    def name_of(cls, tensor: str) -> str | None:
        name = super().name_of(tensor)
        return None if name and name.startswith("vision_tower.head.") else name

    @classmethod
    def views(cls, tensor: str, shape: tuple[int, ...]) -> dict[str, View]:
        if tensor == _GEMMA3_PROJECTION:
            return {f"{tensor}.weight": View(transposed=True)}
        return super().views(tensor, shape)

    def make_ends(self, root: Scope) -> None:
        super().make_ends(root)
        self.token_norm = CentredRMSNorm(root / "multi_modal_projector.mm_soft_emb_norm")
        self.projection = whole_linear(root, _GEMMA3_PROJECTION, root.config.hidden_size, self.config.output_size)

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        return self.projection.fused(self.token_norm(self.final_norm(hidden).mean(1)), 0, rows)


class SmolVlmTower(_Siglip):
    MODEL_TYPES = "idefics3", "smolvlm"
    DEFAULTS = _Siglip.DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    MODULES = "vision_model.", "connector."
    LAYER = "vision_model.encoder.layers.{layer}"

    @classmethod
    def read_config(cls, sources: Sources) -> TowerConfig:
        return cls.with_merge(sources, sources.whole.size("scale_factor", 2))

    def make_ends(self, root: Scope) -> None:
        super().make_ends(root)
        inputs = root.config.hidden_size * self.config.merge**2
        self.projection = whole_linear(root, "connector.modality_projection.proj", inputs, self.config.output_size)

    def to_tokens(self, hidden: Array, rows: Rows) -> Hidden:
        return self.projection.fused(self.final_norm(hidden).reshape(len(hidden), -1), 0, rows)
