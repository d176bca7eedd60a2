"""An assistant's message, as a parser writes it and a caller takes it away in parts."""

import json
from dataclasses import dataclass, field
from typing import Any

from jaxserve.text.tokenizer import well_formed


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(slots=True, kw_only=True)
class CallDelta:
    index: int
    name: str | None = None
    """Only in a call's first delta."""
    arguments: str = ""


@dataclass(slots=True, kw_only=True)
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: list[CallDelta] = field(default_factory=list)
    """At most one for each call."""


class Message:
    __slots__ = ("_delta", "has_broken_call", "num_calls")

    def __init__(self) -> None:
        self._delta, self.num_calls, self.has_broken_call = Delta(), 0, False

    def add_content(self, text: str) -> None:
        self._delta.content += text

    def add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def open_call(self, name: str) -> None:
        self._delta.calls.append(CallDelta(index=self.num_calls, name=name))
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        if not self._delta.calls:
            self._delta.calls.append(CallDelta(index=self.num_calls - 1))
        self._delta.calls[-1].arguments += well_formed(text)  # Decoded JSON may hold half an emoji.

    def close_call(self, *, is_whole: bool) -> None:
        self.has_broken_call |= not is_whole

    def take(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta
