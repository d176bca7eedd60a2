"""Prompts as dicts, and vLLM's `tokenization_kwargs`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NotRequired, Self, TypedDict

from jaxserve.errors import InvalidRequestError
from jaxserve.sampling_params import SamplingParams
from jaxserve.text import prompt as text
from jaxserve.vllm_keywords import Keywords, refuse_unless_idle


class _Prompt(TypedDict):
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TextPrompt(_Prompt):
    prompt: str


class TokensPrompt(_Prompt):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt

_OTHER_SETTINGS: Keywords = {
    "truncation_side": (("left",), "A prompt that is cut keeps its end."),
    "truncation": ((False,), "Pass truncate_prompt_tokens."),
    "max_length": ((), "Pass truncate_prompt_tokens."),
    "padding": ((False,), "Prompts are never padded."),
}


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any] | None) -> Self:
        if not isinstance(given, Mapping | None):
            raise InvalidRequestError.expected("tokenization_kwargs", "a dict", given)
        rest = dict(given or {})
        own = {name: rest.pop(name, None) for name in ("add_special_tokens", "truncate_prompt_tokens")}
        refuse_unless_idle(rest, _OTHER_SETTINGS, own)
        if not isinstance(own["add_special_tokens"], bool | None):
            raise InvalidRequestError.expected("add_special_tokens", "true or false", own["add_special_tokens"])
        return cls(**own)

    def prompt(self, given: Any) -> Any:
        if self.add_special_tokens is not False:
            return given
        if isinstance(given, Mapping) and "prompt" in given and "prompt_token_ids" not in given:
            return {**given, "prompt": self.prompt(given["prompt"])}
        return text.TextPrompt(source=given, add_special_tokens=False) if isinstance(given, str) else given

    def params(self, given: Any) -> Any:
        """One SamplingParams, or a list of them."""
        if isinstance(given, list | tuple):
            return [self.params(each) for each in given]
        if self.truncate_prompt_tokens is None or not isinstance(given, SamplingParams):
            return given
        return replace(given, truncate_prompt_tokens=self.truncate_prompt_tokens)
