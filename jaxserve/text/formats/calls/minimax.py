"""MiniMax M2's calls: an `<invoke name="f">` for each, around a `<parameter name="x">` for each argument."""

from typing import Any

from jaxserve.text.formats.arguments.tags import Tags
from jaxserve.text.formats.calls.framed import FramedCalls
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, Tool, ToolUse

_INVOKE = '<invoke name="'
_TAGS = Tags(
    key_opener='<parameter name="', key_closer='">', value_opener=None, value_closer="</parameter>", end="</invoke>"
)


class MiniMaxCalls(FramedCalls):
    OPENER = "<minimax:tool_call>"
    CLOSER = "</minimax:tool_call>"
    after_tag = (_INVOKE,)

    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        if not (yield from text.take_after_spaces(_INVOKE)):
            return False
        name = yield from text.run_of(NAME_LETTERS)
        if not (yield from text.take('">')):
            return False
        return (yield from _TAGS.read_call(text, message, name, use.parameters_of(name)))

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.literal(f'{_INVOKE}{tool.name}">')} {_TAGS.grammar(lark, tool)}"

    def write_call(self, name: str, arguments: Any, place: int) -> str:
        first_line = "\n" if place == 0 else ""
        return f'{first_line}{_INVOKE}{name}">{_TAGS.write(arguments, "\n")}\n'
