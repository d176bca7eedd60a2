"""Flax NNX models: shared layers, and one small file for each family."""

from typing import Any

from jaxserve.errors import StartupError, brief
from jaxserve.models.llama import Llama

FAMILIES = {"LlamaForCausalLM": Llama}


def family_of(config: dict[str, Any]) -> type[Llama]:
    """The model class for a checkpoint's config.json."""
    names = config.get("architectures") or [f"{str(config.get('model_type', 'Unnamed')).title()}ForCausalLM"]
    for name, family in FAMILIES.items():
        if name in names:
            return family
    raise StartupError(f"The architecture {brief(names)} is not supported. Supported: {', '.join(FAMILIES)}.")
