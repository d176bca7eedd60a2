"""The several spellings of structured output, as one constraint whose errors name the field that it came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from jaxserve.api.openai.schema import GenerationBody
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.sampling_params import StructuredOutputsParams

_OWN = "structured_outputs"
_GUIDED = "json", "regex", "choice", "grammar"
_KEYS = [field.name for field in fields(StructuredOutputsParams)]


def asked_for(body: GenerationBody) -> dict[str, Any]:
    """The fields that ask for a constraint. One that is blank does not."""
    given = {
        "response_format": None if body.response_format in ({}, {"type": "text"}) else body.response_format,
        _OWN: {key: value for key, value in (body.structured_outputs or {}).items() if value is not None} or None,
        "guided_json": body.guided_json,
        "guided_regex": body.guided_regex,
        "guided_choice": body.guided_choice or None,
        "guided_grammar": body.guided_grammar,
    }
    return {name: value for name, value in given.items() if value is not None}


def read_constraint(body: GenerationBody) -> tuple[str | None, StructuredOutputsParams | None]:
    """The field that constrains the output, if one does, and what it asks for."""
    wanted = {name: options for name, value in asked_for(body).items() if (options := _options(name, value))}
    if body.guided_whitespace_pattern is not None:
        wanted.setdefault(_OWN, {})["whitespace_pattern"] = body.guided_whitespace_pattern
    if not wanted:
        return None, None
    # Beside a constraint in another field, structured_outputs may hold options for it.
    names = [name for name, options in wanted.items() if options.keys() & {*_GUIDED, "json_object"}] or [_OWN]
    if len(names) > 1:
        raise InvalidRequestError(f"{names[0]} and {names[1]} each constrain the output. Send one.", names[1])
    with blaming(names[0]):
        return names[0], StructuredOutputsParams(**wanted.get(_OWN, {}) | wanted[names[0]])


@contextmanager
def blaming(field: str | None) -> Iterator[None]:
    """Make the engine's complaint about a constraint name the field that the client sent."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param != _OWN or field in (None, _OWN):
            raise
        problem = str(error)
        for kind in _GUIDED:
            problem = problem.replace(f"{_OWN}.{kind}", "It")
        raise InvalidRequestError(f"{field} is not valid. {problem}", field, code=error.code) from error


def _options(name: str, value: Any) -> dict[str, Any]:
    if name == "response_format":
        return _format_options(value)
    if name != _OWN:
        return {name.removeprefix("guided_"): value}
    if unknown := [key for key in value if key not in _KEYS]:
        raise InvalidRequestError(f"{_OWN} has no key {brief(unknown[0])}. It takes {', '.join(_KEYS)}.", _OWN)
    return value


def _format_options(response_format: dict[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object", "schema": dict(schema)} | {
            "type": "json_schema",
            "json_schema": {"schema": dict(schema)},
        }:
            is_strict = isinstance(about := response_format.get("json_schema"), dict) and about.get("strict") is True
            return {"json": schema, "disable_fallback": True} if is_strict else {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
        case {"type": "json_schema"}:
            problem = "response_format of type json_schema needs a JSON Schema object in json_schema.schema."
            raise InvalidRequestError(problem, "response_format")
    problem = (
        f"response_format's type must be text, json_object or json_schema, and is {brief(response_format.get('type'))}."
    )
    raise InvalidRequestError(problem, "response_format")
