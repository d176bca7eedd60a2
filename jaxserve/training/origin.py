"""What a trainer's model remembers of the checkpoint that it came from."""

from dataclasses import dataclass, field
from typing import Any

from jaxserve.errors import brief
from jaxserve.model_files import ModelFiles
from jaxserve.models.decoder import Decoder


@dataclass(frozen=True, kw_only=True, eq=False)
class Origin:
    name: str
    files: ModelFiles
    config: dict[str, Any] = field(repr=False)
    small_files: dict[str, bytes] = field(repr=False)
    """They are held here because the folder may be gone by the time the model is saved."""
    unused_tensors: frozenset[str] = field(repr=False)
    """Such as those for drafts or for pictures."""


def origin_of(model: Decoder) -> Origin:
    if not isinstance(model, Decoder) or not isinstance(model.origin, Origin):
        raise TypeError(f"This needs a model from load_model, and was given a {brief(type(model).__name__)}.")
    return model.origin
