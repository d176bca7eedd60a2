"""The tools that a request offers, and what it lets the model do with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.errors import InvalidRequestError, brief
from jaxserve.text.grammars.json_schemas import Schema

MAX_TOOLS = 512
NAME = re.compile(r"[\w.:/-]{1,128}")
NAME_LETTERS = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    parameters: Schema
    is_strict: bool
    is_deferred: bool = False
    """Whether a message describes it, so that loading it leaves the start of the prompt as it was."""
    description: dict[str, Any]
    """The whole tool in OpenAI's shape, which is the one that templates expect."""


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    tools: Mapping[str, Tool]
    """Those that may be called, by name."""
    is_required: bool = False
    is_parallel: bool = True

    def parameters_of(self, name: str) -> Schema:
        """A model may name a tool that was not offered."""
        return self.tools[name].parameters if name in self.tools else {}


def read_tools(tools: Any) -> dict[str, Tool]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InvalidRequestError.expected("tools", f"a list of at most {MAX_TOOLS} tools", tools)
    by_name: dict[str, Tool] = {}
    for place, given in enumerate(tools):
        tool = _read_tool(given, f"tools[{place}]")
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InvalidRequestError(f"Two tools are named {brief(tool.name)}. Rename one.", f"tools[{place}]")
    return by_name


def read_choice(tools: Mapping[str, Tool], choice: Any, *, is_parallel: bool) -> ToolUse | None:
    """What OpenAI's `tool_choice` allows. None if that is no call at all."""
    match choice:
        case "none":
            return None
        case None | "auto":
            return ToolUse(tools=tools, is_parallel=is_parallel) if tools else None
        case "required":
            if not tools:
                raise InvalidRequestError("tool_choice requires a call, and tools is empty.", "tool_choice")
            return ToolUse(tools=tools, is_required=True, is_parallel=is_parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in tools:
                raise InvalidRequestError(f"tool_choice names {brief(name)}, which is not in tools.", "tool_choice")
            return ToolUse(tools={name: tools[name]}, is_required=True, is_parallel=False)
    allowed = 'none, auto, required or {"type": "function", "function": {"name": ...}}'
    raise InvalidRequestError.expected("tool_choice", allowed, choice)


def _read_tool(tool: Any, field: str) -> Tool:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    if not is_function or not isinstance(tool.get("function"), Mapping):
        raise InvalidRequestError.expected(field, 'of the form {"type": "function", "function": {...}}', tool)
    function = {key: value for key, value in tool["function"].items() if value is not None}
    name, parameters = function.get("name"), function.get("parameters") or {"properties": {}}
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidRequestError.expected(f"{field}.function.name", "1 to 128 letters, digits or any of _-.:/", name)
    for key, kind, what in ("description", str, "text"), ("strict", bool, "true or false"):
        if key in function and not isinstance(function[key], kind):
            raise InvalidRequestError.expected(f"{field}.function.{key}", what, function[key])
    if not (
        isinstance(parameters, dict)
        and parameters.get("type", "object") == "object"
        and isinstance(parameters.get("properties", {}), dict)
        and isinstance(required := parameters.get("required", []), list)
        and all(isinstance(key, str) for key in required)
    ):
        raise InvalidRequestError.expected(f"{field}.function.parameters", "the JSON Schema of an object", parameters)
    return Tool(
        name=name,
        parameters=parameters | {"type": "object"},
        is_strict=function.get("strict", False),
        is_deferred=tool.get("is_deferred") is True,
        description={"type": "function", "function": function},
    )
