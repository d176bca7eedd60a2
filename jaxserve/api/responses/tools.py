"""The several kinds of tool in /v1/responses, each shown to the model as a function."""

from typing import Any, NamedTuple

from jaxserve.api.call import Json
from jaxserve.api.translation import announce
from jaxserve.errors import InvalidRequestError, brief

TOOL_SEARCH = "tool_search"
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Declared(NamedTuple):
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str | None = None


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        """As a chat takes them."""
        self.lacks_web_search = False
        self._declared: dict[str, Declared] = {}
        for place, tool in enumerate(tools):
            self._add(tool, f"tools[{place}]")

    def declared(self, function: str) -> Declared:
        return self._declared.get(function, Declared("function", function))

    def add_found(self, tools: Any, field: str) -> str:
        """Take in what a client's tool search found. Returns the search's result, as the model is to read it."""
        if not isinstance(tools, list):
            raise InvalidRequestError.expected(field, "a list of tools", tools)
        found = Toolbox([])
        for tool in tools:
            found._add(tool, field)
        new = [each for each in found.functions if str(each["function"]["name"]) not in self._declared]
        self.functions += [each | {"is_deferred": True} for each in new]
        self._declared = found._declared | self._declared
        return "\n".join(announce(each["function"]) for each in found.functions) or "No tool was found."

    def _add(self, tool: Any, field: str, namespace: str | None = None) -> None:
        match tool:
            case {"type": "function" | "custom" as kind}:
                self._add_function(kind, tool, namespace)
            case {"type": "namespace", "name": str(name), "tools": list(members)} if namespace is None:
                first = len(self.functions)
                for member in members:
                    self._add(member, field, name)
                if isinstance(about := tool.get("description"), str) and members:
                    function = self.functions[first]["function"]
                    function["description"] = f"{about}\n\n{function['description'] or ''}".strip()
            case {"type": "tool_search", "execution": "client"}:
                self._add_function(TOOL_SEARCH, tool | {"name": TOOL_SEARCH}, None)
            case {"type": str(kind)} if kind.startswith("web_search"):  # Codex offers it to every model.
                self.lacks_web_search = True
            case _:
                kind = tool.get("type") if isinstance(tool, dict) else tool
                problem = f"{field} is of type {brief(kind)}. Only function, custom and namespace tools work."
                raise InvalidRequestError(problem, field)

    def _add_function(self, kind: str, tool: Json, namespace: str | None) -> None:
        function = {key: tool.get(key) for key in ("name", "description", "parameters", "strict")}
        if kind == "custom":
            function |= _for_free_text(tool)
        if isinstance(name := tool.get("name"), str):
            function["name"] = function_name(name, namespace)
            self._declared[function_name(name, namespace)] = Declared(kind, name, namespace)
        self.functions.append({"type": "function", "function": function})


def function_name(name: str, namespace: Any) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _for_free_text(tool: Json) -> Json:
    """Models are trained to call functions, so a custom tool's text is a function's one argument."""
    about = f"{tool.get('description') or ''}\n\nPass the whole text as the argument named input."
    match tool.get("format"):
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            text = {"type": "string", "pattern": f"^(?:{pattern})$"}
            return {"description": about.strip(), "parameters": _TEXT_INPUT | {"properties": {"input": text}}}
        case {"type": "grammar", "definition": str(grammar)}:
            about += f" It must follow this Lark grammar:\n{grammar}"
    return {"description": about.strip(), "parameters": _TEXT_INPUT}
