"""The calls of Qwen3-Coder and Qwen3.5: a tag for each parameter, around text whose type only the schema tells."""

import json
import re
from typing import Any

from jaxserve.text.formats.base import Call, CallFormat
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.formats.schemas import asks_only, property_schema, type_of, types_of
from jaxserve.text.tools import NAME_LETTERS, Schema, ToolUse

_KEY_LETTERS = re.compile(r"[^<>\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class XmlCalls(CallFormat):
    openers = ("<tool_call>", "<function=")  # These models sometimes leave the outer tag out.
    markers = ("<tool_call>", "</tool_call>")

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        if opener == "<tool_call>" and not (yield from text.take_after_spaces("<function=")):
            return
        name = yield from text.run_of(NAME_LETTERS)
        if not (name and (yield from text.take(">"))):
            return
        message.open_call(name)
        yield from text.spaces()
        if (yield from text.peek("{")):
            message.close_call(is_whole=(yield from text.json_text(message.add_arguments)))
            yield from text.take_after_spaces("</function>")
        else:
            schema = use.tools[name].parameters if name in use.tools else {}
            message.close_call(is_whole=(yield from _read_parameters(text, message, schema)))
        yield from text.take_after_spaces("</tool_call>")

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        function = lark.either(
            f"{lark.literal(f'<function={name}>\n')} {_body(lark, lark.arguments(tool))}"
            for name, tool in use.tools.items()
        )
        opener, closer = lark.marker("<tool_call>"), lark.marker("</tool_call>")
        call = lark.rule(rf'{opener} "\n" {function} "</function>\n" {closer}')
        return rf'{call} ("\n" {call})*' if use.is_parallel else call

    def write(self, calls: list[Call]) -> str:
        def parameters(arguments: Any) -> str:
            if not isinstance(arguments, dict):
                return f"{_json(arguments)}\n"
            texts = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
            return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in texts.items())

        return "\n".join(
            f"<tool_call>\n<function={name}>\n{parameters(given)}</function>\n</tool_call>" for name, given in calls
        )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_parameters(text: Scanner, message: Message, schema: Schema) -> Reading[bool]:
    """Write the parameters out as a JSON object, which stays open if the function does."""
    message.add_arguments("{")
    separator = ""
    while True:
        start = text.position
        if (yield from text.take_after_spaces("</function>", "</tool_call>")):
            message.add_arguments("}")
            return True
        is_parameter = yield from text.take_after_spaces("<parameter=")
        key = yield from text.run_of(_KEY_LETTERS)
        if not (is_parameter and (yield from text.take(">"))):
            text.position = start
            return False
        message.add_arguments(f"{separator}{_json(key)}: ")
        separator = ", "
        yield from text.take("\n")
        if not (yield from _read_value(text, message, types_of(schema.get("properties", {}).get(key), schema))):
            return False


def _read_value(text: Scanner, message: Message, types: set[str]) -> Reading[bool]:
    pieces: list[str] = []
    is_text = types == {"string"}  # Which streams, since it may be a whole file.
    sink = (lambda piece: message.add_arguments(_json(piece)[1:-1])) if is_text else pieces.append
    message.add_arguments('"' * is_text)
    if not (yield from text.until(["</parameter>"], sink, trim="\n")):
        message.add_arguments("".join(pieces))
        return False
    end = text.text.index("</parameter>", text.position)
    sink(text.text[text.position : end][:-1])  # Only the last newline belongs to the tag.
    text.position = end + len("</parameter>")
    message.add_arguments('"' if is_text else _typed("".join(pieces), types))
    return True


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a parameter's text. What fits none of the schema's other types is a string."""
    spelt = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = type_of(json.loads(spelt, parse_constant=int))  # int refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return _json(text)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return spelt if fits or "string" not in types else _json(text)


def _body(lark: Lark, schema: Schema) -> str:
    """A function's parameters as tags, or as one JSON object where tags cannot be held to the schema."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if asks_only(schema, "type", "properties", "required", "additionalProperties"):
        values = {key: _value(lark, key, schema) for key in properties if _KEY_LETTERS.fullmatch(key)}
        tags = [
            f"({lark.literal(f'<parameter={key}>\n')} {value})" + "?" * (key not in required)
            for key, value in values.items()
        ]
        if schema.get("additionalProperties") is not False and not properties and not required:
            return rf"(/<parameter=[^<>\n]+>\n/ {_any_text(lark)})*"
        if all(values.values()) and values.keys() == properties.keys() >= set(required):
            return " ".join(tags)
    return rf'{lark.json(schema)} "\n"'


def _any_text(lark: Lark) -> str:
    return rf'{lark.text_through("</parameter>")} "\n"'


def _value(lark: Lark, key: str, root: Schema) -> str | None:
    schema = root["properties"][key]
    if not (types := types_of(schema, root)):
        return None
    options = schema["anyOf"] if asks_only(schema, "anyOf") else [schema]
    is_any_of_its_types = all(asks_only(option, "type") for option in options)
    if "string" not in types:
        # The templates print a boolean as Python does, and so the models have learnt to.
        words = ['"True"', '"False"'] if is_any_of_its_types and "boolean" in types else []
        return rf'{lark.either([lark.json(property_schema(root, key)), *words])} "\n</parameter>\n"'
    if is_any_of_its_types:
        return _any_text(lark)
    if types == {"string"} and asks_only(schema, "type", "enum") and isinstance(schema.get("enum"), list):
        words = [word for word in schema["enum"] if isinstance(word, str) and "</parameter>" not in word]
        return lark.either(lark.literal(f"{word}\n</parameter>\n") for word in words) if words else None
    return None
