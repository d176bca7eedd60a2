"""The one gate between callers and the core, for HTTP and Python alike. JAX never raises on a bad index."""

import hashlib
import logging
import random
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from jaxserve.config.engine import EngineArgs
from jaxserve.config.generation import sampling_defaults
from jaxserve.engine.admission.decoding import check_beam_search, spell_bad_words
from jaxserve.engine.admission.grammars import GrammarChecker, UnusableSchemaError, vocabulary_of
from jaxserve.engine.admission.pictures.cache import PlacedPicture
from jaxserve.engine.admission.pictures.prompt import PicturePrompt, parts_with
from jaxserve.engine.admission.pictures.setup import set_up_pictures
from jaxserve.engine.admission.pictures.sources import given_pictures
from jaxserve.engine.admission.pooling_model import PoolingModel
from jaxserve.engine.admission.tasks import require_task
from jaxserve.engine.admission.truncation import longest_prompt, truncated
from jaxserve.engine.requests.request import Choice, Request
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import Adapter, CoreInfo, Grammar, Sampling, ThinkingBudget, pack_bias
from jaxserve.sampling_params import KNOBS, SamplingParams, integer
from jaxserve.text.content import PicturePart
from jaxserve.text.grammars.constraints import refusal, to_lark
from jaxserve.text.grammars.json_schemas import Schema
from jaxserve.text.output import PLAIN_TEXT, OutputRules
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.stops import StopStrings
from jaxserve.text.tokenizer import Tokenizer, well_formed

logger = logging.getLogger(__name__)

