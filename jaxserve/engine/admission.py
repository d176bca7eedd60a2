"""The one gate between callers and the core, for HTTP and Python alike. JAX never raises on a bad index."""

import hashlib
import logging
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from jaxserve.config.engine import SAMPLING_DEFAULTS, EngineArgs
from jaxserve.engine.embeddings import why_not_embed
from jaxserve.engine.grammars import GrammarChecker
from jaxserve.engine.request import Choice, Request
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.messages import Adapter, CoreInfo, Grammar, Sampling
from jaxserve.model_files import ModelFiles
from jaxserve.sampling_params import RequestOutputKind, SamplingParams, integer
from jaxserve.text.chat import ChatTemplate
from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.grammar import refusal, to_lark
from jaxserve.text.stops import StopMatcher
from jaxserve.text.tokenizer import Tokenizer, well_formed

logger = logging.getLogger(__name__)

type PromptInput = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`. The last two may add a `cache_salt`."""
type Frame = Callable[[str | None], str | None]
"""Given a request's constraint as a Lark grammar with a `start` rule, if it has one, returns the grammar to enforce.

It may name special tokens as `<[id]>`.
"""


@dataclass(frozen=True, kw_only=True)
class TextPrompt:
    """Text with the details that a plain string leaves at their defaults."""

    text: str
    add_special_tokens: bool = True
    param: str = "prompt"
    """The field to name in an error."""


class Admission:
    """Safe to call from any thread."""

    def __init__(
        self,
        args: EngineArgs,
        files: ModelFiles,
        info: CoreInfo,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        spellings: list[bytes],
    ) -> None:
        self._info, self._tokenizer, self._template = info, tokenizer, template
        self.max_logprobs = min(args.max_logprobs, info.vocab_size)
        self._seeds = random.Random(args.seed)
        generation = files.read_json("generation_config.json")
        config = files.read_config(args.hf_overrides)
        sources = [args.hf_overrides or {}, generation, config, config.get("text_config") or {}]
        self._why_not_embed = why_not_embed(files, config)
        self._eos_ids = _eos_ids(sources, tokenizer, info.vocab_size)
        self.grammars = (
            GrammarChecker(spellings, info.vocab_size, self._eos_ids) if spellings and self._eos_ids else None
        )
        self.sampling_defaults = _sampling_defaults(generation) if args.generation_config == "auto" else {}
        self.sampling_defaults |= args.override_generation_config or {}

    @property
    def eos_ids(self) -> frozenset[int]:
        return self._eos_ids

    def tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidRequestError(f"{param} needs a tokenizer, and skip_tokenizer_init is set.", param)
        return self._tokenizer

    def render_chat(
        self, messages: Any, *, template: ChatTemplate | None = None, add_special_tokens: bool = False, **options: Any
    ) -> TextPrompt:
        self.tokenizer("messages")
        if (template := template or self._template) is None:
            problem = "This model has no chat template. Send a plain prompt, or start the engine with chat_template."
            raise InvalidRequestError(problem, "messages")
        return TextPrompt(
            text=template.render(messages, **options), add_special_tokens=add_special_tokens, param="messages"
        )

    def token_ids(self, name: str, values: Any) -> list[int]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise InvalidRequestError.expected(name, "text or a list of token ids", values)
        size = self._info.vocab_size
        return [v if type(v) is int and 0 <= v < size else integer(name, v, 0, size - 1) for v in values]

    def embedding_params(self, dimensions: int | None, truncate_prompt_tokens: int | None) -> SamplingParams:
        """What to admit a prompt with, along with `embeds`."""
        if self._why_not_embed:
            raise InvalidRequestError(self._why_not_embed, "model")
        if dimensions is not None:
            integer("dimensions", dimensions, 1, self._info.hidden_size)
        return SamplingParams(
            max_tokens=0,
            detokenize=False,
            truncate_prompt_tokens=truncate_prompt_tokens,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def admit(
        self,
        prompt: PromptInput | TextPrompt,
        params: SamplingParams,
        request_id: str,
        priority: int = 0,
        *,
        frame: Frame | None = None,
        adapter: Adapter | None = None,
        cache_salt: str | None = None,
        embeds: bool = False,
    ) -> Request:
        """Compiling a grammar can take seconds, so keep a request that has one off the event loop."""
        if not (embeds or self._info.has_head):
            raise InvalidRequestError("This checkpoint has no output head, so it can only make embeddings.", "model")
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError.expected("sampling_params", "a SamplingParams", params)
        params = replace(
            params
        )  # Checks it again, since fields may have been set, and takes it out of the caller's hands.
        priority = integer("priority", priority, -(2**63), 2**63 - 1)
        for name in "logprobs", "prompt_logprobs":
            if getattr(params, name) is not None:
                integer(name, getattr(params, name), 0, self.max_logprobs)
        if params.stop:
            self.tokenizer("stop")
        text, token_ids = self._read_prompt(prompt, params)
        scope = _cache_scope(adapter, prompt.get("cache_salt") if isinstance(prompt, Mapping) else cache_salt)
        sampling = self._sampling(params, len(token_ids), self._grammar(params, frame))
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        tokenizer = self._tokenizer if params.detokenize else None
        return Request(
            id=request_id,
            prompt=text,
            prompt_token_ids=token_ids,
            params=params,
            sampling=structs.replace(sampling, adapter=adapter, cache_scope=scope, embeds=embeds),
            priority=priority,
            choices=[_choice(index, seed, params, token_ids, tokenizer) for index in range(params.n)],
            tokenizer=tokenizer,
        )

    def _read_prompt(self, prompt: Any, params: SamplingParams) -> tuple[str | None, list[int]]:
        context, keep = self._info.max_model_len, params.truncate_prompt_tokens
        text, given = _unwrap(prompt)
        if isinstance(given, TextPrompt):
            param, tokenizer = given.param, self.tokenizer(given.param)
            if keep is None and len(given.text) > context * tokenizer.longest_token:
                raise self._too_long(f"{len(given.text):,} characters", param)
            given = tokenizer.encode(given.text, add_special_tokens=given.add_special_tokens)
        else:
            param = "prompt"
        if keep is None and isinstance(given, list) and len(given) > context:
            raise self._too_long(f"{len(given):,} tokens", param)
        token_ids = self.token_ids(param, given)
        if keep == -1:
            keep = max(context - (1 if params.max_tokens is None else params.max_tokens), 1)
        if keep is not None and len(token_ids) > keep:
            text, token_ids = None, token_ids[-keep:]
        if not token_ids:
            raise InvalidRequestError(f"{param} comes to no tokens, and the model needs at least one.", param)
        if len(token_ids) + (params.max_tokens != 0) > context:
            raise self._too_long(f"{len(token_ids):,} tokens", param)
        return text, token_ids

    def _too_long(self, size: str, param: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"This prompt has {size} and the model's maximum context length is {self._info.max_model_len:,} tokens, "
            "output included. Shorten it, or pass truncate_prompt_tokens.",
            param,
            code="context_length_exceeded",
        )

    def _grammar(self, params: SamplingParams, frame: Frame | None) -> Grammar | None:
        lark = to_lark(params.structured_outputs) if params.structured_outputs else None
        if (lark := frame(lark) if frame else lark) is None:
            return None
        self.tokenizer("structured_outputs")
        if not self.grammars:
            raise refusal("Structured output needs an end-of-sequence token, and this model names none.")
        self.grammars.check(lark)
        ignored = self._eos_ids.difference(params.stop_token_ids or ()) if params.ignore_eos else frozenset()
        return Grammar(lark=lark, last_resort_ids=ignored)

    def _sampling(self, params: SamplingParams, prompt_length: int, grammar: Grammar | None) -> Sampling:
        room = self._info.max_model_len - prompt_length
        if params.min_tokens > room:
            raise InvalidRequestError.expected(
                "min_tokens", f"at most the {room} that fit the context", params.min_tokens
            )
        self.token_ids("logit_bias", list(params.logit_bias or ()))
        stop_ids = frozenset(self.token_ids("stop_token_ids", params.stop_token_ids))
        stop_ids |= frozenset() if params.ignore_eos and not grammar else self._eos_ids
        if params.min_tokens and len(stop_ids) == self._info.vocab_size:
            raise InvalidRequestError("Every token is a stop token, so min_tokens cannot be met.", "stop_token_ids")
        return Sampling(
            max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._info.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias or {},
            min_tokens=params.min_tokens,
            stop_ids=stop_ids,
            logprobs=params.logprobs,
            grammar=grammar,
        )


def _unwrap(prompt: Any) -> tuple[str | None, Any]:
    """A prompt's text, if it has any, and the TextPrompt or token ids to run."""
    if isinstance(prompt, Mapping):
        if not (keys := prompt.keys() - {"cache_salt"}) or not keys <= {"prompt", "prompt_token_ids"}:
            raise InvalidRequestError.expected("prompt", "keyed by 'prompt' or 'prompt_token_ids'", list(prompt))
        text = prompt.get("prompt")
        if "prompt_token_ids" in prompt:
            return text if isinstance(text, str) else None, prompt["prompt_token_ids"]
        prompt = text
    if isinstance(prompt, str):
        prompt = TextPrompt(text=prompt)
    return prompt.text if isinstance(prompt, TextPrompt) else None, prompt


def _choice(index: int, seed: int, params: SamplingParams, prompt: list[int], tokenizer: Tokenizer | None) -> Choice:
    stops = [well_formed(stop) for stop in params.stop or ()]
    return Choice(
        index=index,
        noise_key=int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]),
        detokenizer=Detokenizer(tokenizer, prompt, skip_special_tokens=params.skip_special_tokens)
        if tokenizer
        else None,
        stops=StopMatcher(stops, include_stop=params.include_stop_str_in_output) if stops else None,
    )


def _eos_ids(configs: list[dict[str, Any]], tokenizer: Tokenizer | None, vocab_size: int) -> frozenset[int]:
    given: Any = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), [])
    ids = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(f"The model's eos_token_id must be a token id or a list of them, and is {brief(given)}.")
    if tokenizer and tokenizer.eos_token_id is not None:
        ids = [*ids, tokenizer.eos_token_id]
    return frozenset(token for token in ids if 0 <= token < vocab_size)


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise StartupError(f"In generation_config.json, {error} Pass generation_config='vllm' to ignore it.") from error
    if defaults:
        logger.info("Sampling defaults from generation_config.json: %s", defaults)
    return defaults


def _cache_scope(adapter: Adapter | None, salt: Any) -> bytes:
    if salt is not None and not isinstance(salt, str):
        raise InvalidRequestError.expected("cache_salt", "text", salt)
    return hashlib.sha256(ascii((adapter and adapter.stamp, salt or "")).encode()).digest() if adapter or salt else b""
