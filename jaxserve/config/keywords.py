"""From `LLM`'s keywords to the engine's options."""

from typing import Any

from jaxserve.config.engine import EngineArgs


def from_keywords(model: str, keywords: dict[str, Any]) -> EngineArgs:
    return EngineArgs(model, **keywords)
