"""The engine's own Flax model, for a JAX trainer. docs/guides/training.md shows how to use it."""

from jaxserve.training.lora import add_lora, save_adapter
from jaxserve.training.model import load_model, save_checkpoint

__all__ = ["add_lora", "load_model", "save_adapter", "save_checkpoint"]
