"""Every kind of structured output, written as one kind of grammar: llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxserve.errors import InvalidRequestError
from jaxserve.sampling_params import StructuredOutputsParams

MAX_GBNF_RULES = 1000
"""The converter's time is quadratic in them."""

_WHITESPACE = r" |\n[ \t]{0,32}"
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_HOLD_SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_HOLD_SCHEMAS = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_CALENDAR = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}


def to_lark(wanted: StructuredOutputsParams) -> str:
    """A grammar with a `start` rule. Whether it compiles is not known yet."""
    if wanted.regex is not None:
        return f"start: /{regex_to_lark(wanted.regex, 'dw')}/\n"
    if wanted.choice is not None:
        # As one terminal, thousands of choices cost the parser no more than two do.
        choices = " | ".join(_literal(choice) for choice in wanted.choice)
        return f"start: ONE_CHOICE\nONE_CHOICE: {choices}\n"
    if wanted.grammar is not None:
        return _from_gbnf(wanted.grammar) if _GBNF_ROOT.search(wanted.grammar) else wanted.grammar + "\n"
    schema = {"type": "object"} if wanted.json_object else wanted.json
    whitespace = "" if wanted.disable_any_whitespace else wanted.whitespace_pattern
    if wanted.disable_additional_properties:
        schema = _rewritten(schema, _close)
    return f"start: {json_rule(schema, whitespace)}\n"


def json_rule(schema: dict[str, Any], whitespace: str | None = None) -> str:
    """The body of a rule for JSON that fits a schema. Its whitespace is bounded, so a model cannot pad for ever."""
    if "x-guidance" in schema:
        raise refusal("x-guidance is not supported in a schema. Use whitespace_pattern or disable_any_whitespace.")
    pattern = _WHITESPACE if whitespace is None else whitespace
    options = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    try:
        text = json.dumps(_rewritten(schema, _follow_the_calendar) | {"x-guidance": options}, separators=(",", ":"))
    except RecursionError:
        raise refusal("This schema is nested too deeply.") from None
    return f"%json {text}"


def refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(problem, "structured_outputs")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _from_gbnf(text: str) -> str:
    def spell_out(escape: re.Match[str]) -> str:  # The converter drops the leading zeros of these, which Lark needs.
        if not (digits := escape[1] or escape[2]):
            return escape[0]
        return f"\\x{code:02x}" if (code := int(digits, 16)) < 128 else chr(code).encode().decode()

    if (rules := text.count("::=")) > MAX_GBNF_RULES:
        raise refusal(f"This GBNF grammar has {rules:,} rules, and the limit is {MAX_GBNF_RULES:,}. Write it in Lark.")
    try:
        return gbnf_to_lark(_GBNF_ESCAPE.sub(spell_out, text))
    except Exception as error:  # The converter raises plain Exceptions.
        raise refusal(f"This GBNF grammar is not valid: {str(error)[:300]}") from error


def _rewritten(schema: Any, rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Apply `rewrite` to a schema and to each within it, but not to data such as a `const`."""
    if isinstance(schema, list):
        return [_rewritten(part, rewrite) for part in schema]
    if not isinstance(schema, dict):
        return schema
    parts = {key: _rewritten(schema[key], rewrite) for key in _HOLD_SCHEMAS if key in schema}
    for key in _HOLD_SCHEMAS_BY_NAME:
        if isinstance(schema.get(key), dict):
            parts[key] = {name: _rewritten(part, rewrite) for name, part in schema[key].items()}
    return rewrite(schema | parts)


def _close(schema: dict[str, Any]) -> dict[str, Any]:
    """An object that lists its properties, and says nothing of others, has no others."""
    if "properties" in schema or "patternProperties" in schema:
        return schema | {"additionalProperties": schema.get("additionalProperties", False)}
    return schema


def _follow_the_calendar(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance's own formats allow the year 0, a 61st second and any 29 February, which Python cannot parse."""
    if "pattern" in schema or not (pattern := _CALENDAR.get(str(schema.get("format")))):
        return schema
    return {key: value for key, value in schema.items() if key != "format"} | {"pattern": f"^{pattern}$"}
