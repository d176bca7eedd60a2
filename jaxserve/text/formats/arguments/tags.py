"""Arguments as tags that hold a key and a raw value, as GLM-4.5 and MiniMax write them."""

import re
from dataclasses import dataclass
from typing import Any

from jaxserve.text.formats.arguments.members import Members
from jaxserve.text.formats.arguments.raw_values import RawReader, RawValue, write_raw
from jaxserve.text.formats.lark import GAP, Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.grammars.json_schemas import Schema
from jaxserve.text.tools import Tool

_KEY_LETTERS = re.compile(r'[^<>"\n]*')


@dataclass(frozen=True, kw_only=True)
class Tags:
    """Where tags cannot be held to a schema, one JSON object replaces them."""

    key_opener: str
    key_closer: str
    value_opener: str | None
    value_closer: str
    end: str
    """What follows the last parameter."""

    def read_call(self, text: Scanner, message: Message, name: str, schema: Schema) -> Reading[bool]:
        """If arguments follow a function's name, make a call of the two."""
        yield from text.spaces()
        if not (name and (yield from text.peek(self.key_opener, self.end, "{"))):
            return False
        message.open_call(name)
        message.close_call(is_whole=(yield from self._read_arguments(text, message, schema)))
        return True

    def _read_arguments(self, text: Scanner, message: Message, schema: Schema) -> Reading[bool]:
        """Write the parameters out as a JSON object, which stays open if the call does."""
        if (yield from text.peek("{")):
            is_whole = yield from text.json_text(message.add_arguments)
            yield from text.take_after_spaces(self.end)
            return is_whole
        message.add_arguments("{")
        separator = ""
        while not (yield from text.take_after_spaces(self.end)):
            start = text.position
            if (key := (yield from self._read_key(text))) is None:
                text.position = start
                return False
            message.add_arguments(f"{separator}{as_json(key)}: ")
            separator = ", "
            value = RawReader(message, schema, key)
            is_whole = bool((yield from text.through([self.value_closer], value.add)))
            value.close(is_whole=is_whole)
            if not is_whole:
                return False
        message.add_arguments("}")
        return True

    def _read_key(self, text: Scanner) -> Reading[str | None]:
        """Up to where its value begins."""
        if not (yield from text.take_after_spaces(self.key_opener)):
            return None
        key = yield from text.run_of(_KEY_LETTERS)
        if not (yield from text.take(self.key_closer)):
            return None
        return key if not self.value_opener or (yield from text.take_after_spaces(self.value_opener)) else None

    def grammar(self, lark: Lark, tool: Tool) -> str:
        schema, ending = lark.arguments(tool), lark.marker(self.end)
        if members := Members.of(schema, _KEY_LETTERS):
            if members.is_open:
                return f"{GAP} {self._member(lark, r'/[^<>\x22\n]+/', RawValue())}* {ending}"
            if (values := RawValue.of_each(lark, schema, members.keys, is_strict=tool.is_strict)) is not None:
                each = [self._member(lark, lark.literal(key), value) for key, value in values.items()]
                return f"{GAP} {members.grammar(lark, each, ending=ending)}"
        return f"{GAP} {lark.json(schema)} {GAP} {ending}"

    def _member(self, lark: Lark, key: str, value: RawValue) -> str:
        opening = f"{lark.marker(self.key_opener)} {key} {lark.marker(self.key_closer)}"
        if self.value_opener:
            opening += f" {GAP} {lark.marker(self.value_opener)}"
        if value.exact:
            return lark.rule(f"{opening} {value.exact} {lark.marker(self.value_closer)} {GAP}")
        return lark.rule(f"{opening} {lark.text_through(self.value_closer, bound=value.bound)} {GAP}")

    def write(self, arguments: dict[str, Any], newline: str) -> str:
        between = self.key_closer + (newline + self.value_opener if self.value_opener else "")
        parameters = [f"{self.key_opener}{key}{between}{write_raw(value)}" for key, value in arguments.items()]
        return newline + "".join(parameter + self.value_closer + newline for parameter in parameters) + self.end
