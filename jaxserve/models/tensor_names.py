"""The ways in which checkpoints of one family differ in how they name and bundle the same tensors."""

import re
from typing import NamedTuple

import numpy as np

# An embedding model is saved without a head, and its names lack the prefix.
_TEXT_MODEL = re.compile(
    r"^(model\.(language|text)_model|language_model\.model|backbone)\.|^(?=(embed_tokens|layers|norm)\.)"
)
_TEXT_HEAD = re.compile(r"^language_model\.(?=lm_head)")
# A tower, which names its own, the parts for sound, the layers that draft tokens, and tables that are computed anyway.
_SENSES = "visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector|audio_tower|embed_audio"
_UNUSED = re.compile(rf"^(model\.)?({_SENSES}|mtp)\.|\.rotary_emb\.inv_freq$")


class View(NamedTuple):
    """A part of a tensor."""

    where: tuple[int | slice, ...] = ()
    transposed: bool = False
    shape: tuple[int, ...] | None = None

    def of(self, tensor: np.ndarray) -> np.ndarray:
        return self.arrange(tensor[(*self.where, ...)])

    def arrange(self, part: np.ndarray) -> np.ndarray:
        part = part.reshape(self.shape) if self.shape else part
        return part.T if self.transposed else part


def canonical_name(tensor: str) -> str | None:
    return None if _UNUSED.search(tensor) else _TEXT_HEAD.sub("", _TEXT_MODEL.sub("model.", tensor))


def split_experts(tensor: str, shape: tuple[int, ...], names: tuple[str, ...] = ()) -> dict[str, View]:
    """Views of a tensor that holds every expert, if this is one. `names` are an expert's gate, up and down."""
    found = re.fullmatch(r"(.*\.experts)\.(gate_up|up|down)_proj", tensor)
    if not found or len(shape) != 3:
        return {}
    gate, up, down = names or ("gate_proj", "up_proj", "down_proj")
    half = shape[1] // 2
    rows = {
        "gate_up": {gate: slice(half), up: slice(half, None)},
        "up": {up: slice(None)},
        "down": {down: slice(None)},
    }[found[2]]
    return {f"{found[1]}.{n}.{name}.weight": View((n, some)) for n in range(shape[0]) for name, some in rows.items()}
