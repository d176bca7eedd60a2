"""What an HTTP call asks of the engine, and what a wire format must do to answer it.

A reader process makes both from the body. They hold plain data until they reach the front.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from jaxserve.api.errors import ApiError
from jaxserve.engine.admission.admission import Prompt, Settings
from jaxserve.engine.admission.pictures.cache import PlacedPicture
from jaxserve.engine.requests.request import Request
from jaxserve.outputs import CompletionOutput

type Json = dict[str, Any]
"""A value that is an iterator stands for a list, whose items are made only as they are written."""


@dataclass(kw_only=True)
class Call:
    name: str
    settings: Settings
    prompts: list[Prompt]
    choices_repeat_prompt: bool = False
    """Whether the reply gives each choice its prompt's text, ids or logprobs."""
    requests: list[Request] = field(default_factory=list)
    """One for each prompt that has been started."""

    @property
    def num_sequences(self) -> int:
        return len(self.prompts) * self.settings.params.n

    @property
    def pictures(self) -> list[PlacedPicture]:
        return [picture for prompt in self.prompts for picture in prompt.pictures]

    @cached_property
    def num_prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)


class Reply(Protocol):
    """One call's answer in a wire format. `place` is a request's index in `call.requests`."""

    call: Call
    is_stream: bool
    """If so, it is a StreamingReply."""

    def whole(self) -> Json: ...


class StreamingReply(Reply, Protocol):
    names_events: bool
    """Whether each event is sent under the name of its `type`. Otherwise a stream ends with [DONE]."""

    def first_events(self) -> Iterable[Json]: ...
    def events(self, place: int, news: CompletionOutput) -> Iterable[Json]: ...
    def last_events(self) -> Iterable[Json]: ...
    def failure_events(self, error: ApiError) -> Iterable[Json]: ...
