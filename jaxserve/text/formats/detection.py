"""Which formats a model uses, going by its chat template and its vocabulary, or by the names that vLLM gives them."""

from collections.abc import Callable
from functools import partial

from jaxserve.errors import StartupError
from jaxserve.text.formats.base import CallFormat, ReasoningFormat
from jaxserve.text.formats.calls.deepseek import DeepSeekCalls
from jaxserve.text.formats.calls.gemma import GemmaCalls
from jaxserve.text.formats.calls.glm import Glm45Calls, GlmCalls
from jaxserve.text.formats.calls.json_calls import (
    GraniteCalls,
    HermesCalls,
    LlamaCalls,
    NemotronCalls,
    PhiCalls,
    PlainCalls,
)
from jaxserve.text.formats.calls.kimi import KimiCalls
from jaxserve.text.formats.calls.minimax import MiniMaxCalls
from jaxserve.text.formats.calls.mistral import MistralCalls
from jaxserve.text.formats.calls.olmo import OlmoCalls
from jaxserve.text.formats.calls.qwen_xml import XmlCalls
from jaxserve.text.formats.harmony import Harmony
from jaxserve.text.formats.think import NoReasoning, ThinkAndResponseTags, ThinkTags, ThinkTagsInContent

type HasToken = Callable[[str], bool]

_CALLS: dict[str, Callable[[], CallFormat]] = {
    "hermes": HermesCalls,
    "granite4": HermesCalls,
    "llama3_json": LlamaCalls,
    "llama4_json": LlamaCalls,
    "qwen3_coder": XmlCalls,
    "qwen3_xml": XmlCalls,
    "phi4_mini_json": PhiCalls,
    "glm4": GlmCalls,
    "glm45": partial(Glm45Calls, newline="\n"),
    "glm47": partial(Glm45Calls, newline=""),
    "gemma4": GemmaCalls,
    "kimi_k2": KimiCalls,
    "minimax_m2": MiniMaxCalls,
    "granite": GraniteCalls,
    "olmo3": OlmoCalls,
    "nemotron_json": NemotronCalls,
    "openai": Harmony,
    "json": PlainCalls,
}
# What marks each, in the order in which to look.
_CALL_SIGNS = {
    GemmaCalls.OPENER: "gemma4",
    KimiCalls.OPENER: "kimi_k2",
    MiniMaxCalls.OPENER: "minimax_m2",
    DeepSeekCalls.OPENER: "deepseek_v31",
    "</arg_key><arg_value>": "glm47",
    "<arg_key>": "glm45",
    "<parameter=": "qwen3_xml",
    "<tool_call>": "hermes",
    "<TOOLCALL>": "nemotron_json",
    OlmoCalls.OPENER: "olmo3",
    "[TOOL_CALLS]": "mistral",
    "<|start_of_role|>": "granite",
    "<|tool_call|>": "phi4_mini_json",
    "<|observation|>": "glm4",
    "<|python_tag|>": "llama3_json",
}
_GRANITE_THOUGHT, _GRANITE_RESPONSE = "Here is my thought process:", "Here is my response:"
_GRANITE_TAGS = "<response></response>"
_REASONING_SIGNS = {
    "<channel|>": "gemma4",
    _GRANITE_TAGS: "granite",
    _GRANITE_THOUGHT: "granite",
    "</think>": "qwen3",
    "<think>": "qwen3",
    "[THINK]": "mistral",
}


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
    if not has_token(DeepSeekCalls.OPENER):  # R1's distilled models have its template, but call as their bases do.
        template = template.replace(DeepSeekCalls.OPENER, "")

    def first(signs: dict[str, str], otherwise: str) -> str:
        found = [sign for sign in signs if sign in template] or list(filter(has_token, signs))
        return signs[found[0]] if found else otherwise

    found_calls = first(_CALL_SIGNS, "json")
    if found_calls == "deepseek_v31" and "```json" in template:
        found_calls = "deepseek_v3"
    return calls or found_calls, reasoning or first(_REASONING_SIGNS, "none")


def call_format(name: str, template: str, has_token: HasToken) -> CallFormat:
    match name:
        case "mistral":
            return MistralCalls(has_args="[ARGS]" in template or has_token("[ARGS]"))
        case "deepseek_v3" | "deepseek_v31":
            return DeepSeekCalls(is_fenced=name == "deepseek_v3", takes_text="tojson" not in template)
    return _CALLS[name]()


def reasoning_format(name: str, template: str) -> ReasoningFormat:
    match name:
        case "none":
            return NoReasoning()
        case "openai_gptoss":
            return Harmony()
        case "mistral":
            return ThinkTags("[THINK]", "[/THINK]")
        case "gemma4":
            return ThinkTags("<|channel>", "<channel|>", label="thought")
        case "granite" if _GRANITE_TAGS in template:
            return ThinkAndResponseTags("<think>", "</think>")
        case "granite":
            return ThinkTags(_GRANITE_THOUGHT, _GRANITE_RESPONSE)
        case "minimax_m2_append_think":
            return ThinkTagsInContent("<think>", "</think>")
    return ThinkTags("<think>", "</think>")