type PromptInput = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`.

The last two may add a `cache_salt`, pictures as `"multi_modal_data": {"image": [...]}`, and `mm_processor_kwargs`.
"""
_BESIDE_A_PROMPT = {"cache_salt", "multi_modal_data", "mm_processor_kwargs"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All of a request but its prompt, once it has been checked. The requests of one call share it."""

    params: SamplingParams
    """Without the bias and the constraints, which `sampling` holds in a smaller form."""
    sampling: Sampling
    """Its max_tokens may be more than a prompt leaves room for."""
    priority: int
    output_rules: OutputRules
    length_penalty: float | None = None
    """If set, the choices are found by a beam search."""

    @cached_property
    def stops(self) -> StopStrings | None:
        return StopStrings(map(well_formed, self.params.stop)) if self.params.stop else None


class Prompt(NamedTuple):
    """One that has been checked, and fits."""

    text: str | None
    token_ids: array[int]
    second_segment: int | None = None
    """This and the next are as in Sampling."""
    pooled_from: int = 0
    pictures: tuple[PlacedPicture, ...] = ()


class Admission:
    """Safe to call from any thread. Settings and prompts are plain data, so a copy in another process may make them."""

    def __init__(
        self,
        args: EngineArgs,
        files: ModelFiles,
        info: CoreInfo,
        tokenizer: Tokenizer | None,
        spellings: list[bytes],
    ) -> None:
        self._info, self._tokenizer = info, tokenizer
        self._is_by_arrival = args.scheduling_policy == "fcfs"
        self._logprobs_mode = args.logprobs_mode
        self.max_logprobs = min(args.max_logprobs, info.vocab_size)
        self._seeds = random.Random(args.seed)
        generation = files.read_json("generation_config.json")
        config = files.read_config(args.hf_overrides)
        sources = [args.hf_overrides or {}, generation, config, config.get("text_config") or {}]
        self.pooling = PoolingModel(args, files, config, info, tokenizer)
        self.picture_tokens, self.pictures = set_up_pictures(args, files, config, info, tokenizer)
        self._eos_ids = _eos_ids(sources, tokenizer, info.vocab_size)
        self.grammars: GrammarChecker | None = None
        if spellings and self._eos_ids:
            self.grammars = GrammarChecker(vocabulary_of(spellings, info.vocab_size, self._eos_ids))
        own_defaults = generation if args.generation_config == "auto" else {}
        self.sampling_defaults = sampling_defaults(own_defaults, args.override_generation_config or {})
        self.output_cap: int | None = (args.override_generation_config or {}).get("max_new_tokens")
        """The most tokens that a server gives a choice."""
        if self.sampling_defaults and "generate" in self.pooling.tasks:
            logger.info("Sampling defaults: %s", self.sampling_defaults)

    @property
    def eos_ids(self) -> frozenset[int]:
        return self._eos_ids

    def tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(f"{param} needs a tokenizer, and skip_tokenizer_init is set.", param)
        return self._tokenizer

    def check_schema(self, schema: Schema, *, is_strict: bool) -> None:
        """Raises, naming the field at fault, if no grammar can be made of it."""
        self._checker().check_schema(schema, is_strict=is_strict)

    def token_ids(self, name: str, values: Any) -> list[int]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise InvalidRequestError.expected(name, "text or a list of token ids", values)
        size = self._info.vocab_size
        return [v if type(v) is int and 0 <= v < size else integer(name, v, 0, size - 1) for v in values]

    def admit(
        self, prompt: PromptInput | TextPrompt, params: SamplingParams, request_id: str, priority: int = 0, **more: Any
    ) -> Request:
        """All three steps, for a request that shares nothing. `more` is for `settings`."""
        if isinstance(prompt, Mapping):
            more["cache_salt"] = prompt.get("cache_salt")
        settings = self.settings(params, priority, **more)
        text, given = _unwrap(prompt)
        pictures = given.pictures if isinstance(given, TextPrompt) else ()
        processor_settings = None
        if isinstance(prompt, Mapping):
            pictures += given_pictures(prompt.get("multi_modal_data"))
            processor_settings = prompt.get("mm_processor_kwargs")
        self.check_picture_settings(processor_settings)
        if pictures:
            checked = self._prompt_with_pictures(given, settings, text, pictures, processor_settings)
        else:
            checked = self.prompt(given, settings, text=text)
        return self.request(request_id, checked, settings, self.next_seed() if params.seed is None else params.seed)

    def check_picture_settings(self, settings: Any) -> None:
        """A request's mm_processor_kwargs."""
        if self.pictures:
            self.pictures.family_for(settings)
        elif settings:
            problem = f"mm_processor_kwargs is for pictures, and {self.picture_tokens.why_none}. Leave it out."
            raise InvalidRequestError(problem, "mm_processor_kwargs", code="unsupported_parameter")

    def _prompt_with_pictures(
        self, given: Any, settings: Settings, text: str | None, parts: tuple[PicturePart, ...], processor_settings: Any
    ) -> Prompt:
        """For a Python caller. The server has a reader do this."""
        self.picture_tokens.require(parts[0])
        assert self.pictures
        given = given if isinstance(given, TextPrompt) else self.token_ids("prompt", given)
        cached = self.pictures.cache.snapshot()
        supplies = self.pictures.supplies_for(parts, cached)
        checked = self.prompt(self.pictures.write_in(given, parts, supplies, processor_settings), settings, text=text)
        self.pictures.cache.exchange(checked.pictures, cached)
        return checked

    def next_seed(self) -> int:
        """For a request that brings none."""
        return self._seeds.getrandbits(64)

    def settings(
        self,
        params: SamplingParams,
        priority: int = 0,
        *,
        lark: str | None = None,
        output_rules: OutputRules = PLAIN_TEXT,
        thinking_budget: ThinkingBudget | None = None,
        adapter: Adapter | None = None,
        cache_salt: str | None = None,
        embeds: bool = False,
        length_penalty: float | None = None,
    ) -> Settings:
        """Compiling a grammar can take seconds. `lark` is a chat's, which has any constraint of `params` within it."""
        if not embeds:
            require_task("generate", self.pooling.tasks)
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError.expected("sampling_params", "a SamplingParams", params)
        # This checks it again, since fields may have been set, and takes it out of the caller's hands.
        params = replace(params)
        priority = integer("priority", priority, -(2**63), 2**63 - 1)
        if priority and self._is_by_arrival:
            problem = "The scheduling policy is fcfs, so requests run in order of arrival. Leave priority out."
            raise InvalidRequestError(problem, "priority", code="unsupported_parameter")
        if params.logprob_token_ids:
            if len(params.logprob_token_ids) > self.max_logprobs:
                what = f"at most {self.max_logprobs} token ids, as max_logprobs says"
                raise InvalidRequestError.expected("logprob_token_ids", what, params.logprob_token_ids)
            params.logprobs = len(params.logprob_token_ids)
        for name in "logprobs", "prompt_logprobs":
            if getattr(params, name) is not None:
                integer(name, getattr(params, name), 0, self.max_logprobs)
        if params.stop:
            self.tokenizer("stop")
        if length_penalty is not None:
            length_penalty = check_beam_search(params, length_penalty, self.max_logprobs)
        scope = _cache_scope(adapter, cache_salt)
        sampling = self._sampling(params, self._grammar(params, lark, thinking_budget))
        params.logit_bias = params.structured_outputs = params.allowed_token_ids = params.bad_words = None
        sampling = structs.replace(sampling, adapter=adapter, cache_scope=scope, embeds=embeds)
        return Settings(
            params=params,
            sampling=sampling,
            priority=priority,
            output_rules=output_rules,
            length_penalty=length_penalty,
        )

    def prompt(
        self,
        given: TextPrompt | PicturePrompt | Any,
        settings: Settings,
        *,
        text: str | None = None,
        keeps_end: bool = True,
    ) -> Prompt:
        """`given` is text or token ids. `text` is kept beside the tokens, unless they are cut."""
        params, context = settings.params, self._info.max_model_len
        keep = params.truncate_prompt_tokens
        if keep == -1:
            keep = longest_prompt(context, params.max_tokens)
        is_cut_to_fit = keep is not None and keep <= context
        param = "prompt"
        shown = given if isinstance(given, PicturePrompt) else None
        if isinstance(given, TextPrompt | PicturePrompt):
            param, written = given.param, given
            wanted = min(keep or context, context)
            given, is_whole = written.encode_enough(self.tokenizer(param), wanted, from_end=keeps_end)
            if not (is_whole or is_cut_to_fit):
                raise self._too_long(f"{len(written.text):,} characters", param)
        if isinstance(given, list) and len(given) > context and not is_cut_to_fit:
            in_pictures = f", {shown.num_placeholders:,} of them for its pictures," if shown else ""
            raise self._too_long(f"{len(given):,} tokens{in_pictures}", param)
        token_ids = self.token_ids(param, given)
        if keep is not None and len(token_ids) > keep:
            frame = self._tokenizer.frame if self._tokenizer else ([], [])
            extents = shown.extents(token_ids, self.tokenizer(param)) if shown else ()
            text, token_ids = None, truncated(token_ids, keep, frame, keeps_end=keeps_end, pictures=extents)
        if not token_ids:
            raise InvalidRequestError(f"{param} comes to no tokens, and the model needs at least one.", param)
        room = context - len(token_ids)
        if room < (params.max_tokens != 0):
            raise self._too_long(f"{len(token_ids):,} tokens", param)
        if params.min_tokens > room:
            what = f"at most the {room} that fit the context"
            raise InvalidRequestError.expected("min_tokens", what, params.min_tokens)
        pictures = shown.decode(token_ids, settings.sampling.cache_scope) if shown else ()
        return Prompt(text, array("i", token_ids), pictures=pictures)

    def max_tokens(self, prompt: Prompt, settings: Settings) -> int:
        return min(settings.sampling.max_tokens, self._info.max_model_len - len(prompt.token_ids))

    def request(self, request_id: str, prompt: Prompt, settings: Settings, seed: int) -> Request:
        token_ids = list(map(self._every_id.__getitem__, prompt.token_ids))
        tokenizer = self._tokenizer if settings.params.detokenize else None
        return Request(
            id=request_id,
            prompt=prompt.text,
            parts=parts_with(token_ids, prompt.pictures),
            prompt_token_ids=token_ids,
            params=settings.params,
            sampling=structs.replace(
                settings.sampling,
                max_tokens=self.max_tokens(prompt, settings),
                second_segment=prompt.second_segment,
                pooled_from=prompt.pooled_from,
            ),
            priority=settings.priority,
            choices=[_choice(index, seed, settings, token_ids, tokenizer) for index in range(settings.params.n)],
            tokenizer=tokenizer,
            length_penalty=settings.length_penalty,
        )

    @cached_property
    def _every_id(self) -> list[int]:
        """Prompts share these objects, which makes their lists a quarter of the size."""
        return list(range(self._info.vocab_size))

    def _too_long(self, size: str, param: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This prompt has {size} and the model's maximum context length is {self._info.max_model_len:,} tokens, "
            "output included. Shorten it, or pass truncate_prompt_tokens.",
            param,
            code="context_length_exceeded",
        )

    def _checker(self) -> GrammarChecker:
        self.tokenizer("structured_outputs")
        if not self.grammars:
            raise refusal("Structured output needs an end-of-sequence token, and this model names none.")
        return self.grammars

    def _grammar(self, params: SamplingParams, lark: str | None, budget: ThinkingBudget | None) -> Grammar | None:
        wanted = params.structured_outputs
        if lark is None and wanted:
            lark = to_lark(wanted)
        if lark is None:
            return None
        try:
            self._checker().check(lark)
        except UnusableSchemaError:
            if wanted and wanted.json is not None:
                self.check_schema(wanted.json, is_strict=wanted.disable_fallback)
            raise
        ignored = self._eos_ids.difference(params.stop_token_ids or ()) if params.ignore_eos else frozenset()
        return Grammar(lark=lark, last_resort_ids=ignored, thinking_budget=budget)

    def _sampling(self, params: SamplingParams, grammar: Grammar | None) -> Sampling:
        context, bias = self._info.max_model_len, params.logit_bias or {}
        self.token_ids("logit_bias", list(bias))
        stop_ids = frozenset(self.token_ids("stop_token_ids", params.stop_token_ids))
        stop_ids |= frozenset() if params.ignore_eos and not grammar else self._eos_ids
        if params.min_tokens and len(stop_ids) == self._info.vocab_size:
            raise InvalidRequestError("Every token is a stop token, so min_tokens cannot be met.", "stop_token_ids")
        knobs = {name: getattr(params, name) for name in KNOBS}
        allowed_ids = set(self.token_ids("allowed_token_ids", params.allowed_token_ids or []))
        bad_words = []
        if params.bad_words:
            bad_words = spell_bad_words(params.bad_words, self.tokenizer("bad_words"), self._info.vocab_size)
        if allowed_ids and allowed_ids <= {tokens[0] for tokens in bad_words if len(tokens) == 1}:
            raise InvalidRequestError("bad_words forbid every one of allowed_token_ids.", "bad_words")
        return Sampling(
            max_tokens=context if params.max_tokens is None else min(params.max_tokens, context),
            knobs={name: value for name, value in knobs.items() if value != KNOBS[name].neutral},
            top_k=params.top_k if 0 < params.top_k < self._info.vocab_size else 0,
            logit_bias=pack_bias(bias),
            min_tokens=params.min_tokens,
            stop_ids=stop_ids,
            logprobs=params.logprobs,
            logprob_token_ids=self.token_ids("logprob_token_ids", params.logprob_token_ids or []),
            logprobs_mode=self._logprobs_mode,
            grammar=grammar,
            allowed_ids=array("i", sorted(allowed_ids)).tobytes(),
            bad_words=bad_words,
        )


def _unwrap(prompt: Any) -> tuple[str | None, Any]:
    """A prompt's text, if it has any, and the TextPrompt or token ids to run."""
    if isinstance(prompt, Mapping):
        if not (keys := prompt.keys() - _BESIDE_A_PROMPT) or not keys <= {"prompt", "prompt_token_ids"}:
            raise InvalidRequestError.expected("prompt", "keyed by 'prompt' or 'prompt_token_ids'", list(prompt))
        text = prompt.get("prompt")
        if "prompt_token_ids" in prompt:
            return text if isinstance(text, str) else None, prompt["prompt_token_ids"]
        prompt = text
    if isinstance(prompt, str):
        prompt = TextPrompt(source=prompt)
    return prompt.text if isinstance(prompt, TextPrompt) else None, prompt


def _choice(index: int, seed: int, settings: Settings, prompt: list[int], tokenizer: Tokenizer | None) -> Choice:
    params, rules = settings.params, settings.output_rules
    noise_key = int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8])
    choice = Choice(index=index, noise_key=noise_key, detokenizer=None, stops=None)
    if tokenizer:
        choice.detokenizer = rules.detokenizer(tokenizer, prompt, skip_special_tokens=params.skip_special_tokens)
    if settings.stops:
        choice.stops = rules.stop_matcher(settings.stops, include_stop=params.include_stop_str_in_output)
    return choice


def _eos_ids(configs: list[dict[str, Any]], tokenizer: Tokenizer | None, vocab_size: int) -> frozenset[int]:
    given: Any = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), [])
    ids = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"The model's eos_token_id must be a token id or a list of them, and is {brief(given)}.")
    if tokenizer and tokenizer.eos_token_id is not None:
        ids = [*ids, tokenizer.eos_token_id]
    return frozenset(token for token in ids if 0 <= token < vocab_size)


def _cache_scope(adapter: Adapter | None, salt: Any) -> bytes:
    if salt is not None and not isinstance(salt, str):
        raise InvalidRequestError.expected("cache_salt", "text", salt)
    return hashlib.sha256(ascii((adapter and adapter.stamp, salt or "")).encode()).digest() if adapter or salt else b""
