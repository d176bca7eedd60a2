"""The members of an object whose schema does no more than list them. They may come in any order."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.schemas import asks_only
from jaxserve.text.grammars.json_schemas import Schema

_NEVER: tuple[Schema | bool, ...] = (False, {"enum": []})
"""The schemas that no value fits."""
_MOST_KEYS = 64  # Each has a bit of the rules' state, which says that it has been written.


class Members(NamedTuple):
    keys: list[str]
    """The required come first."""
    num_required: int
    is_open: bool
    """None is listed, and any key may have any value."""

    @classmethod
    def of(cls, schema: Schema, key_pattern: re.Pattern[str]) -> "Members | None":
        """None if the schema asks for more, or has a key that the notation cannot spell."""
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        others = schema.get("additionalProperties", True)
        if not asks_only(schema, "type", "properties", "required", "additionalProperties"):
            return None
        if not (isinstance(properties, dict) and isinstance(required, list)) or len(properties) > _MOST_KEYS:
            return None
        keys = [key for key, value in properties.items() if value not in _NEVER]
        keys.sort(key=lambda key: key not in required)
        if not all(map(key_pattern.fullmatch, keys)) or any(key not in keys for key in required):
            return None
        if not properties and others not in (True, False, {}):
            return None
        return cls(keys, num_required=len(set(required)), is_open=not properties and others is not False)

    @property
    def if_more(self) -> str:
        """The condition on a counting rule that a key is still unwritten."""
        return f" %if not(is_ones([0:{len(self.keys)}]))" if self.keys else ""

    @property
    def if_complete(self) -> str:
        return f" %if is_ones([0:{self.num_required}])" if self.num_required else ""

    def grammar(self, lark: Lark, members: Sequence[str], *, separator: str = "", ending: str) -> str:
        """`members` has an expression for each key with its value."""
        if not members:
            return ending

        def write(member: str, after: str) -> list[str]:
            options = [f"{each} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members)]
            return [" | ".join(options), f"{separator} {member}::_{self.if_more} | {ending}{self.if_complete}"]

        some = lark.counting_rules(2, write)
        return some if self.num_required else lark.either([some, ending])


def any_number(member: str, separator: str) -> str:
    return f"({member} ({separator} {member})*)?"
