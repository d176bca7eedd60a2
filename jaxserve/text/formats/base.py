"""What a format of tool calls must be able to do, and what a format of reasoning must."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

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
    def write(self, calls: list[Call]) -> str:
        """Calls as the model would write them."""

    def after_prose(self, lark: Lark) -> str | None:
        """What stands between free text and the calls that `grammar` allows. None if they cannot follow text."""
        return ""

    def describe(self, tool: Tool) -> dict[str, Any]:
        """A tool as this format's templates need it."""
        return tool.description

    def describe_in_message(self, tools: Iterable[Tool]) -> Any:
        """The tools, for a template that looks for them in a message's `tools`."""
        return list(map(self.describe, tools))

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


class ReasoningFormat(ABC):
    markers: tuple[str, ...] = ()

    @abstractmethod
    def start(self, prompt: str, continued: str | None) -> Start:
        """`continued` is the text of the final message, if the model is to go on with it."""

    @abstractmethod
    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        """Read a whole turn."""

    @abstractmethod
    def turn_grammar(self, lark: Lark, start: Start, answer: str | None, calls: str | None) -> str:
        """An expression for free reasoning, and then one of the two."""
