"""Sampling defaults, from a model's generation_config.json and from the option that overrides it."""

from typing import Any

from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.sampling_params import KNOBS, SamplingParams

_SAME_NAMES = *KNOBS, "top_k"
_KEYS = *_SAME_NAMES, "max_new_tokens", "do_sample"


def sampling_defaults(own: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """By the names of SamplingParams."""
    if overrides.get("do_sample"):
        own = own | {"do_sample": True}
    try:
        defaults = _translated(own)
    except InvalidRequestError as error:
        raise StartupError(f"In generation_config.json, {error} Pass generation_config='vllm' to ignore it.") from error
    return defaults | _translated(overrides)


def check_overrides(overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        if name not in _KEYS or type(value) not in ((bool,) if name == "do_sample" else (int, float)):
            raise StartupError(
                f"override_generation_config takes numbers for {', '.join(_KEYS[:-1])}, and true or false for "
                f"do_sample. It has {brief(value)} for {brief(name)}."
            )
    try:
        _translated(overrides)
    except InvalidRequestError as error:
        raise StartupError(f"In override_generation_config, {error}") from error


def _translated(config: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: config[name] for name in _SAME_NAMES if config.get(name) is not None}
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config["max_new_tokens"]
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    SamplingParams(**defaults)
    return defaults
