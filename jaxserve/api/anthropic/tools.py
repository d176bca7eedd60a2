"""The tools of /v1/messages. One with `defer_loading` is offered only once a `tool_reference` has named it."""

from typing import Any

from jaxserve.api.call import Json
from jaxserve.api.translation import announce
from jaxserve.errors import InvalidRequestError, brief


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self._tools = tools
        self._functions = [_function(tool, f"tools[{place}]") for place, tool in enumerate(tools)]
        self._referenced: set[str] = set()

    def with_references_spelt_out(self, content: Any) -> Any:
        return list(map(self._spelt_out, content)) if isinstance(content, list) else content

    def offered(self, chosen: str) -> list[Json]:
        """As a chat takes them, once every message has been read. `chosen` is the tool that the request names."""
        offered: list[Json] = []
        for tool, function in zip(self._tools, self._functions, strict=True):
            if not tool.get("defer_loading") or function["name"] == chosen:
                offered.append({"function": function})
            elif str(function["name"]) in self._referenced:
                offered.append({"function": function, "is_deferred": True})
        return offered

    def _spelt_out(self, block: Any) -> Any:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                self._referenced.add(name)
                function = next((each for each in self._functions if each["name"] == name), None)
                return announce(function) if function else f"The tool {name} is no longer available."
        return block


def _function(tool: Json, field: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InvalidRequestError(f"{field} is of type {brief(tool['type'])}, and only custom tools work.", field)
    function = {"name": tool.get("name"), "description": tool.get("description")}
    return function | {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}
