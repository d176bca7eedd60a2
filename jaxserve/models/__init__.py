"""Flax NNX models: shared layers, and one small file for each family."""

import re
from typing import Any

from jaxserve.errors import StartupError, brief
from jaxserve.models.config import Fields, ModelConfig
from jaxserve.models.config_keys import refuse_unread_settings
from jaxserve.models.decoder import Decoder
from jaxserve.models.families.deepseek import DeepseekV3
from jaxserve.models.families.eagle3_config import is_eagle3
from jaxserve.models.families.gemma import Gemma2, Gemma3
from jaxserve.models.families.gemma4 import Gemma4, Gemma4Unified
from jaxserve.models.families.glm import Glm, Glm4, Glm4Moe
from jaxserve.models.families.gpt2 import Gpt2
from jaxserve.models.families.gpt_oss import GptOss
from jaxserve.models.families.granite import Granite, GraniteMoe
from jaxserve.models.families.llama import Llama
from jaxserve.models.families.minimax import MiniMaxM2
from jaxserve.models.families.mistral import Ministral3, Mistral, Mixtral
from jaxserve.models.families.nemotron_h import NemotronH
from jaxserve.models.families.olmo import Olmo2, Olmo3
from jaxserve.models.families.phi3 import Phi3
from jaxserve.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from jaxserve.models.families.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe
from jaxserve.models.families.qwen_vl import Qwen3Vl, Qwen3VlMoe, Qwen25Vl
from jaxserve.models.families.smollm3 import SmolLm3

FAMILIES: tuple[type[Decoder], ...] = (
    *(Llama, Mistral, Ministral3, Qwen2, Qwen3, Glm, Glm4, Gemma2, Gemma3, Phi3, Gpt2),
    *(Gemma4, Gemma4Unified, Granite, Olmo2, Olmo3, SmolLm3),
    *(Mixtral, Qwen3Moe, GptOss, DeepseekV3, Glm4Moe, MiniMaxM2, GraniteMoe),
    *(Qwen3Next, Qwen35, Qwen35Moe, NemotronH),
    *(Qwen25Vl, Qwen3Vl, Qwen3VlMoe),
)


def read_config(config: dict[str, Any]) -> tuple[type[Decoder], ModelConfig]:
    """The family and the sizes that a checkpoint's config.json describes."""
    if is_eagle3(config):
        raise StartupError(
            "This is an EAGLE-3 head, which only drafts for another model. "
            'Name it in speculative_config, as {"method": "eagle3", "model": ...}.'
        )
    outer = Fields(config)
    family = _family_of(outer)
    # A model that also sees pictures nests its text model's settings, but may say outside whether its head is tied.
    values = outer.get("text_config", dict[str, Any], config)
    tying = {key: config[key] for key in ["tie_word_embeddings"] if config.get(key) is not None}
    fields = Fields(family.DEFAULTS | values | tying)
    model_config = family.read_config(fields)
    refuse_unread_settings(fields)
    refuse_unread_settings(Fields(config, fields.read))
    return family, model_config


def _family_of(fields: Fields) -> type[Decoder]:
    names, model_type = fields.get("architectures", list[str], []), fields.get("model_type", str, None)
    with_heads = {*names, *(re.sub("Model$", "ForCausalLM", name) for name in names)}  # Embedders have no head.
    matches = [
        family
        for family in FAMILIES
        if with_heads & set(family.ARCHITECTURES) or (not names and model_type in family.MODEL_TYPES)
    ]
    if not matches:
        supported = ", ".join(dict.fromkeys(name for family in FAMILIES for name in family.ARCHITECTURES))
        raise StartupError(f"The architecture {brief(names or model_type)} is not supported. Supported: {supported}.")
    # One architecture, such as Mistral 3, may wrap text models of several families.
    text_type = fields.within("text_config").get("model_type", str, None)
    if len(matches) == 1 or text_type is None:
        return matches[0]
    for family in matches:
        if text_type in family.MODEL_TYPES:
            return family
    supported = ", ".join(name for family in matches for name in family.MODEL_TYPES)
    raise StartupError(f"The text model {brief(text_type)} is not supported in {brief(names)}. Supported: {supported}.")
