"""Every kind of structured output, written as one kind of grammar: llguidance's dialect of Lark."""

import json
import re
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxserve.errors import InvalidRequestError
from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.grammars.json_schemas import closed_throughout, enforceable

MAX_GBNF_RULES = 1000
"""The converter's time is quadratic in them."""

_WHITESPACE = r" |\n[ \t]{0,32}"
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")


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
    schema = enforceable({"type": "object"} if wanted.json_object else wanted.json, is_strict=wanted.disable_fallback)
    whitespace = "" if wanted.disable_any_whitespace else wanted.whitespace_pattern
    if wanted.disable_additional_properties:
        schema = closed_throughout(schema)
    return f"start: {json_rule(schema, whitespace)}\n"


def json_rule(schema: dict[str, Any], whitespace: str | None = None) -> str:
    """The body of a rule for JSON that fits a schema. Its whitespace is bounded, so a model cannot pad for ever."""
    if "x-guidance" in schema:
        raise refusal("x-guidance is not supported in a schema. Use whitespace_pattern or disable_any_whitespace.")
    pattern = _WHITESPACE if whitespace is None else whitespace
    options = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    text = json.dumps(schema | {"x-guidance": options}, separators=(",", ":"))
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
