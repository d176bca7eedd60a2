"""What a format of tool calls must be able to do, and what a format of reasoning must."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import SPACE, Reading, Scanner
from jaxserve.text.tools import Tool, ToolUse

type Conversation = list[dict[str, Any]]
type Call = tuple[str, Any]
"""A function's name and its arguments."""


class CallFormat(ABC):
    openers: tuple[str, ...] = ()
    """What starts a call anywhere in an answer."""
    markers: tuple[str, ...] = ()
    """All that the parser must see, though it may be a special token."""
    stops: tuple[str, ...] = ()
    """Tokens that end a turn of calls."""
    tag: str | None = None
    """The opener that models also write while they reason, if there is one."""
    after_tag: tuple[str, ...] = ()
    """What shows that the tag opens a call, and is not just mentioned. If there is nothing, it always opens one."""

    def bare_starts(self, use: ToolUse) -> tuple[str, ...]:
        """What may begin a call with no opener, at the start of an answer."""
        return ()

    @abstractmethod
    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        """Read what follows an opener. If it opens no call, all that it read becomes content."""

    @abstractmethod
    def grammar(self, lark: Lark, use: ToolUse) -> str:
        """An expression for a turn of one or more calls."""

    @abstractmethod
    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        """An expression for any answer in which each call, once opened, is valid."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """Calls as the model would write them."""

    def mentions(self, lark: Lark, avoiding: Sequence[str]) -> list[str] | None:
        """Expressions for talk of calls within reasoning. None if no call can be made there."""
        if self.tag is None or not lark.is_token(self.tag):
            return None
        if not self.after_tag:
            return []
        return [
            f"{lark.marker(marker)} {lark.prose([*avoiding, self.tag], self.after_tag * (marker == self.tag))}?"
            for marker in filter(lark.is_token, self.markers)
        ]

    def _among_text(self, lark: Lark, use: ToolUse, after_openers: Sequence[str]) -> str:
        """A `free_grammar`, given an expression for the rest of a call after each of the openers."""
        call = lark.either(
            f"{lark.text_through(opener, self.openers)} {rest}"
            for opener, rest in zip(self.openers, after_openers, strict=True)
        )
        text = lark.prose(self.openers)
        return f"{call}* {text}?" if use.is_parallel else f"({call} | {text})?"

    def _read_json_call(self, text: Scanner, message: Message, name: str) -> Reading[bool]:
        """If a JSON object follows a function's name, make a call of the two."""
        yield from text.spaces()
        if not (name and (yield from text.peek("{"))):
            return False
        message.open_call(name)
        message.close_call(is_whole=(yield from text.json_text(message.add_arguments)))
        return True

    def describe(self, tool: Tool) -> dict[str, Any]:
        """A tool as this format's templates need it."""
        return tool.description

    def describe_in_message(self, tools: Iterable[Tool]) -> dict[str, Any]:
        """A message's fields, for a template that looks for the tools there."""
        return {"tools": list(map(self.describe, tools))}

    def adapt(self, conversation: Conversation) -> Conversation:
        """Earlier calls and their results as this format's templates need them."""
        return conversation

    def read_answer(self, text: Scanner, message: Message, use: ToolUse) -> Reading[None]:
        """Read text and calls to the end."""
        start = text.position
        yield from text.spaces()
        if not ((yield from text.peek(*self.bare_starts(use))) and (yield from self._read(text, message, use, None))):
            text.position = start
        while opener := (yield from text.until(self.openers, message.add_content, trim=SPACE)):
            start = text.position
            after = text.position = text.text.index(opener, start) + len(opener)
            if not (yield from self._read(text, message, use, opener)):
                message.add_content(text.text[start:after])
                text.position = after

    def _read(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[bool]:
        before = message.num_calls
        yield from self.read_calls(text, message, use, opener)
        yield from text.spaces()
        return message.num_calls > before


class Start(enum.Enum):
    """Where a prompt leaves the model."""

    BEFORE_REASONING = enum.auto()
    IN_REASONING = enum.auto()
    IN_ANSWER = enum.auto()


class Expected(NamedTuple):
    """Expressions for what a turn may hold beside reasoning. It has an answer or calls."""

    answer: str | None
    calls: str | None = None
    mentions: list[str] | None = None
    """As `CallFormat.mentions` gives them."""
    tag: str | None = None


class ReasoningFormat(ABC):
    markers: tuple[str, ...] = ()
    closer: str | None = None
    """What ends the reasoning."""

    @abstractmethod
    def start(self, prompt: str, continued: str | None) -> Start:
        """`continued` is the text of the final message, if the model is to go on with it."""

    @abstractmethod
    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        """Read a whole turn."""

    @abstractmethod
    def skip(self, text: Scanner, start: Start) -> Reading[None]:
        """Read up to where the answer begins."""

    @abstractmethod
    def turn_grammar(self, lark: Lark, start: Start, expected: Expected) -> str:
        """An expression for free reasoning, and then an answer or calls."""
