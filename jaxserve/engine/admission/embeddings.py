"""An embedding is the last layer's output for a prompt's last token, cut to size and scaled to length one."""

from collections.abc import Container
from typing import Any

import numpy as np

from jaxserve.files.model_files import ModelFiles


def why_not_embed(files: ModelFiles, config: dict[str, Any]) -> str | None:
    """The reason, if this model was trained to give its embeddings in another way."""
    pooling = files.read_json("1_Pooling/config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    if (modes := modes or [pooling.get("pooling_mode", "lasttoken")]) != ["lasttoken"]:
        return f"This model pools by {', '.join(map(str, modes))}, and only the last token's state is supported."
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        return "This model's tokens attend to later ones too, which is not supported."
    return None


def trained_dimensions(config: dict[str, Any], hidden_size: int) -> Container[int]:
    """The sizes to which an embedding may be cut. The keys are those that vLLM reads."""
    if isinstance(listed := config.get("matryoshka_dimensions"), list):
        return [size for size in range(1, hidden_size + 1) if size in listed or size == hidden_size]
    return range(1, hidden_size + 1) if config.get("is_matryoshka") else [hidden_size]


def unit_vector(state: bytes, dimensions: int | None) -> np.ndarray:
    vector = np.frombuffer(state, "<f4")[:dimensions].astype(float)
    return (vector / (np.linalg.norm(vector) or 1)).astype("<f4")
