"""How to generate for one request, and the checks on that which need no model."""

import enum
import json
import math
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from jaxserve import vllm_keywords
from jaxserve.errors import InvalidRequestError, brief

MAX_CHOICES = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 256
MAX_GRAMMAR_LENGTH = 256 * 1024
MAX_SCHEMA_DEPTH = 100

_CONSTRAINTS = "json", "regex", "choice", "grammar", "json_object"
_SPACE = r"(?:[ \t\n\r]|\\[tnr])"
_BOUNDED_WHITESPACE = re.compile(rf"(?:\((?:\?:)?|\||(?:{_SPACE}|\[{_SPACE}+\]|\))(?:\?|\{{\d\d?(?:,\d\d?)?\}})?)*")

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0
    """Each output holds everything so far."""
    DELTA = 1
    """Each output holds what is new."""
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """The form that the output must take. Set exactly one of the first five fields. The names are vLLM's."""

    json: Any = None
    """A JSON Schema, as a dict, as JSON text or as a pydantic class. It becomes a dict."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """Lark, or GBNF."""
    json_object: bool | None = None
    disable_fallback: bool = False
    """Be strict: refuse a schema with a keyword that no grammar can enforce, such as uniqueItems."""
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    """A regex of bounded length for the whitespace that may stand between JSON's tokens."""
    structural_tag: str | None = None
    """Not supported."""

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise _malformed("structural_tag", "left out, since it is not supported", self.structural_tag)
        for name in "json_object", "disable_fallback", "disable_any_whitespace", "disable_additional_properties":
            if not isinstance(getattr(self, name), bool | None):
                raise _malformed(name, "true or false", getattr(self, name))
        self.json_object = self.json_object or None
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) != 1:
            problem = (
                f"Set exactly one of {', '.join(_CONSTRAINTS)}. This request sets {' and '.join(given) or 'none'}."
            )
            raise InvalidRequestError(problem, "structured_outputs")
        if self.json is not None:
            self.json = _schema(self.json)
        elif self.choice is not None:
            if not (isinstance(self.choice, list | tuple) and all(isinstance(text, str) for text in self.choice)):
                raise _malformed("choice", "a list of strings", self.choice)
            self.choice = list(self.choice)
            _check_source("choice", "|".join(self.choice))
        elif not self.json_object:
            _check_source(given[0], getattr(self, given[0]))
        self._check_json_options(given[0])

    def _check_json_options(self, constraint: str) -> None:
        for name in "disable_any_whitespace", "disable_additional_properties", "whitespace_pattern":
            if constraint not in ("json", "json_object") and getattr(self, name) not in (None, False):
                raise _malformed(name, f"left out with {constraint}, since it applies to JSON", getattr(self, name))
        if (pattern := self.whitespace_pattern) is not None:
            if self.disable_any_whitespace:
                raise _malformed("whitespace_pattern", "left out with disable_any_whitespace", pattern)
            if not (isinstance(pattern, str) and len(pattern) <= 100 and _BOUNDED_WHITESPACE.fullmatch(pattern)):
                what = r"a short regex of spaces, \t, \n and \r whose repeats are bounded, such as [ \n]{0,8}"
                raise _malformed("whitespace_pattern", what, pattern)


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name for StructuredOutputsParams."""

    backend: str | None = None

    def __post_init__(self) -> None:
        if self.backend not in (None, "auto", "guidance"):
            raise _malformed("backend", "'auto' or 'guidance'", self.backend)
        super().__post_init__()


class Knob(NamedTuple):
    """A number that goes from the caller to the sampler as it is."""

    neutral: float
    least: float
    most: float
    adjusts_logits: bool
    """Whether it needs the sequence's history, unless it is neutral."""


def knob(neutral: float, least: float, most: float = math.inf, *, adjusts_logits: bool = False) -> Any:
    """This is a knob's only declaration. Its check, its HTTP field and its column in the sampler all follow from it."""
    return field(default=neutral, metadata={"knob": Knob(neutral, least, most, adjusts_logits)})


