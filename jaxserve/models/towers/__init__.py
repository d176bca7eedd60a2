"""Vision towers, which turn a picture's pixels into what a decoder takes in place of its placeholders' embeddings."""

from typing import Any

from jaxserve.errors import StartupError, brief
from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.towers.config import Sources, TowerConfig
from jaxserve.models.towers.gemma4 import Gemma4Tower
from jaxserve.models.towers.gemma4_unified import Gemma4UnifiedTower
from jaxserve.models.towers.pixtral import PixtralTower
from jaxserve.models.towers.qwen import Qwen3Tower, Qwen25Tower, Qwen35Tower
from jaxserve.models.towers.siglip import Gemma3Tower, SmolVlmTower
from jaxserve.models.towers.tower import Tower

TOWERS: tuple[type[Tower], ...] = (
    *(Qwen25Tower, Qwen3Tower, Qwen35Tower),
    *(Gemma3Tower, Gemma4Tower, Gemma4UnifiedTower, PixtralTower, SmolVlmTower),
)


def read_tower(config: dict[str, Any], text: ModelConfig, processors: list[dict[str, Any]]) -> TowerConfig | None:
    """None if config.json describes no tower. `processors` are the image processor's settings, the foremost first."""
    whole = Fields(config)
    vision = whole.get("vision_config", dict[str, Any], None)
    if vision is None:
        return None
    model_type = whole.get("model_type", str, None)
    for family in TOWERS:
        if model_type in family.MODEL_TYPES:
            text_fields = Fields(whole.get("text_config", dict[str, Any], config))
            return family.read_config(Sources(whole, Fields(family.DEFAULTS | vision), text_fields, text, processors))
    raise StartupError(f"The vision tower of {brief(model_type)} is not implemented.")
