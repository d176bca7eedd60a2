"""Which formats a model uses, going by its chat template and its vocabulary, or by the names that vLLM gives them."""

from collections.abc import Callable

from jaxserve.errors import StartupError
from jaxserve.text.formats.base import CallFormat, ReasoningFormat
from jaxserve.text.formats.glm import GlmCalls
from jaxserve.text.formats.harmony import Harmony
from jaxserve.text.formats.json_calls import HermesCalls, LlamaCalls, PhiCalls, PlainCalls
from jaxserve.text.formats.mistral import MistralCalls
from jaxserve.text.formats.think import NoReasoning, ThinkTags
from jaxserve.text.formats.xml import XmlCalls

type HasToken = Callable[[str], bool]

_CALLS: dict[str, Callable[[], CallFormat]] = {
    "hermes": HermesCalls,
    "llama3_json": LlamaCalls,
    "llama4_json": LlamaCalls,
    "qwen3_coder": XmlCalls,
    "qwen3_xml": XmlCalls,
    "phi4_mini_json": PhiCalls,
    "glm4": GlmCalls,
    "openai": Harmony,
    "json": PlainCalls,
}
# What marks each, in the order in which to look.
_CALL_SIGNS = {
    "<parameter=": "qwen3_xml",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|tool_call|>": "phi4_mini_json",
    "<|observation|>": "glm4",
    "<|python_tag|>": "llama3_json",
}
_REASONING_SIGNS = {"</think>": "qwen3", "<think>": "qwen3", "[THINK]": "mistral"}


def choose_names(template: str, has_token: HasToken, calls: str | None, reasoning: str | None) -> tuple[str, str]:
    """The names of the two parsers. One that is given wins."""
    if (calls, reasoning) == (None, None) and "<|channel|>" in template:
        calls = "openai"
    if calls == "openai" or reasoning == "openai_gptoss":
        if calls not in (None, "openai") or reasoning not in (None, "openai_gptoss"):
            raise StartupError(
                f"tool_call_parser is {calls} and reasoning_parser is {reasoning}, but gpt-oss's format has both "
                "calls and reasoning. Pass openai and openai_gptoss, or leave both out."
            )
        return "openai", "openai_gptoss"

    def first(signs: dict[str, str], otherwise: str) -> str:
        found = [sign for sign in signs if sign in template] or list(filter(has_token, signs))
        return signs[found[0]] if found else otherwise

    return calls or first(_CALL_SIGNS, "json"), reasoning or first(_REASONING_SIGNS, "none")


def call_format(name: str, template: str, has_token: HasToken) -> CallFormat:
    return MistralCalls(has_args="[ARGS]" in template or has_token("[ARGS]")) if name == "mistral" else _CALLS[name]()


def reasoning_format(name: str) -> ReasoningFormat:
    match name:
        case "none":
            return NoReasoning()
        case "openai_gptoss":
            return Harmony()
        case "mistral":
            return ThinkTags("[THINK]", "[/THINK]")
    return ThinkTags("<think>", "</think>")
