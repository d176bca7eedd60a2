"""OLMo 3's calls, which are lines of Python: `f(x=1, y="a")`."""

from collections.abc import Iterable
from typing import Any

from jaxserve.text.formats.arguments.literals import ANY_BARE_KEY, BARE_KEY, read_literal
from jaxserve.text.formats.arguments.members import Members, any_number
from jaxserve.text.formats.base import Conversation
from jaxserve.text.formats.calls.framed import FramedCalls
from jaxserve.text.formats.history import calls_as_text
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.formats.schemas import asks_only, property_schema
from jaxserve.text.grammars.json_schemas import Schema
from jaxserve.text.tools import NAME_LETTERS, Tool, ToolUse

_COMMA = '"," " "?'


class OlmoCalls(FramedCalls):
    """Where keywords cannot be held to a schema, `**` and one JSON object replace them."""

    OPENER = "<function_calls>"
    CLOSER = "</function_calls>"
    separator = "\n"

    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        yield from text.spaces()
        name = yield from text.run_of(NAME_LETTERS)
        if not (name and (yield from text.peek("("))):
            return False
        is_unpacked = yield from text.take("(**")
        message.open_call(name)
        message.close_call(is_whole=(yield from read_literal(text, message.add_arguments)))
        if is_unpacked:
            yield from text.take(")")
        return True

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        schema, opening = lark.arguments(tool), lark.literal(f"{tool.name}(")
        if not (members := Members.of(schema, BARE_KEY)):
            return f'{opening} "**" {lark.json(schema)} ")"'
        if members.is_open:
            return f'{opening} {any_number(lark.rule(f'{ANY_BARE_KEY} "=" {lark.json({})}'), _COMMA)} ")"'
        each = [f"{lark.literal(f'{key}=')} {_value(lark, schema, key)}" for key in members.keys]
        return f"{opening} {members.grammar(lark, each, separator=_COMMA, ending=lark.literal(')'))}"

    def write_call(self, name: str, arguments: Any, place: int) -> str:
        return f"{name}({', '.join(f'{key}={as_json(value)}' for key, value in arguments.items())})"

    def describe_in_message(self, tools: Iterable[Tool]) -> dict[str, Any]:
        return {"functions": as_json([tool.description for tool in tools])}

    def adapt(self, conversation: Conversation) -> Conversation:
        """The Think models' template knows neither `tool_calls` nor the role `tool`."""
        told = calls_as_text(conversation, self.write)
        return [message | {"role": "environment"} if message["role"] == "tool" else message for message in told]


def _value(lark: Lark, root: Schema, key: str) -> str:
    schema = root["properties"][key]
    is_boolean = asks_only(schema, "type") and schema.get("type") == "boolean"
    return lark.either([lark.json(property_schema(root, key)), *['"True"', '"False"'] * is_boolean])
