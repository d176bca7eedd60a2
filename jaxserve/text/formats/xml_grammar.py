"""The grammar of a function's parameters as XML tags. They come in any order, and `</parameter>` may be left out."""

import re

from llguidance import regex_to_lark

from jaxserve.text.formats.lark import ANY_TEXT, Lark
from jaxserve.text.formats.schemas import asks_only, property_schema, types_of
from jaxserve.text.grammars.json_schemas import Schema, length_quantifier
from jaxserve.text.tools import Tool

KEY_LETTERS = re.compile(r"[^<>\n]*")
_CLOSE, _NEXT, _LAST = "</parameter>", "\n<parameter=", "\n</function>\n"
VALUE_ENDS = _CLOSE, _NEXT, f"{_LAST}</tool_call>"
_FREE_TEXT = "free text"
_PLAIN_PATTERN = re.compile(r"(\^?)((?:\\.|\[\^?(?:\\.|[^\]\\[])*\]|[^\\\[^$])*)(\$?)")
"""One with no anchors but at its ends."""
_LONGEST_PATTERN = 1024
_MOST_KEYS = 64  # Each has a bit of the rules' state, which says that it has been written.


def parameters_grammar(lark: Lark, tool: Tool) -> str:
    """From a function's name to the end of its call. Where tags cannot be held to the schema, one JSON object."""
    schema = lark.arguments(tool)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    ending = f"{lark.literal(_LAST)} {lark.marker('</tool_call>')}"
    if asks_only(schema, "type", "properties", "required", "additionalProperties") and len(properties) <= _MOST_KEYS:
        if not (properties or required):
            is_closed = schema.get("additionalProperties") is False
            return ending if is_closed else _tags(lark, {}, 0, ending)
        keys = sorted(filter(KEY_LETTERS.fullmatch, properties), key=lambda key: key not in required)
        values = {key: value for key in keys if (value := _value(lark, key, schema, is_strict=tool.is_strict))}
        if values.keys() == properties.keys() >= set(required):
            return _tags(lark, values, len(set(required)), ending)
    return rf'"\n" {lark.json(schema)} {ending}'


def _tags(lark: Lark, values: dict[str, str], num_required: int, ending: str) -> str:
    """The required come first in `values`. With none at all, any key will do."""
    if_more = f" %if not(is_ones([0:{len(values)}]))" if values else ""
    if_complete = f" %if is_ones([0:{num_required}])" if num_required else ""
    closed_text, text_then_next = (lark.text_through(marker, VALUE_ENDS) for marker in (_CLOSE, _NEXT))
    if lark.is_token("</tool_call>"):
        last_text = lark.terminal(f"{lark.prose(VALUE_ENDS)}? {lark.literal(_LAST)}")
        text_then_end = f"{last_text} {lark.marker('</tool_call>')}"
    else:
        text_then_end = lark.text_through(VALUE_ENDS[-1], VALUE_ENDS)

    def write(between: str, key: str, text: str) -> list[str]:
        keys = [] if values else [rf"/[^<>\n]+>\n/ {text}::_"]
        for bit, (name, value) in enumerate(values.items()):
            rest = text if value == _FREE_TEXT else f"{value} {between}"
            keys.append(f"{lark.literal(f'{name}>\n')} {rest}::set_bit({bit}) %if bit_clear({bit})")
        return [
            f"{lark.literal(_NEXT)} {key}::_{if_more} | {ending}{if_complete}",
            " | ".join(keys),
            f"{closed_text} {between}::_ | {text_then_next} {key}::_{if_more} | {text_then_end}{if_complete}",
        ]

    return lark.counting_rules(3, write)


def _value(lark: Lark, key: str, root: Schema, *, is_strict: bool) -> str | None:
    """A parameter's value and any closing tag. None if a tag cannot be held to its schema."""
    schema, closing = root["properties"][key], lark.literal(f"\n{_CLOSE}")
    if not (types := types_of(schema, root)):
        return _FREE_TEXT if asks_only(schema) else None
    options = schema["anyOf"] if asks_only(schema, "anyOf") else [schema]
    notes = () if is_strict else ("format",)  # JSON Schema lets a format be a mere note.
    is_any_of_its_types = all(asks_only(option, "type", *notes) for option in options)
    if "string" not in types:
        # The templates print a boolean as Python does, and so the models have learnt to.
        words = ['"True"', '"False"'] if is_any_of_its_types and "boolean" in types else []
        return f"{lark.either([lark.json(property_schema(root, key)), *words])} {closing}?"
    if is_any_of_its_types:
        return _FREE_TEXT
    if types != {"string"}:
        return None
    if asks_only(schema, "type", "enum") and isinstance(schema.get("enum"), list):
        words = [word for word in schema["enum"] if isinstance(word, str) and "<" not in word and "\n" not in word]
        return f"{lark.either(map(lark.literal, words))} {closing}?" if len(words) == len(schema["enum"]) > 0 else None
    if asks_only(schema, "type", "minLength", "maxLength", "pattern", *notes) and (text := _bound_text(schema)):
        bound = lark.terminal(f"({lark.prose(VALUE_ENDS)}?) & {text}")
        return lark.rule(f"{bound} {closing}", "[lazy]")
    return None


def _bound_text(schema: Schema) -> str | None:
    quantifier = length_quantifier(schema)
    pattern = _PLAIN_PATTERN.fullmatch(str(schema.get("pattern", ""))[:_LONGEST_PATTERN])
    if not (pattern and quantifier) or len(pattern[0]) == _LONGEST_PATTERN:
        return None
    start, body, end = pattern.groups()
    of_length = f"/(?s:.{quantifier})/"
    if not pattern[0]:
        return of_length
    return f"{of_length} & ({'' if start else ANY_TEXT} /(?:{regex_to_lark(body, 'dw')})/ {'' if end else ANY_TEXT})"
