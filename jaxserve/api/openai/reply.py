"""What chat and text completions have in common: sampling fields in, and the envelope and usage out."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from jaxserve.api.call import Call, Json
from jaxserve.api.context import Context
from jaxserve.api.errors import ApiError
from jaxserve.api.openai.schema import GenerationBody, SamplingFields
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput
from jaxserve.sampling_params import RequestOutputKind, SamplingParams


def sampling_params(
    context: Context, body: GenerationBody, *, usual_max_tokens: int | None, **own: Any
) -> SamplingParams:
    fields = {name: getattr(body, name) for name in SamplingFields.__struct_fields__}
    given = {name: value for name, value in fields.items() if value is not None}
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    defaults: Json = {"max_tokens": usual_max_tokens} | context.admission.sampling_defaults
    if body.use_beam_search:
        defaults = {"max_tokens": defaults["max_tokens"]}
    if given.get("min_tokens", 0) > (defaults["max_tokens"] or math.inf):
        defaults["max_tokens"] = usual_max_tokens
    fields = defaults | given | own
    if (cap := context.admission.output_cap) is not None:
        if fields.get("min_tokens", 0) > cap:
            raise InvalidRequestError.expected("min_tokens", f"at most this server's cap of {cap}", body.min_tokens)
        fields["max_tokens"] = cap if fields["max_tokens"] is None else min(fields["max_tokens"], cap)
    return SamplingParams(**fields, output_kind=kind)


def length_penalty_of(body: GenerationBody) -> float | None:
    """None unless the body asks for a beam search."""
    if body.length_penalty != 1 and not body.use_beam_search:
        raise InvalidRequestError("length_penalty ranks beams, so it needs use_beam_search.", "length_penalty")
    return body.length_penalty if body.use_beam_search else None


class OpenAIReply(ABC):
    """It keeps no part of the body that the answer does not need, since a call pays for all that it keeps."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    call: Call
    names_events = False

    def __init__(self, context: Context, body: GenerationBody) -> None:
        if body.best_of not in (None, body.n or 1):
            raise InvalidRequestError.expected("best_of", "equal to n, since choices are not ranked", body.best_of)
        options = body.stream_options
        if options and (options.include_usage or options.continuous_usage_stats) and not body.stream:
            raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
        self.id = f"{self.ID_PREFIX}-{context.request_id}"
        self.is_stream = body.stream
        self._envelope = {
            "id": self.id,
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": context.model_name(body.model),
        }
        self._returns_token_ids = body.return_token_ids
        self._names_tokens_by_id = body.return_tokens_as_token_ids
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._final_usage = bool(options and options.include_usage)
        self._num_cached_tokens = 0
        self._num_output_tokens = 0
        self._counted: set[int] = set()
        """The places of the requests whose cached tokens are in the usage."""

    @abstractmethod
    def _fields(self, place: int, news: CompletionOutput) -> Json | None:
        """A choice's own fields, for the whole reply or for a chunk. None if a chunk would say nothing."""

    def whole(self) -> Json:
        for place, request in enumerate(self.call.requests):
            self._count(place, request.progress)
        return {**self._envelope, "choices": self._every_choice(), "usage": self._usage()}

    def first_events(self) -> Iterable[Json]:
        return []

    def events(self, place: int, news: CompletionOutput) -> list[Json]:
        self._count(place, len(news.token_ids))
        choice = self.choice(place, news)
        return [self._chunk(choice)] if choice else []

    def last_events(self) -> list[Json]:
        return [{**self._envelope, "choices": [], "usage": self._usage()}] if self._final_usage else []

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.body]

    def choice(self, place: int, news: CompletionOutput) -> Json | None:
        fields = self._fields(place, news)
        if fields is None:
            return None
        fields["index"] = place * self.call.settings.params.n + news.index
        # A failure is told by an error event, and never as a finish.
        fields["finish_reason"] = None if news.finish_reason == "error" else news.finish_reason
        if news.finish_reason:
            fields["stop_reason"] = news.stop_reason
        if self._returns_token_ids:
            fields["token_ids"] = news.token_ids
        return fields

    def _every_choice(self) -> Iterator[Json | None]:
        for place, request in enumerate(self.call.requests):
            for news in request.news():
                yield self.choice(place, news)

    def _count(self, place: int, num_output_tokens: int) -> None:
        self._num_output_tokens += num_output_tokens
        if place not in self._counted:
            self._counted.add(place)
            self._num_cached_tokens += self.call.requests[place].num_cached_tokens or 0

    def _has_news(self, news: CompletionOutput) -> bool:
        has_logprobs = news.token_ids and self.call.settings.params.logprobs is not None
        return bool(news.text or news.finish_reason or has_logprobs or self._returns_token_ids)

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._running_usage or self._final_usage:
            chunk["usage"] = self._usage() if self._running_usage else None
        return chunk

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.call.num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self.call.num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
        }

    def _spell(self, token: int) -> tuple[str, bytes]:
        """A token's name and bytes. Part of a character is named by its bytes, so that no two such names clash."""
        tokenizer = self.call.requests[0].tokenizer
        data = tokenizer.token_bytes(token) if tokenizer else b""
        if not data or self._names_tokens_by_id:
            return f"token_id:{token}", data
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
