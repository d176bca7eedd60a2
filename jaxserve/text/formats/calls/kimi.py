"""Kimi K2's calls, each of which names its function within an id: `functions.NAME:NUMBER`."""

import re
from itertools import count
from typing import Any

from jaxserve.text.formats.base import Conversation
from jaxserve.text.formats.calls.framed import FramedCalls
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, Tool, ToolUse

_BEGIN, _ARGUMENTS, _END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_AROUND_THE_NAME = re.compile(r"^functions\.|:\d+$")


class KimiCalls(FramedCalls):
    OPENER = "<|tool_calls_section_begin|>"
    CLOSER = "<|tool_calls_section_end|>"
    INNER_MARKERS = _BEGIN, _ARGUMENTS, _END

    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        if not (yield from text.take_after_spaces(_BEGIN)):
            return False
        name = _AROUND_THE_NAME.sub("", (yield from text.run_of(NAME_LETTERS)))
        if not ((yield from text.take(_ARGUMENTS)) and (yield from self._read_json_call(text, message, name))):
            return False
        yield from text.take_after_spaces(_END)
        return True

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        begin, arguments, end = map(lark.marker, self.INNER_MARKERS)
        call_id = f"{lark.literal(f'functions.{tool.name}:')} /[0-9]{{1,6}}/"
        return f"{begin} {call_id} {arguments} {lark.json(lark.arguments(tool))} {end}"

    def write_call(self, name: str, arguments: Any, place: int) -> str:
        return f"{_BEGIN}functions.{name}:{place}{_ARGUMENTS}{as_json(arguments)}{_END}"

    def adapt(self, conversation: Conversation) -> Conversation:
        """The template shows a call by its id alone, so a client's own ids would hide which function it was."""
        numbers = count()
        own_ids: dict[str, str] = {}
        adapted = [dict(message) for message in conversation]
        for message in adapted:
            if calls := message.get("tool_calls"):
                renamed = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
                own_ids |= {str(old.get("id")): new["id"] for old, new in zip(calls, renamed, strict=True)}
                message["tool_calls"] = renamed
            elif own_id := own_ids.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None:
                message["tool_call_id"] = own_id
        return adapted
