"""Keywords that vLLM's Python API takes and ours does not. A value that asks for nothing passes, and no other."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

from jaxserve.errors import InvalidRequestError, brief, did_you_mean

type Keywords = Mapping[str, tuple[tuple[Any, ...], str]]
"""For each: the values that ask for nothing, beside None and an empty collection, and what to do instead of others."""

ALWAYS = (True, False), ""
"""For a switch that changes nothing that a caller can see."""
_NO_WATERMARK = (False,), "Output is never watermarked."

SAMPLING: Keywords = {
    "best_of": ((1,), "Set n and logprobs=0, and take the choice with the highest cumulative_logprob."),
    "use_beam_search": ((False,), "Call LLM.beam_search."),
    "length_penalty": ((1,), "Call LLM.beam_search."),
    "early_stopping": ((False,), "Call LLM.beam_search."),
    "logits_processors": ((), "Use logit_bias, allowed_token_ids, bad_words or structured_outputs."),
    "extra_args": ((), "There are no plug-ins to read them."),
    "spaces_between_special_tokens": ((True,), "Text is as the tokenizer decodes it."),
    "thinking_token_budget": ((), "Send it to the server's /v1/chat/completions."),
    "repetition_detection": ((), "Use repetition_penalty or max_tokens."),
    "watermarking": _NO_WATERMARK,
    "flat_logprobs": ((False,), "Logprobs are a list of dicts."),
    "stream_interval": ((1,), "A reader that is slow gets several tokens at once."),
    "skip_clone": ALWAYS,
    "skip_reading_prefix_cache": ((False,), "Give the prompt a cache_salt of its own."),
    "prompt_logprob_token_ids": ((), "Use prompt_logprobs."),
    "prompt_logprob_start": ((0,), "Use prompt_logprobs, and slice the result."),
    "routed_experts_prompt_start": ((0,), "The experts that were chosen are not reported."),
    "trace_decode_token_ids": ((), "To score given tokens, add them to the prompt and set prompt_logprobs."),
    "output_text_buffer_length": ((0,), "Text that may begin a stop string is always held back."),
}
POOLING: Keywords = {
    "task": ((), "Call embed, classify or score."),
    **dict.fromkeys(
        ("step_tag_id", "returned_token_ids", "late_interaction_params", "late_chunking_params"),
        ((), "An input gives one vector, and not one for each token."),
    ),
    "requires_token_ids": ALWAYS,
    "skip_reading_prefix_cache": SAMPLING["skip_reading_prefix_cache"],
    "extra_kwargs": SAMPLING["extra_args"],
    "output_kind": ((), "An input has one output."),
}
ADAPTER: Keywords = {
    "base_model_name": ((), "An adapter is checked against the model that is served."),
    "load_inplace": ALWAYS,
    "is_3d_lora_weight": ((False,), "Experts cannot be adapted."),
}
BEAM_SEARCH: Keywords = {"watermarking": _NO_WATERMARK}


class UnknownKeywordError(InvalidRequestError, TypeError):
    """Also a TypeError, as is any keyword that a function does not take."""


def refuse_unless_idle(given: Mapping[str, Any], table: Keywords, own: Collection[str] = ()) -> None:
    """`own` are the keywords that do work, from which a misspelling gets its advice."""
    for name, value in given.items():
        if name not in table:
            raise UnknownKeywordError(f"{brief(name)} is not a keyword here.{did_you_mean(name, own)}", name)
        idle, instead = table[name]
        if value not in (None, [], {}, (), *idle):
            raise UnknownKeywordError(f"{name}={brief(value)} is not supported. {instead}", name)


def also_takes[T: type](table: Keywords) -> Callable[[T], T]:
    """Let a dataclass be called with these keywords too."""

    def decorate(declaration: T) -> T:
        initialise, declared = vars(declaration)["__init__"], {field.name for field in fields(declaration)}

        @functools.wraps(initialise)
        def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
            refuse_unless_idle({name: keywords.pop(name) for name in keywords.keys() - declared}, table, declared)
            initialise(self, *arguments, **keywords)

        type.__setattr__(declaration, "__init__", __init__)
        return declaration

    return decorate
