"""The calls of DeepSeek V3 and R1, whose arguments are in a code fence, and of V3.1, whose arguments are not."""

from typing import Any

from jaxserve.text.formats.base import Conversation
from jaxserve.text.formats.calls.framed import FramedCalls
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, Tool, ToolUse


def _token(words: str) -> str:
    """DeepSeek's tokens have full-width bars, and SentencePiece's sign for a space."""
    return f"<\uff5c{words.replace(' ', '\u2581')}\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_token, ("tool call begin", "tool sep", "tool call end"))


class DeepSeekCalls(FramedCalls):
    """Reads both forms. `is_fenced` picks the one to enforce and to write.

    If `takes_text`, the template joins an earlier call's arguments to the prompt, and so needs them as text.
    """

    OPENER = _token("tool calls begin")
    CLOSER = _token("tool calls end")
    INNER_MARKERS = _BEGIN, _SEPARATOR, _END

    def __init__(self, *, is_fenced: bool, takes_text: bool) -> None:
        super().__init__()
        self._is_fenced = is_fenced
        self._takes_text = takes_text
        self.separator = "\n" if is_fenced else ""

    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        if not (yield from text.take_after_spaces(_BEGIN)):
            return False
        name = yield from text.run_of(NAME_LETTERS)
        if not (yield from text.take(_SEPARATOR)):
            return False
        if name_after_type := (yield from text.run_of(NAME_LETTERS)):
            name = name_after_type
            yield from text.take_after_spaces("```json")
        if not (yield from self._read_json_call(text, message, name)):
            return False
        yield from text.take_after_spaces("```")
        yield from text.take_after_spaces(_END)
        return True

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        begin, separator, end = map(lark.marker, self.INNER_MARKERS)
        name, arguments = lark.literal(tool.name), lark.json(lark.arguments(tool))
        if self._is_fenced:
            return rf'{begin} "function" {separator} {name} "\n```json\n" {arguments} "\n```" {end}'
        return f"{begin} {name} {separator} {arguments} {end}"

    def write_call(self, name: str, arguments: Any, place: int) -> str:
        if self._is_fenced:
            return f"{_BEGIN}function{_SEPARATOR}{name}\n```json\n{as_json(arguments)}\n```{_END}"
        return f"{_BEGIN}{name}{_SEPARATOR}{as_json(arguments)}{_END}"

    def adapt(self, conversation: Conversation) -> Conversation:
        return [
            message | {"tool_calls": list(map(self._adapt_call, message["tool_calls"]))}
            if "tool_calls" in message
            else message
            for message in conversation
        ]

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self._takes_text:
            function = function | {"arguments": as_json(function["arguments"])}
        return call | {"type": "function", "function": function}
