"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression that may stand in a sequence."""

import json
from collections.abc import Iterable, Mapping

from jaxserve.sampling_params import MAX_GRAMMAR_LENGTH
from jaxserve.text.formats.schemas import closed
from jaxserve.text.grammar import json_rule, refusal
from jaxserve.text.tools import Schema, Tool

_ANY_TEXT = "/(?s:.*)/"
_LONGEST = 4 * MAX_GRAMMAR_LENGTH
"""Of all the rules, repeats included. It bounds the work, since each parameter may repeat its tool's schema."""


class Lark:
    def __init__(self, token_ids: Mapping[str, int], *, binds_every_tool: bool) -> None:
        """`token_ids` holds the markers that are tokens of their own."""
        self._token_ids, self._binds_every_tool = token_ids, binds_every_tool
        self._names: dict[tuple[str, str], str] = {}
        self._length = 0

    def finish(self, start: str) -> str:
        return f"start: {start}\n" + "".join(
            f"{name}{options}: {body}\n" for (options, body), name in self._names.items()
        )

    def rule(self, body: str, options: str = "") -> str:
        self._length += len(body)
        if self._length > _LONGEST:
            raise refusal(
                f"The grammar for this request would be over {_LONGEST:,} characters. Send fewer or smaller schemas."
            )
        return self._names.setdefault((options, body), f"rule{len(self._names)}")

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def marker(self, text: str) -> str:
        return f"<[{self._token_ids[text]}]>" if text in self._token_ids else self.literal(text)

    def json(self, schema: Schema) -> str:
        return self.rule(json_rule(schema))

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def arguments(self, tool: Tool) -> Schema:
        """The schema to hold a tool's arguments to."""
        return closed(tool.parameters) if self._binds_every_tool or tool.is_strict else {"type": "object"}

    def text_through(self, marker: str) -> str:
        """Any text, and the first of this marker."""
        if marker in self._token_ids:
            return f"({self.prose([marker])}? {self.marker(marker)})"
        return self.rule(f"{_ANY_TEXT} {self.literal(marker)}", "[lazy]")

    def prose(self, markers: Iterable[str], starts: Iterable[str] = ()) -> str:
        """Some text that spells out none of the markers, and begins with none of the starts."""
        banned = [f"{_ANY_TEXT} {self.literal(marker)}" for marker in markers]
        banned += [rf"/[ \t\r\n]*/ {self.literal(start)}" for start in starts]
        body = "/(?s:.+)/" + (f" & ~(({' | '.join(banned)}) {_ANY_TEXT})" if banned else "")
        return self._names.setdefault(("", body), f"TEXT{len(self._names)}")
