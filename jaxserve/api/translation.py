"""What /v1/responses and /v1/messages share: each becomes a chat, whose reply comes back as a row of blocks."""

import base64
import json
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxserve.api.call import Json
from jaxserve.api.context import Context
from jaxserve.api.openai.chat import ChatReply
from jaxserve.api.openai.schema import ChatBody, TuningFields
from jaxserve.engine.requests.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput

_SEAL = "jaxserve.1."


class SharedFields(TuningFields, kw_only=True):
    """Those that a chat takes under the same names."""

    model: str | None = None
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    thinking_token_budget: int | None = None

    def as_chat(self, **own: Any) -> ChatBody:
        return ChatBody(**{name: getattr(self, name) for name in SharedFields.__struct_fields__} | own)


def add_message(conversation: list[Json], role: str, **fields: Any) -> None:
    """Each field gathers in a list. Templates expect one message a turn, so messages of one role in a row are one."""
    if not conversation or conversation[-1]["role"] != role:
        conversation.append({"role": role})
    message = conversation[-1]
    for name, value in fields.items():
        message.setdefault(name, []).append(value)


def joined(conversation: list[Json]) -> list[Json]:
    """The messages that `add_message` gathered. Content may stay a list, which a chat takes as parts."""
    return [m | {"reasoning": "\n".join(m["reasoning"])} if "reasoning" in m else m for m in conversation]


def announce(function: Json) -> str:
    """What the model reads of a tool that a search has found."""
    known = {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}
    return f"You can now call this function: {json.dumps(known, ensure_ascii=False)}"


def seal(reasoning: str) -> str:
    """For the opaque field that a client sends back in place of the text. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(given: Any) -> str | None:
    """None for what another service wrote."""
    if isinstance(given, str) and given.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(given.removeprefix(_SEAL)).decode()
    return None


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Make an error name the field that the client sent. `names` maps patterns of a chat's fields to those."""
    try:
        yield
    except InvalidRequestError as error:
        theirs = ours = error.param or ""
        for pattern, name in names.items():
            theirs = re.sub(f"^{pattern}", name, theirs)
        if theirs == ours:
            raise
        problem = re.sub(rf"(^|(?<=Leave )){re.escape(ours)}", theirs, str(error))
        raise InvalidRequestError(problem, theirs, code=error.code) from error


@dataclass(kw_only=True)
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    name: str | None = None
    """The function that a call is to."""
    text: str = ""
    """For a call, its arguments."""


class BlockReply(ABC):
    """One block is open at a time. A whole reply is built as a stream is, and its events are dropped."""

    names_events = True

    def __init__(self, context: Context, body: ChatBody) -> None:
        self._chat = ChatReply(context, body)
        self.call = self._chat.call
        self.is_stream = body.stream
        self._model = context.model_name(body.model)
        self._blocks: list[Block] = []
        self._finish_reason: str | None = None

    @property
    def _request(self) -> Request:
        return self.call.requests[0]

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grew(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _summary(self) -> Json:
        """The reply so far."""

    def whole(self) -> Json:
        for news in self._request.news():
            self.events(0, news)
        return self._summary()

    def events(self, place: int, news: CompletionOutput) -> list[Json]:
        choice = self._chat.choice(place, news)
        if choice is None:
            return []
        events = []
        said = choice["delta" if self.is_stream else "message"]
        calls = [call["function"] for call in said.get("tool_calls", ())]
        if calls and "name" not in calls[0]:  # The rest of the open call comes before anything new.
            events += self._extend(calls.pop(0)["arguments"])
        if reasoning := said.get("reasoning"):
            events += self._write("reasoning", reasoning)
        if content := said.get("content"):
            events += self._write("text", content)
        for call in calls:
            events += self._write("call", call["arguments"], call["name"])
        if choice["finish_reason"]:
            events += [] if self._blocks else self._write("text", "")
            self._finish_reason = choice["finish_reason"]
            events += self._closed(self._blocks[-1])
        return events

    def _write(self, kind: Literal["reasoning", "text", "call"], text: str, name: str | None = None) -> list[Json]:
        events = []
        if name is not None or not self._blocks or self._blocks[-1].kind != kind:
            events += self._closed(self._blocks[-1]) if self._blocks else []
            self._blocks.append(Block(kind=kind, index=len(self._blocks), name=name))
            events += self._opened(self._blocks[-1])
        return events + self._extend(text)

    def _extend(self, text: str) -> list[Json]:
        self._blocks[-1].text += text
        return self._grew(self._blocks[-1], text) if text else []
