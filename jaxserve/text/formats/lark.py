"""Builds a grammar in llguidance's dialect of Lark. Each method returns an expression that may stand in a sequence."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxserve.sampling_params import MAX_GRAMMAR_LENGTH
from jaxserve.text.formats.schemas import closed
from jaxserve.text.grammars.constraints import json_rule, refusal
from jaxserve.text.grammars.json_schemas import Schema, enforceable
from jaxserve.text.tools import Tool

ANY_TEXT = "/(?s:.*)/"
ANY_SPACE = r"/[ \t\r\n]*/"
GAP = r'"\n"?'
_LONGEST = 4 * MAX_GRAMMAR_LENGTH
"""Of all the rules, repeats included. It bounds the work, since each parameter may repeat its tool's schema."""


class Lark:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        """`token_ids` holds the markers that are tokens of their own."""
        self._token_ids = token_ids
        self._names: dict[tuple[str, str], str] = {}
        self._recursive: set[str] = set()
        self._length = 0

    def finish(self, start: str) -> str:
        rules = (f"{name}{options}: {body}\n" for (options, body), name in self._names.items())
        return f"start: {start}\n" + "".join(rules)

    def rule(self, body: str, options: str = "") -> str:
        self._length += len(body)
        if self._length > _LONGEST:
            raise refusal(
                f"The grammar for this request would be over {_LONGEST:,} characters. Send fewer or smaller schemas."
            )
        return self._names.setdefault((options, body), f"rule{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(("", body), f"TEXT{len(self._names)}")

    def counting_rules(self, count: int, write: Callable[..., Sequence[str]]) -> str:
        """Rules that share 64 bits of state. `write` gets their names, and returns their bodies. The first starts."""
        names = [f"rule{len(self._names)}_{place}" for place in range(count)]
        for name, body in zip(names, write(*names), strict=True):
            self._names["::_", f"{body} // {name}"] = name
        return f"{names[0]}::0x0"

    def recursive(self, name: str, write: Callable[[str], str]) -> str:
        """A rule that refers to itself. `write` gets its name, and is called only the first time."""
        if name not in self._recursive:
            self._recursive.add(name)
            self._names["", write(name)] = name
        return name

    def is_token(self, marker: str) -> bool:
        return marker in self._token_ids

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
        return closed(enforceable(tool.parameters, is_strict=tool.is_strict))

    def text_through(self, marker: str, avoiding: Sequence[str] = (), *, bound: str | None = None) -> str:
        """Text that spells out neither this marker nor those to avoid, and then the marker. It must match `bound`."""
        text = f"{self.prose(dict.fromkeys([*avoiding, marker]))}?"
        if bound:
            text = self.terminal(f"({text}) & {bound}")
        body = f"{text} {self.marker(marker)}"
        return f"({body})" if self.is_token(marker) else self.rule(body, "[lazy]")

    def prose(self, markers: Iterable[str], starts: Iterable[str] = ()) -> str:
        """Some text that spells out none of the markers, and begins with none of the starts."""
        banned = [f"{ANY_TEXT} {self.literal(marker)}" for marker in markers]
        return self.text_unlike(banned + [f"{ANY_SPACE} {self.literal(start)}" for start in starts])

    def text_unlike(self, beginnings: Sequence[str]) -> str:
        """Some text that begins with nothing that these expressions match."""
        return self.terminal("/(?s:.+)/" + (f" & ~(({' | '.join(beginnings)}) {ANY_TEXT})" if beginnings else ""))
