"""The calls of Qwen3-Coder and Qwen3.5: a tag for each parameter, around text whose type only the schema tells."""

import ast
import json
from typing import Any

from jaxserve.text.formats.base import Call, CallFormat
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.formats.schemas import type_of, types_of
from jaxserve.text.formats.xml_grammar import KEY_LETTERS, VALUE_ENDS, parameters_grammar
from jaxserve.text.grammars.json_schemas import Schema
from jaxserve.text.tools import NAME_LETTERS, ToolUse


class XmlCalls(CallFormat):
    openers = ("<tool_call>", "<function=")  # These models sometimes leave the outer tag out.
    markers = ("<tool_call>", "</tool_call>")
    tag = "<tool_call>"
    after_tag = ("<function=",)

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
        call = lark.rule(rf'{lark.marker("<tool_call>")} "\n<function=" {_function(lark, use)}')
        return rf'{call} ("\n" {call})*' if use.is_parallel else call

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        function = _function(lark, use)
        return self._among_text(lark, use, [rf'"\n<function=" {function}', function])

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
        key = yield from text.run_of(KEY_LETTERS)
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
    if not (ending := (yield from text.until(VALUE_ENDS, sink, trim="\n"))):
        message.add_arguments("".join(pieces))
        return False
    end = text.text.index(ending, text.position)
    newlines = text.text[text.position : end]
    is_closed = ending == "</parameter>"
    sink(newlines[:-1] if is_closed else newlines)  # Only the last newline belongs to the tag.
    text.position = end + len(ending) if is_closed else end
    message.add_arguments('"' if is_text else _typed("".join(pieces), types))
    return True


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a parameter's text. What fits none of the schema's other types is a string."""
    try:
        spelt = _as_json(text.strip())
        kind = type_of(json.loads(spelt, parse_constant=int))  # int refuses NaN and Infinity.
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return _json(text)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return spelt if fits or "string" not in types else _json(text)


def _as_json(text: str) -> str:
    """The templates print values as Python does, such as `True` and `['a']`, and so the models have learnt to."""
    try:
        json.loads(text)
    except ValueError:
        if text in ("True", "False", "None") or text.startswith(("[", "{")):
            return _json(ast.literal_eval(text))
        raise
    return text


def _function(lark: Lark, use: ToolUse) -> str:
    """All of a call that follows `<function=`."""
    return lark.either(
        f"{lark.literal(f'{name}>')} {parameters_grammar(lark, tool)}" for name, tool in use.tools.items()
    )