@vllm_keywords.also_takes(vllm_keywords.SAMPLING)
@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's. A bad value raises InvalidRequestError, which is a ValueError."""

    n: int = 1
    max_tokens: int | None = 16
    """None runs to the end of the context."""
    min_tokens: int = 0
    temperature: float = knob(1.0, 0)
    top_p: float = knob(1.0, 0, 1)
    top_k: int = 0
    """0 or -1 keeps every token."""
    min_p: float = knob(0.0, 0, 1)
    seed: int | None = None
    presence_penalty: float = knob(0.0, -2, 2, adjusts_logits=True)
    frequency_penalty: float = knob(0.0, -2, 2, adjusts_logits=True)
    repetition_penalty: float = knob(1.0, 0, adjusts_logits=True)
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    """No other token is chosen, so list a stop token if the output may end before max_tokens."""
    bad_words: list[str] | None = None
    """The output never has the tokens that one of these comes to, with or without a space before it."""
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    """Report these tokens at each position, in place of the likeliest."""
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens from the prompt's end; -1 keeps as many as leave room for an answer."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    """The older name. Its value moves to `structured_outputs`."""

    def __post_init__(self) -> None:
        """Check every field, and turn each into a plain Python value that the caller holds no reference to."""
        self.n = integer("n", self.n, 1, MAX_CHOICES)
        self.min_tokens = integer("min_tokens", self.min_tokens, 0)
        self.top_k = integer("top_k", self.top_k, -1)
        for name, least in ("max_tokens", 0), ("logprobs", 0), ("prompt_logprobs", 0), ("truncate_prompt_tokens", -1):
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name), least))
        if self.seed is not None:
            self.seed = integer("seed", self.seed, -(2**63), 2**64 - 1)
        for name, declared in KNOBS.items():
            setattr(self, name, number(name, getattr(self, name), declared.least, declared.most))
        for name in "repetition_penalty", "truncate_prompt_tokens":
            if getattr(self, name) == 0:
                raise InvalidRequestError.expected(name, "above 0", 0)
        for name in "ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens":
            if not isinstance(getattr(self, name), bool):
                raise InvalidRequestError.expected(name, "true or false", getattr(self, name))
        if not isinstance(self.output_kind, RequestOutputKind):
            raise InvalidRequestError.expected("output_kind", "a RequestOutputKind", self.output_kind)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError.expected("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        self._check_collections()
        self._check_token_rules()
        self._check_structure()

    def clone(self) -> "SamplingParams":
        return deepcopy(self)

    def _check_collections(self) -> None:
        self.stop = _listed("stop", [self.stop] if isinstance(self.stop, str) and self.stop else self.stop)
        for stop in self.stop:
            if not (isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH):
                raise InvalidRequestError.expected("stop", f"text of 1 to {MAX_STOP_LENGTH} characters", stop)
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings are matched on text, so they need detokenize=True.", "stop")
        stop_ids = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [integer("stop_token_ids", token, 0) for token in stop_ids]
        if self.logprob_token_ids is not None:
            listed = _listed("logprob_token_ids", self.logprob_token_ids)
            self.logprob_token_ids = list(dict.fromkeys(integer("logprob_token_ids", token, 0) for token in listed))
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise InvalidRequestError.expected("logit_bias", "a map from token ids to numbers", self.logit_bias)
            self.logit_bias = {
                _token_key(token): number("logit_bias", bias, -100, 100) for token, bias in self.logit_bias.items()
            }

    def _check_token_rules(self) -> None:
        if self.allowed_token_ids is not None:
            allowed: Any = self.allowed_token_ids
            if not isinstance(allowed, Collection) or isinstance(allowed, str | Mapping) or not len(allowed):
                raise InvalidRequestError.expected("allowed_token_ids", "a list of one or more token ids", allowed)
            self.allowed_token_ids = [integer("allowed_token_ids", token, 0) for token in allowed]
        if self.bad_words is not None:
            self.bad_words = _listed("bad_words", self.bad_words, MAX_BAD_WORDS)
            for word in self.bad_words:
                if not (isinstance(word, str) and 0 < len(word) <= MAX_BAD_WORD_LENGTH):
                    what = f"texts of 1 to {MAX_BAD_WORD_LENGTH} characters"
                    raise InvalidRequestError.expected("bad_words", what, word)

    def _check_structure(self) -> None:
        if self.guided_decoding is not None:
            if self.structured_outputs is not None:
                raise InvalidRequestError("Set structured_outputs or guided_decoding, not both.", "structured_outputs")
            self.structured_outputs, self.guided_decoding = self.guided_decoding, None
        if (wanted := self.structured_outputs) is not None:
            if not isinstance(wanted, StructuredOutputsParams):
                raise InvalidRequestError.expected("structured_outputs", "a StructuredOutputsParams", wanted)
            self.structured_outputs = replace(wanted)


KNOBS: dict[str, Knob] = {each.name: each.metadata["knob"] for each in fields(SamplingParams) if each.metadata}


@vllm_keywords.also_takes(vllm_keywords.BEAM_SEARCH)
@dataclass
class BeamSearchParams:
    """For `LLM.beam_search`. The names and their order are vLLM's."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    """0 or 1, which both leave the model's probabilities as they are."""
    length_penalty: float = 1.0
    """A beam's score is its logprob over its length to this power."""
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None

    def for_each_beam(self) -> SamplingParams:
        shared = {name: value for name, value in vars(self).items() if name not in ("beam_width", "length_penalty")}
        return SamplingParams(n=integer("beam_width", self.beam_width, 1, MAX_CHOICES), logprobs=0, **shared)


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral) or not least <= int(value) <= most:
        raise InvalidRequestError.expected(name, f"an integer {_span(least, most)}", value)
    return int(value)


