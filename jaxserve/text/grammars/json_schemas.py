"""Rewrites a JSON Schema in the keywords that llguidance enforces, and finds what cannot be said in them."""

import logging
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jaxserve.errors import InvalidRequestError, brief
from jaxserve.sampling_params import MAX_GRAMMAR_LENGTH
from jaxserve.text.grammars.patterns import without_look_aheads

logger = logging.getLogger(__name__)

type Schema = dict[str, Any]
type _Rewrite = Callable[[Schema, str], Schema]
"""Takes a schema, and the name of the field that it describes."""

_HOLD_SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_HOLD_SCHEMAS = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"
_NOTES = "title", "description", "default", "examples", "$comment"
_BEYOND_GRAMMARS = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties", "propertyNames"),
)
_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_MOST_NAMES = 1024
_LARGEST_BOUND = 10**18
_LONGEST_COUNTED = 4096
"""Counting takes several states of the lexer for each letter, and a request that runs out of them fails."""
_HEX = "[0-9a-f]"

# llguidance's own formats allow the year 0, a 61st second and any 29 February, which Python cannot parse.
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
}


def enforceable(root: Schema, *, is_strict: bool) -> Schema:
    """If a keyword is beyond any grammar, a strict schema is refused, and another is enforced without it."""
    room = MAX_GRAMMAR_LENGTH

    def rewrite(schema: Schema, field: str) -> Schema:
        nonlocal room
        schema = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
        schema = _with_plain_patterns(_with_known_format(_with_names_listed(schema, root)))
        schema = _with_reachable_bounds(schema)
        if isinstance(patterns := schema.get("patternProperties"), dict):
            room -= sum(map(len, patterns))
        if room < 0:  # Many objects can refer to one long list of names.
            raise InvalidRequestError(
                "This schema's patterns of names are too long for a grammar.", "structured_outputs"
            )
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if schema.get("not") == {}:  # As zod spells a value that never occurs.
            return {"enum": []}
        for keyword in _unenforceable_keywords(schema):
            problem = f"{keyword} cannot be enforced in {f'the field {brief(field)}' if field else 'the schema'}"
            if is_strict:
                raise InvalidRequestError(f"{problem}. Leave it out, or turn strict off.", "structured_outputs")
            _say_once(problem)
            del schema[keyword]
        if isinstance(most := schema.get("maxLength"), int) and most > _LONGEST_COUNTED and not is_strict:
            del schema["maxLength"]
            _say_once(f"maxLength is too large to be counted in the field {brief(field)}")
        if "oneOf" in schema and "anyOf" not in schema and not is_strict:  # Its cases may overlap.
            schema["anyOf"] = schema.pop("oneOf")
        return schema

    return _rewritten(root, rewrite, "")


def closed_throughout(root: Schema) -> Schema:
    """An object that lists its properties, and says nothing of others, has no others."""

    def close(schema: Schema, _: str) -> Schema:
        if "properties" in schema or "patternProperties" in schema:
            return {"additionalProperties": False} | schema
        return schema

    return _rewritten(root, close, "")


def resolve(reference: str, root: Schema) -> Any:
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(step) if isinstance(found, dict) else None
    return found


def length_quantifier(schema: Schema) -> str | None:
    """A string's bounds as a regular expression counts, such as `{1,4}`. None if they are not whole numbers."""
    counts = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    return f"{{{counts}}}" if re.fullmatch(r"\d+,\d*", counts) else None


@lru_cache(maxsize=1024)
def _say_once(problem: str) -> None:
    logger.warning("%s, so the output may break it, since the schema is not strict. This is said once.", problem)


def _rewritten(schema: Any, rewrite: _Rewrite, field: str) -> Any:
    """Apply `rewrite` to a schema and to each within it, but not to data such as a `const`."""
    if isinstance(schema, list):
        return [_rewritten(part, rewrite, field) for part in schema]
    if not isinstance(schema, dict):
        return schema
    parts = {key: _rewritten(schema[key], rewrite, field) for key in _HOLD_SCHEMAS if key in schema}
    for key in _HOLD_SCHEMAS_BY_NAME:
        if isinstance(schema.get(key), dict):
            prefix = f"{field}." if field else ""
            parts[key] = {name: _rewritten(part, rewrite, prefix + name) for name, part in schema[key].items()}
    return rewrite(schema | parts, field)


def _unenforceable_keywords(schema: Schema) -> list[str]:
    found = [keyword for keyword in _BEYOND_GRAMMARS if keyword in schema]
    if isinstance(schema.get("pattern"), str) and without_look_aheads(schema["pattern"]) is None:
        found.append("pattern")
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and any(key not in required for key in properties):
        found += [keyword for keyword in ("minProperties", "maxProperties") if keyword in schema]
    return found


def _with_known_format(schema: Schema) -> Schema:
    """A format that JSON Schema's validators do not know, such as pydantic's `path`, is only a note."""
    name = str(schema.get("format"))
    rest = {keyword: value for keyword, value in schema.items() if keyword != "format"}
    if name in _PATTERNS and "pattern" not in schema:
        return rest | {"pattern": f"^{_PATTERNS[name]}$"}
    return schema if name in _FORMATS else rest


def _with_reachable_bounds(schema: Schema) -> Schema:
    """zod gives a float the bounds of its type, and llguidance takes none that large."""
    signs = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
    return schema | {
        keyword: sign * _LARGEST_BOUND
        for keyword, sign in signs.items()
        if isinstance(schema.get(keyword), int | float) and sign * schema[keyword] > _LARGEST_BOUND
    }


def _with_plain_patterns(schema: Schema) -> Schema:
    pattern, others = schema.get("pattern"), schema.get("allOf", [])
    parts = without_look_aheads(pattern) if isinstance(pattern, str) and isinstance(others, list) else None
    if not parts or parts == [pattern]:
        return schema
    return schema | {"pattern": parts[0], "allOf": [*others, *({"pattern": part} for part in parts[1:])]}


def _with_names_listed(schema: Schema, root: Schema) -> Schema:
    """Says `propertyNames` with `patternProperties`, where that is possible."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and isinstance(names.get("$ref"), str):
        names = resolve(names["$ref"], root)
    if not isinstance(names, dict):
        return schema
    names = _with_known_format({key: value for key, value in names.items() if key not in (*_NOTES, "type")})
    rest = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
    if not names:
        return rest
    if schema.get("properties") or schema.get("patternProperties"):
        return schema
    if (pattern := _pattern_of_names(names)) is None:
        return schema
    values = schema.get("additionalProperties", True)
    return rest | {"patternProperties": {pattern: values}, "additionalProperties": False}


def _pattern_of_names(names: Schema) -> str | None:
    match names:
        case {"const": name} if len(names) == 1:
            return f"^{re.escape(str(name))}$"
        case {"enum": list(listed)} if len(names) == 1 and 0 < len(listed) <= _MOST_NAMES:
            return f"^(?:{'|'.join(re.escape(str(name)) for name in listed)})$"
        case {"pattern": str(pattern)} if names.keys() <= {"pattern", "format"}:
            return pattern if without_look_aheads(pattern) == [pattern] else None
    if names.keys() <= {"minLength", "maxLength"} and (quantifier := length_quantifier(names)):
        return rf"^[\s\S]{quantifier}$"
    return None
