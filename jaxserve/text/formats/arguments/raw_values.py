"""Values that stand between tags. A string has no quotes there, so only the schema tells it from JSON."""

import ast
import json
import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from jaxserve.text.formats.lark import ANY_TEXT, Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.schemas import asks_only, property_schema, type_of, types_of
from jaxserve.text.grammars.json_schemas import Schema, length_quantifier

_PLAIN_PATTERN = re.compile(r"(\^?)((?:\\.|\[\^?(?:\\.|[^\]\\[])*\]|[^\\\[^$])*)(\$?)")
"""One with no anchors but at its ends."""
_LONGEST_PATTERN = 1024


def write_raw(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


class RawReader:
    """Takes a parameter's text in pieces, and adds it to a call's arguments as JSON."""

    def __init__(self, message: Message, schema: Schema, key: str) -> None:
        self._message = message
        self._types = types_of(schema.get("properties", {}).get(key), schema)
        self._is_text = self._types == {"string"}  # Which streams, since it may be a whole file.
        self._pieces: list[str] = []
        message.add_arguments('"' * self._is_text)

    def add(self, piece: str) -> None:
        if self._is_text:
            self._message.add_arguments(as_json(piece)[1:-1])
        else:
            self._pieces.append(piece)

    def close(self, *, is_whole: bool) -> None:
        text = "".join(self._pieces)
        if is_whole:
            text = '"' if self._is_text else _typed(text, self._types)
        self._message.add_arguments(text)


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a parameter's text. What fits none of the schema's other types is a string."""
    try:
        spelt = _respelt(text.strip())
        kind = type_of(json.loads(spelt, parse_constant=int))  # int refuses NaN and Infinity.
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return as_json(text)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return spelt if fits or "string" not in types else as_json(text)


def _respelt(text: str) -> str:
    """Some templates print values as Python does, such as `True` and `['a']`, and so the models have learnt to."""
    try:
        json.loads(text)
    except ValueError:
        if text in ("True", "False", "None") or text.startswith(("[", "{")):
            return as_json(ast.literal_eval(text))
        raise
    return text


class RawValue(NamedTuple):
    """What may stand for a value. With neither field, any text may."""

    exact: str | None = None
    """An expression that ends by itself."""
    bound: str | None = None
    """What its text must match."""

    @classmethod
    def of_each(cls, lark: Lark, root: Schema, keys: list[str], *, is_strict: bool) -> "dict[str, RawValue] | None":
        """None if raw text cannot be held to one of these properties' schemas."""
        values = {key: value for key in keys if (value := cls._of(lark, root, key, is_strict=is_strict))}
        return values if len(values) == len(keys) else None

    @classmethod
    def _of(cls, lark: Lark, root: Schema, key: str, *, is_strict: bool) -> "RawValue | None":
        schema = root["properties"][key]
        if not (types := types_of(schema, root)):
            return cls() if asks_only(schema) else None
        options = schema["anyOf"] if asks_only(schema, "anyOf") else [schema]
        is_any_of_its_types = all(asks_only(option, "type", *_notes(is_strict)) for option in options)
        if "string" not in types:
            words = ['"True"', '"False"'] if is_any_of_its_types and "boolean" in types else []
            return cls(exact=lark.either([lark.json(property_schema(root, key)), *words]))
        if is_any_of_its_types:
            return cls()
        if types != {"string"}:
            return None
        if asks_only(schema, "type", "enum") and isinstance(schema.get("enum"), list):
            words = [word for word in schema["enum"] if isinstance(word, str) and not re.search("[<\n]", word)]
            is_spelt = len(words) == len(schema["enum"]) > 0
            return cls(exact=lark.either(map(lark.literal, words))) if is_spelt else None
        bound = text_bound(schema, is_strict=is_strict)
        return cls(bound=bound) if bound else None


def text_bound(schema: Schema, *, is_strict: bool) -> str | None:
    """A terminal's body for the strings that a schema allows, if one can say that."""
    if not asks_only(schema, "type", "minLength", "maxLength", "pattern", *_notes(is_strict)):
        return None
    quantifier = length_quantifier(schema)
    pattern = _PLAIN_PATTERN.fullmatch(str(schema.get("pattern", ""))[:_LONGEST_PATTERN])
    if not (pattern and quantifier) or len(pattern[0]) == _LONGEST_PATTERN:
        return None
    start, body, end = pattern.groups()
    of_length = f"/(?s:.{quantifier})/"
    if not pattern[0]:
        return of_length
    return f"{of_length} & ({'' if start else ANY_TEXT} /(?:{regex_to_lark(body, 'dw')})/ {'' if end else ANY_TEXT})"


def _notes(is_strict: bool) -> tuple[str, ...]:
    """JSON Schema lets a format be a mere note."""
    return () if is_strict else ("format",)