def number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    # Written so that NaN, infinity and an integer too large for a float all fail.
    if isinstance(value, bool) or not isinstance(value, Real) or not (least <= value <= min(most, 1e300)):  # type: ignore[operator]
        raise InvalidRequestError.expected(name, f"a number {_span(least, most)}", value)
    return float(value)


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"


def _listed(name: str, value: Any, most: int = MAX_STOPS) -> list[Any]:
    if value is None or (isinstance(value, str) and not value):
        return []
    if not isinstance(value, list | tuple | set | frozenset) or len(value) > most:
        raise InvalidRequestError.expected(name, f"a list of at most {most} entries", value)
    return list(value)


def _token_key(key: Any) -> int:
    is_digits = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 19
    if is_digits or (isinstance(key, Integral) and not isinstance(key, bool) and int(key) >= 0):
        return int(key)
    raise InvalidRequestError.expected("logit_bias", "keyed by token ids", key)


def _schema(given: Any) -> dict[str, Any]:
    try:
        schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        text = json.dumps(json.loads(schema) if isinstance(schema, str) else schema, allow_nan=False)
    except Exception as error:
        raise _malformed("json", f"a JSON Schema ({str(error)[:200]})", given) from error
    if not text.startswith("{"):
        raise _malformed("json", "a JSON Schema, which is an object", given)
    _check_source("json", text)
    schema = json.loads(text)
    if depth_of(schema) > MAX_SCHEMA_DEPTH:
        raise _malformed("json", f"nested at most {MAX_SCHEMA_DEPTH} deep", given)
    return schema


def depth_of(value: Any) -> int:
    """How deeply JSON nests."""
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]
    return depth


def _check_source(name: str, text: Any) -> None:
    if not (isinstance(text, str) and 0 < len(text) <= MAX_GRAMMAR_LENGTH):
        raise _malformed(name, f"text of 1 to {MAX_GRAMMAR_LENGTH:,} characters", text)
    if re.search("[\ud800-\udfff]", text):
        raise _malformed(name, "free of lone surrogates", text)


def _malformed(name: str, what: str, value: Any) -> InvalidRequestError:
    return InvalidRequestError(
        f"structured_outputs.{name} must be {what}, and is {brief(value)}.", "structured_outputs"
    )
