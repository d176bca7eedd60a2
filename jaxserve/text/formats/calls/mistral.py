"""Mistral's calls: `[TOOL_CALLS]` and a JSON list, or in later models `[TOOL_CALLS]name[ARGS]{...}` for each."""

import hashlib
import re
from typing import Any, ClassVar

from jaxserve.text.formats.base import Call, Conversation
from jaxserve.text.formats.calls.json_calls import JsonCalls
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, ToolUse


class MistralCalls(JsonCalls):
    """Reads both forms. `has_args` picks the one to enforce and to write."""

    BRACKETS: ClassVar = {"[TOOL_CALLS]": None}
    tag = "[TOOL_CALLS]"

    def __init__(self, *, has_args: bool) -> None:
        super().__init__()
        self._has_args = has_args
        self.markers += ("[CALL_ID]", "[ARGS]")

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        yield from text.spaces()
        if not (name := (yield from text.run_of(NAME_LETTERS))):
            yield from super().read_calls(text, message, use, opener)
            return
        if (yield from text.take("[CALL_ID]")):
            yield from text.run_of(NAME_LETTERS)
        yield from text.take("[ARGS]")
        yield from self._read_json_call(text, message, name)

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = f"({lark.marker('[TOOL_CALLS]')} {self._after_opener(lark, use)})"
        return f"{call}+" if self._has_args and use.is_parallel else call

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        return self._among_text(lark, use, [self._after_opener(lark, use)])

    def _after_opener(self, lark: Lark, use: ToolUse) -> str:
        if not self._has_args:
            return f'" "? {self._list(lark, use)}'
        between = lark.rule(f"({lark.marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {lark.marker('[ARGS]')}")
        return lark.either(
            f"{lark.literal(name)} {between} {lark.json(lark.arguments(tool))}" for name, tool in use.tools.items()
        )

    def write(self, calls: list[Call]) -> str:
        if not self._has_args:
            return f"[TOOL_CALLS][{', '.join(self._objects(calls))}]"
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{as_json(given)}" for name, given in calls)

    def adapt(self, conversation: Conversation) -> Conversation:
        adapted = [dict(message) for message in conversation]
        for message in adapted:
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [call | {"id": _short_id(call.get("id"))} for call in calls]
            if message["role"] == "tool":
                message["tool_call_id"] = _short_id(message.get("tool_call_id"))
        return adapted


def _short_id(given: Any) -> str:
    """The templates refuse any id but one of nine letters and digits."""
    if isinstance(given, str) and re.fullmatch("[a-zA-Z0-9]{9}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
