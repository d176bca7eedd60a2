"""What formats need to know of a tool's JSON Schema. Whether it is valid is for the grammar compiler to say."""

from typing import Any

from jaxserve.text.grammars.json_schemas import Schema, resolve

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def asks_only(schema: Any, *keywords: str) -> bool:
    """Whether a schema has no keywords but these, and those that constrain nothing."""
    return isinstance(schema, dict) and schema.keys() <= _NOTES.union(keywords)


def closed(schema: Schema) -> Schema:
    """Where a schema lists an object's properties and is silent on others, allow no others."""
    listed = schema.get("properties")
    is_plain = listed is not None and asks_only(schema, "type", "properties", "required")
    if is_plain and all(key in schema["properties"] for key in schema.get("required", ())):
        return schema | {"additionalProperties": False}
    return schema


def embedded(schema: Any, pointer: str) -> Any:
    """A schema whose references still hold once it sits at `pointer` in another."""
    if not isinstance(schema, dict):
        return [embedded(item, pointer) for item in schema] if isinstance(schema, list) else schema
    moved: Schema = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.startswith("#"):
            moved[keyword] = pointer + value[1:]
        elif keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            moved[keyword] = {name: embedded(part, pointer) for name, part in value.items()}
        elif keyword not in ("$id", "$schema"):
            moved[keyword] = value if keyword in ("const", "enum") else embedded(value, pointer)
    return moved


def standing_alone(part: Any, root: Schema) -> Schema:
    """A part of a schema, with whatever it refers to."""
    moved = embedded(part, "#/$defs/root")
    if moved != part:
        return {"allOf": [moved], "$defs": {"root": embedded(root, "#/$defs/root")}}
    return part if isinstance(part, dict) else {"allOf": [part]}


def property_schema(root: Schema, key: str) -> Schema:
    return standing_alone(root["properties"][key], root)


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names, through references and unions. Empty if it names none."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        match schema:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"enum": list(values)}:
                types.update(map(type_of, values))
            case {"const": value}:
                types.add(type_of(value))
            case {"$ref": str(reference)}:
                pending.append(resolve(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
                pending += options
    return types
