"""What chat and text completions have in common: sampling fields in, and the envelope and usage out."""

import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from jaxserve.api import request_id
from jaxserve.api.errors import ApiError
from jaxserve.api.openai.constraints import read_constraint
from jaxserve.api.openai.schema import GenerationBody, SamplingFields
from jaxserve.api.service import Service
from jaxserve.engine.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, RequestOutput
from jaxserve.sampling_params import RequestOutputKind, SamplingParams

type Json = dict[str, Any]


class OpenAIReply(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    requests: list[Request]
    names_events = False

    def __init__(self, service: Service, body: GenerationBody) -> None:
        if body.best_of not in (None, body.n or 1):
            raise InvalidRequestError.expected("best_of", "equal to n, since choices are not ranked", body.best_of)
        options = body.stream_options
        if options and (options.include_usage or options.continuous_usage_stats) and not body.stream:
            raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
        self.id, self.is_stream = f"{self.ID_PREFIX}-{request_id.current()}", body.stream
        self._engine_id = f"{self.id}-{uuid.uuid4().hex[:12]}"  # A client may use one X-Request-Id for many calls.
        self._admission, self._options = service.front.admission, body
        admission_options = service.admission_options(body.model, body.priority, body.cache_salt)
        self._admit_prompt: Callable[..., Request] = partial(self._admission.admit, **admission_options)
        self._envelope = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._final_usage = bool(options and options.include_usage)
        self._num_output_tokens = 0
        self._constraint_field, self._constraint = read_constraint(body)

    @abstractmethod
    def _choice(self, place: int, output: RequestOutput, choice: CompletionOutput) -> Json | None:
        """A choice's own fields, for the whole reply or for a chunk. None if a chunk would say nothing."""

    def whole(self, outputs: list[RequestOutput]) -> Json:
        choices = [choice for place, output in enumerate(outputs) for choice in self.choices(place, output)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def first_events(self) -> list[Json]:
        return []

    def events(self, place: int, output: RequestOutput) -> list[Json]:
        return [self._chunk(choice) for choice in self.choices(place, output)]

    def last_events(self) -> list[Json]:
        return [{**self._envelope, "choices": [], "usage": self._usage()}] if self._final_usage else []

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.body]

    def _sampling_params(self, *, usual_max_tokens: int | None, **own: Any) -> SamplingParams:
        given = {
            name: value
            for name in SamplingFields.__struct_fields__
            if (value := getattr(self._options, name)) is not None
        }
        if self._constraint:
            given["structured_outputs"] = self._constraint
        kind = RequestOutputKind.DELTA if self.is_stream else RequestOutputKind.FINAL_ONLY
        defaults: Json = {"max_tokens": usual_max_tokens} | self._admission.sampling_defaults
        if given.get("min_tokens", 0) > (defaults["max_tokens"] or math.inf):
            defaults["max_tokens"] = usual_max_tokens
        return SamplingParams(**defaults | given | own, output_kind=kind)

    def choices(self, place: int, output: RequestOutput) -> list[Json]:
        choices = []
        for choice in output.outputs:
            self._num_output_tokens += len(choice.token_ids)
            if (fields := self._choice(place, output, choice)) is None:
                continue
            fields["index"] = place * (self._options.n or 1) + choice.index
            # A failure is told by an error event, and never as a finish.
            fields["finish_reason"] = None if choice.finish_reason == "error" else choice.finish_reason
            if choice.finish_reason:
                fields["stop_reason"] = choice.stop_reason
            if self._options.return_token_ids:
                fields["token_ids"] = choice.token_ids
            choices.append(fields)
        return choices

    def _has_news(self, choice: CompletionOutput) -> bool:
        return bool(choice.text or choice.finish_reason or choice.logprobs or self._options.return_token_ids)

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._running_usage or self._final_usage:
            chunk["usage"] = self._usage() if self._running_usage else None
        return chunk

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt_token_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": prompt + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens or 0 for r in self.requests)},
        }

    def _spell(self, token: int) -> tuple[str, bytes]:
        """A token's name and bytes. Part of a character is named by its bytes, so that no two such names clash."""
        tokenizer = self.requests[0].tokenizer
        data = tokenizer.token_bytes(token) if tokenizer else b""
        if not data or self._options.return_tokens_as_token_ids:
            return f"token_id:{token}", data
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
