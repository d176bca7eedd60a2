"""The calls of GLM-4, and the quite different ones of GLM-4.5 and later."""

from typing import Any

from jaxserve.text.formats.arguments.tags import Tags
from jaxserve.text.formats.base import Call, CallFormat, Conversation
from jaxserve.text.formats.calls.framed import FramedCalls
from jaxserve.text.formats.history import calls_of
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, Tool, ToolUse

_TURN = "<|assistant|>"
_TAGS = Tags(
    key_opener="<arg_key>",
    key_closer="</arg_key>",
    value_opener="<arg_value>",
    value_closer="</arg_value>",
    end="</tool_call>",
)


class GlmCalls(CallFormat):
    """A turn whose first line is a tool's name, and whose body is the arguments."""

    openers = markers = (_TURN,)
    stops = ("<|observation|>",)

    def bare_starts(self, use: ToolUse) -> tuple[str, ...]:
        return tuple(name + end for name in use.tools for end in ("\n", " \n"))

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        name = yield from text.run_of(NAME_LETTERS)
        if "\n" in (yield from text.spaces()):
            yield from self._read_json_call(text, message, name)

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = lark.either(
            f"({lark.literal(name + '\n')} | {lark.literal(name + ' \n')}) {lark.json(lark.arguments(tool))}"
            for name, tool in use.tools.items()
        )
        return f"{call} ({lark.marker(_TURN)} {call})*" if use.is_parallel else call

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        text = lark.prose(self.openers, self.bare_starts(use))
        return f"({text} ({lark.marker(_TURN)} {self.grammar(lark, use)})?)?"

    def write(self, calls: list[Call]) -> str:
        return _TURN.join(f"{name}\n{as_json(arguments)}" for name, arguments in calls)

    def adapt(self, conversation: Conversation) -> Conversation:
        adapted = []
        for message in conversation:
            calls = calls_of(message)
            if message["role"] == "tool":
                adapted.append(message | {"role": "observation"})
            elif message["content"] or not calls:
                adapted.append({key: value for key, value in message.items() if key != "tool_calls"})
            adapted += [
                {"role": "assistant", "metadata": name, "content": as_json(arguments)} for name, arguments in calls
            ]
        return adapted


class Glm45Calls(FramedCalls):
    """The name, and then tags for each key and each value. GLM-4.7 has no `newline` between them."""

    OPENER = "<tool_call>"
    CLOSER = None
    INNER_MARKERS = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"
    SHARES_A_FRAME = False
    stops = ("<|observation|>",)

    def __init__(self, *, newline: str) -> None:
        super().__init__()
        self.separator = newline

    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        name = yield from text.run_of(NAME_LETTERS)
        return (yield from _TAGS.read_call(text, message, name, use.parameters_of(name)))

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.literal(tool.name)} {_TAGS.grammar(lark, tool)}"

    def write_call(self, name: str, arguments: Any, place: int) -> str:
        return name + _TAGS.write(arguments, self.separator)
