"""The fields of each request, and what becomes of those that we do not know or cannot honour.

Only types are declared here. Values are checked at admission, as they are for Python callers.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct, field

from jaxserve.api.intake.body import parse_object
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.sampling_params import KNOBS

# Known fields that are refused, but for the values that ask for nothing. Null, [] and {} never do.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tools", "functions", "structural_tag", "documents"), ()),
    **dict.fromkeys(("audio", "prediction", "web_search_options", "verbosity", "mm_processor_kwargs"), ()),
    **dict.fromkeys(("logits_processors", "prompt_embeds"), ()),
    **dict.fromkeys(("logprob_token_ids", "thinking_token_budget", "repetition_detection"), ()),
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params", "mm_payload", "media_io_kwargs"), ()),
    **dict.fromkeys(("watermarking", "return_weight_versions", "return_token_offsets"), (False,)),
    **dict.fromkeys(("return_prompt_text", "return_mm_kwargs", "routed_experts_prompt_start"), (False,)),
    "truncation_side": ("left",),
    **dict.fromkeys(("suffix", "chat_template"), ("",)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("store", "echo"), (False,)),
    "guided_decoding_backend": ("auto", "guidance"),
    "parallel_tool_calls": (True, False),  # Where there can be no tools.
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
}
# Fields that have no bearing on what is generated.
_BOOKKEEPING = {"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "cache_control"}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


if TYPE_CHECKING:
    _Knobs = Struct
else:
    _Knobs = msgspec.defstruct("Knobs", [(name, float | None, None) for name in KNOBS], kw_only=True)


class TuningFields(_Knobs, kw_only=True):
    """The fields of SamplingParams that every wire format takes under the same names."""

    min_tokens: int | None = None
    top_k: int | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None


class SamplingFields(TuningFields, kw_only=True):
    """Those that SamplingParams takes under the same names."""

    n: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None


class GenerationBody(SamplingFields, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(GenerationBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: int | None = None


class TokenizeBody(Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    return_token_strs: bool = False
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


_IDLE_IN_A_CHAT = {"n": (1,), "logprobs": (False,), "use_beam_search": (False,), "length_penalty": (1,)}
CHAT_ONLY = _UNSUPPORTED | dict.fromkeys(ChatBody.__struct_fields__, ()) | _IDLE_IN_A_CHAT
"""What the other wire formats refuse, unless they declare it."""


def parse[Body: Struct](data: bytes | bytearray, kind: type[Body], notify: Callable[[str], None]) -> Body:
    """A body's type may have a table of its own, `UNSUPPORTED`, of the fields to refuse."""
    fields, unsupported = {}, getattr(kind, "UNSUPPORTED", _UNSUPPORTED)
    for name, value in parse_object(data).items():
        if value is None:
            continue
        if name in kind.__struct_fields__:
            # Some clients know no integers, and write 16 as 16.0.
            fields[name] = (
                int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
            )
        elif name in unsupported:
            if value not in ([], {}, *unsupported[name]):
                raise InvalidRequestError(
                    f"{name} is not supported here. Leave it out.", name, code="unsupported_parameter"
                )
        elif name not in _BOOKKEEPING:
            notify(f"A request has the unknown field {brief(name)}, which has no effect.")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        found = re.search(r"at `\$\.(\w+)|required field `(\w+)", str(error))
        param = (found[1] or found[2]) if found else None
        raise InvalidRequestError(f"{param or 'The body'} is not valid: {error}.", param) from error
