"""Gemma 4's notation for values, in which keys are bare and a string stands unescaped between two quote tokens."""

from functools import cached_property
from typing import Any

from jaxserve.text.formats.arguments.literals import ANY_BARE_KEY, BARE_KEY, GEMMA_QUOTE
from jaxserve.text.formats.arguments.members import Members, any_number
from jaxserve.text.formats.arguments.raw_values import text_bound
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import as_json
from jaxserve.text.formats.schemas import asks_only, standing_alone, type_of
from jaxserve.text.grammars.json_schemas import resolve
from jaxserve.text.tools import Tool

_DEEPEST = 24
_MOST_ITEMS = 256


def write_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(write_value, value))}]"
    return as_json(value)


class ValueGrammar:
    """Walks one tool's schema. Any part of it that this notation cannot be held to is enforced as JSON."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._root = lark.arguments(tool)
        self._is_strict = tool.is_strict
        self._quote = lark.marker(GEMMA_QUOTE)
        self._references: dict[str, str | None] = {}

    def arguments(self) -> str:
        return self._value(self._root, 0)

    def _value(self, schema: Any, depth: int) -> str:
        if schema is True or asks_only(schema):
            return self._any_value
        native = self._native(schema, depth + 1) if isinstance(schema, dict) and depth < _DEEPEST else None
        return self._lark.rule(native) if native else self._lark.json(standing_alone(schema, self._root))

    def _native(self, schema: dict[str, Any], depth: int) -> str | None:
        """None for numbers, booleans and null too, which are as in JSON."""
        match schema:
            case {"$ref": str(reference)} if asks_only(schema, "$ref"):
                return self._reference(reference, depth)
            case {"anyOf": [*options]} if asks_only(schema, "anyOf"):
                return " | ".join(self._value(option, depth) for option in options)
            case {"const": value} if asks_only(schema, "const", "type"):
                return self._one_of([value], schema)
            case {"enum": [*values]} if asks_only(schema, "enum", "type"):
                return self._one_of(values, schema)
            case {"type": [*types]}:
                return " | ".join(self._value(schema | {"type": kind}, depth) for kind in map(str, types))
            case {"type": "string"}:
                return self._string(schema)
            case {"type": "array"}:
                return self._array(schema, depth)
            case {"type": "object"}:
                return self._object(schema, depth)
        return None

    def _reference(self, reference: str, depth: int) -> str | None:
        """A schema that refers to itself is JSON from there on."""
        if reference not in self._references:
            self._references[reference] = None
            if reference.startswith("#") and isinstance(target := resolve(reference, self._root), dict):
                self._references[reference] = self._value(target, depth)
        return self._references[reference]

    def _one_of(self, values: list[Any], schema: dict[str, Any]) -> str | None:
        named = schema.get("type", ["string", "null"])
        options = []
        for value in values:
            if type_of(value) not in (named if isinstance(named, list) else [named]):
                return None
            if value is None:
                options.append('"null"')
            elif isinstance(value, str) and GEMMA_QUOTE not in value:
                options.append(f"{self._quote} {self._lark.literal(value)} {self._quote}")
            else:
                return None
        return " | ".join(options)

    def _string(self, schema: dict[str, Any]) -> str | None:
        if asks_only(schema, "type"):
            return self._any_string
        bound = text_bound(schema, is_strict=self._is_strict)
        return bound and f"{self._quote} {self._lark.text_through(GEMMA_QUOTE, bound=bound)}"

    def _array(self, schema: dict[str, Any], depth: int) -> str | None:
        items, least, most = schema.get("items", True), schema.get("minItems", 0), schema.get("maxItems")
        is_counted = all(type(count) is int and 0 <= count <= _MOST_ITEMS for count in (least, most or 0))
        if not (asks_only(schema, "type", "items", "minItems", "maxItems") and is_counted):
            return None
        if isinstance(items, list) or (most is not None and most < max(least, 1)):
            return None
        item = self._value(items, depth)
        counts = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        others = "" if most == 1 else f'("," {item}){{{counts}}}'
        return f'"[" ({item} {others}){"" if least else "?"} "]"'

    def _object(self, schema: dict[str, Any], depth: int) -> str | None:
        others = schema.get("additionalProperties", True)
        if others is not False and not schema.get("properties") and not schema.get("required"):
            is_map = asks_only(schema, "type", "properties", "required", "additionalProperties")
            return self._map(self._value(others, depth)) if is_map else None
        if not (members := Members.of(schema, BARE_KEY)):
            return None
        literal, properties = self._lark.literal, schema.get("properties", {})
        each = [f"{literal(f'{key}:')} {self._value(properties[key], depth)}" for key in members.keys]
        return f'"{{" {members.grammar(self._lark, each, separator=literal(","), ending=literal("}"))}'

    def _map(self, value: str) -> str:
        member = self._lark.rule(f'({ANY_BARE_KEY} | {self._any_string}) ":" {value}')
        return f'"{{" {any_number(member, self._lark.literal(","))} "}}"'

    @cached_property
    def _any_string(self) -> str:
        return self._lark.rule(f"{self._quote} {self._lark.text_through(GEMMA_QUOTE)}")

    @cached_property
    def _any_value(self) -> str:
        scalar = self._lark.json({"type": ["number", "boolean", "null"]})

        def write(value: str) -> str:
            items = any_number(value, '","')
            return f'{scalar} | {self._any_string} | "[" {items} "]" | {self._map(value)}'

        return self._lark.recursive("gemma_value", write)
