"""Qwen's `<parameter=key>` tags. They come in any order, and `</parameter>` may be left out."""

import re

from jaxserve.text.formats.arguments.members import Members
from jaxserve.text.formats.arguments.raw_values import RawReader, RawValue
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.grammars.json_schemas import Schema
from jaxserve.text.tools import Tool

_KEY_LETTERS = re.compile(r"[^<>\n]*")
_CLOSE, _NEXT, _LAST = "</parameter>", "\n<parameter=", "\n</function>\n"
_VALUE_ENDS = _CLOSE, _NEXT, f"{_LAST}</tool_call>"


def read_parameters(text: Scanner, message: Message, schema: Schema) -> Reading[bool]:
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
        message.add_arguments(f"{separator}{as_json(key)}: ")
        separator = ", "
        yield from text.take("\n")
        if not (yield from _read_value(text, RawReader(message, schema, key))):
            return False


def _read_value(text: Scanner, value: RawReader) -> Reading[bool]:
    if ending := (yield from text.until(_VALUE_ENDS, value.add, trim="\n")):
        end = text.text.index(ending, text.position)
        newlines = text.text[text.position : end]
        is_closed = ending == _CLOSE
        value.add(newlines[:-1] if is_closed else newlines)  # Only the last newline belongs to the tag.
        text.position = end + len(ending) if is_closed else end
    value.close(is_whole=bool(ending))
    return bool(ending)


def parameters_grammar(lark: Lark, tool: Tool) -> str:
    """From a function's name to the end of its call. Where tags cannot be held to the schema, one JSON object."""
    schema = lark.arguments(tool)
    ending = f"{lark.literal(_LAST)} {lark.marker('</tool_call>')}"
    if members := Members.of(schema, _KEY_LETTERS):
        if not (members.keys or members.is_open):
            return ending
        if (values := RawValue.of_each(lark, schema, members.keys, is_strict=tool.is_strict)) is not None:
            return _tags(lark, members, values, ending)
    return rf'"\n" {lark.json(schema)} {ending}'


def _tags(lark: Lark, members: Members, values: dict[str, RawValue], ending: str) -> str:
    closed_text, text_then_next = (lark.text_through(marker, _VALUE_ENDS) for marker in (_CLOSE, _NEXT))
    if lark.is_token("</tool_call>"):
        last_text = lark.terminal(f"{lark.prose(_VALUE_ENDS)}? {lark.literal(_LAST)}")
        text_then_end = f"{last_text} {lark.marker('</tool_call>')}"
    else:
        text_then_end = lark.text_through(_VALUE_ENDS[-1], _VALUE_ENDS)
    closed_values = {key: _closed(lark, value) for key, value in values.items()}
    if_more, if_complete = members.if_more, members.if_complete

    def write(between: str, key: str, text: str) -> list[str]:
        keys = [rf"/[^<>\n]+>\n/ {text}::_"] if members.is_open else []
        for bit, (name, value) in enumerate(closed_values.items()):
            rest = f"{value} {between}" if value else text
            keys.append(f"{lark.literal(f'{name}>\n')} {rest}::set_bit({bit}) %if bit_clear({bit})")
        return [
            f"{lark.literal(_NEXT)} {key}::_{if_more} | {ending}{if_complete}",
            " | ".join(keys),
            f"{closed_text} {between}::_ | {text_then_next} {key}::_{if_more} | {text_then_end}{if_complete}",
        ]

    return lark.counting_rules(3, write)


def _closed(lark: Lark, value: RawValue) -> str | None:
    """A value and any closing tag. None for free text, which ends with whichever tag comes next."""
    if value.exact:
        return f"{value.exact} {lark.literal(f'\n{_CLOSE}')}?"
    return value.bound and lark.text_through(f"\n{_CLOSE}", _VALUE_ENDS, bound=value.bound)
