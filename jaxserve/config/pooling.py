"""Options for embedding, scoring and classifying: an engine's, and a call's."""

import math
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

import msgspec

from jaxserve import vllm_keywords
from jaxserve.errors import InvalidRequestError, StartupError, brief, did_you_mean
from jaxserve.sampling_params import integer


class PoolerConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of the option pooler_config. What is left out is as the model's folder has it."""

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    dimensions: Annotated[int, msgspec.Meta(gt=0)] | None = None
    logit_mean: float | None = None
    logit_sigma: float | None = None


def read_pooler_config(given: dict[str, Any] | None) -> PoolerConfig:
    try:
        config = msgspec.convert(given or {}, PoolerConfig)
    except msgspec.ValidationError as error:
        keys = ", ".join(PoolerConfig.__struct_fields__)
        raise StartupError(f"pooler_config cannot be used: {error}. Its keys are {keys}.") from error
    is_finite = math.isfinite(config.logit_mean or 0) and math.isfinite(config.logit_sigma or 0)
    if not is_finite or config.logit_sigma == 0:
        raise StartupError("In pooler_config, logit_mean and logit_sigma must be finite, and logit_sigma not 0.")
    return config


@vllm_keywords.also_takes(vllm_keywords.POOLING)
@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to embed, score or classify. What is left at None is as the engine's options, or else the model, have it."""

    dimensions: int | None = None
    """Keep this many of an embedding's first values."""
    use_activation: bool | None = None
    """Whether to scale an embedding to length one, or to apply a classifier's sigmoid or softmax."""
    truncate_prompt_tokens: int | None = None
    """Cut each input to this many tokens. -1 is the model's own limit."""
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    """One of the prompts in the model's folder, such as `query`."""
    instruction: str | None = None
    """A prompt of the caller's own. In a pair, it goes with the query."""
    max_tokens_per_query: int = 0
    """0 sets no limit, here and below."""
    max_tokens_per_doc: int = 0
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def gather(cls, keywords: dict[str, Any]) -> "PoolingParams":
        """From a Python call's keywords, which may hold more in vLLM's `pooling_params` and `tokenization_kwargs`."""
        keywords = dict(keywords)
        params = keywords.pop("pooling_params", None) or cls()
        tokenization = keywords.pop("tokenization_kwargs", None) or {}
        if not isinstance(params, cls):
            raise InvalidRequestError.expected("pooling_params", "one PoolingParams", params)
        if not isinstance(tokenization, dict):
            raise InvalidRequestError.expected("tokenization_kwargs", "a dict", tokenization)
        known, given = [field.name for field in fields(cls)], tokenization | keywords
        for name in map(str, given):
            if name not in known:
                advice = did_you_mean(name, known) or f" The options are {', '.join(known)}."
                raise InvalidRequestError(f"{brief(name)} is not an option.{advice}", name)
        return replace(params, **{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, integer(name, getattr(self, name), least))
        for name, (kind, what) in _KINDS.items():
            if not isinstance(getattr(self, name), kind | None):
                raise InvalidRequestError.expected(name, what, getattr(self, name))
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequestError.expected("truncate_prompt_tokens", "-1 or at least 1", 0)
        if self.truncation_side not in (None, "left", "right"):
            raise InvalidRequestError.expected("truncation_side", "left or right", self.truncation_side)
        if self.prompt_name is not None and self.instruction is not None:
            raise InvalidRequestError("prompt_name and instruction both choose the prompt. Pass one.", "instruction")


_LEAST = {"dimensions": 1, "truncate_prompt_tokens": -1, "max_tokens_per_query": 0, "max_tokens_per_doc": 0}
_KINDS: dict[str, tuple[type, str]] = {
    "use_activation": (bool, "true or false"),
    "add_special_tokens": (bool, "true or false"),
    "prompt_name": (str, "text"),
    "instruction": (str, "text"),
    "chat_template_kwargs": (dict, "an object"),
}
