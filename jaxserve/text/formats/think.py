"""Reasoning between two tags at the start of a turn, and models that do not reason at all."""

from jaxserve.text.formats.base import CallFormat, ReasoningFormat, Start
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import ToolUse


class NoReasoning(ReasoningFormat):
    def start(self, prompt: str, continued: str | None) -> Start:
        return Start.IN_ANSWER

    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        yield from calls.read_answer(text, message, use) if use else text.rest(message.add_content)

    def turn_grammar(self, lark: Lark, start: Start, answer: str | None, calls: str | None) -> str:
        return lark.either(filter(None, (answer, calls)))


class ThinkTags(NoReasoning):
    def __init__(self, opener: str, closer: str) -> None:
        self.markers = self._opener, self._closer = opener, closer

    def start(self, prompt: str, continued: str | None) -> Start:
        if continued is not None:
            return (
                Start.IN_REASONING if continued.rfind(self._opener) > continued.rfind(self._closer) else Start.IN_ANSWER
            )
        if (prompt := prompt.rstrip()).endswith(self._opener):
            return Start.IN_REASONING
        return Start.IN_ANSWER if prompt.endswith(self._closer) else Start.BEFORE_REASONING

    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        if start is not Start.IN_ANSWER:
            has_opened = yield from text.take_after_spaces(self._opener)
            if has_opened or start is Start.IN_REASONING:
                yield from text.take("\n")
                yield from text.through([self._closer], message.add_reasoning, trim="\n")
                yield from text.take("\n\n", "\n")
        yield from super().read(text, message, start, calls, use)

    def turn_grammar(self, lark: Lark, start: Start, answer: str | None, calls: str | None) -> str:
        body = super().turn_grammar(lark, start, answer, calls)
        if start is Start.IN_ANSWER:
            return body
        rest = rf"{lark.text_through(self._closer)} /\n\n?/?"
        return f"{rest} {body}" if start is Start.IN_REASONING else f"({lark.marker(self._opener)} {rest})? {body}"
