"""What becomes of tools whose schemas no grammar can hold. A strict one is refused, and any other still works."""

from collections.abc import Iterator
from dataclasses import replace

from jaxserve.api.context import Context
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.text.tools import Tool, ToolUse


def looser_uses(context: Context, use: ToolUse) -> Iterator[ToolUse]:
    """What to try in turn, once the grammar of `use` has been refused."""
    tools = {name: _checked(context, tool) for name, tool in use.tools.items()}
    yield replace(use, tools=tools)
    context.notify("A request's tools are too large for a grammar, so only strict ones are enforced.")
    yield replace(use, tools={name: tool if tool.is_strict else _unbound(tool) for name, tool in tools.items()})


def _checked(context: Context, tool: Tool) -> Tool:
    try:
        context.admission.check_schema(tool.parameters, is_strict=tool.is_strict)
    except InvalidRequestError as error:
        if tool.is_strict:
            raise InvalidRequestError(f"In tools, {brief(tool.name)} is not valid. {error}", "tools") from error
        context.notify(f"The tool {brief(tool.name)} may get any object as its arguments. {error}")
        return _unbound(tool)
    return tool


def _unbound(tool: Tool) -> Tool:
    return replace(tool, parameters={"type": "object"})
