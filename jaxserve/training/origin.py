"""What a trainer's model remembers of the checkpoint that it came from."""

from dataclasses import dataclass, field
from typing import Any

from jaxserve.checkpoints.tensors import Tensor
from jaxserve.errors import brief
from jaxserve.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    name: str
    config: dict[str, Any] = field(repr=False)
    small_files: dict[str, bytes] = field(repr=False)
    """These and the next are held here because the folder may be gone by the time the model is saved."""
    unused_tensors: list[Tensor] = field(repr=False)
    """Such as those for drafts or for pictures."""


def origin_of(model: Decoder) -> Origin:
    if not isinstance(model, Decoder) or not isinstance(model.origin, Origin):
        raise TypeError(f"This needs a model from load_model, and was given a {brief(type(model).__name__)}.")
    return model.origin
