"""Gets tools, earlier calls and their results into a prompt, whichever of those the chat template knows of."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxserve.text.chat import SIGN, ChatTemplate
from jaxserve.text.formats.base import CallFormat, Conversation
from jaxserve.text.formats.history import calls_of
from jaxserve.text.tools import Tool, read_tools
from jaxserve.text.turns import QUESTION, SYSTEM_ROLES, Turns, round_of_calls

_PROBES = read_tools([{"function": {"name": SIGN, "description": "", "parameters": {"properties": {}}}}])
_BARE_PROBES = read_tools([{"function": {"name": SIGN, "parameters": {"properties": {"a": {"type": "string"}}}}}])


class ToolPrompt:
    """What a template can do is found by trying it."""

    def __init__(self, template: ChatTemplate, calls: CallFormat) -> None:
        self._template, self._calls = template, calls
        self._turns = Turns(template, calls)

    def arrange(self, conversation: Conversation, tools: Mapping[str, Tool]) -> dict[str, Any]:
        """The template's variables for this conversation."""
        variables = self._with_calls_and_tools(conversation, tools)
        return variables | {"messages": self._turns.fit(variables["messages"])}

    def _with_calls_and_tools(self, conversation: Conversation, tools: Mapping[str, Tool]) -> dict[str, Any]:
        if any("tool_calls" in message or message["role"] == "tool" for message in conversation):
            conversation = self._calls.adapt(conversation) if self._shows_calls else self._as_text(conversation)
        if not tools:
            return {"messages": conversation}
        if self._shows_tools:
            if self._needs_descriptions:
                tools = {name: _described_throughout(tool) for name, tool in tools.items()}
            return {"messages": conversation, "tools": list(map(self._calls.describe, tools.values()))}
        if self._shows_tools_of_message:
            return {"messages": self._with_tools(conversation, tools)}
        return {"messages": self._with_instructions(conversation, tools)}

    @cached_property
    def _shows_tools(self) -> bool:
        return self._template.shows([QUESTION], tools=list(map(self._calls.describe, _PROBES.values())))

    @cached_property
    def _needs_descriptions(self) -> bool:
        return not self._template.shows([QUESTION], tools=list(map(self._calls.describe, _BARE_PROBES.values())))

    @cached_property
    def _shows_tools_of_message(self) -> bool:
        return self._template.shows(self._with_tools([QUESTION], _PROBES))

    @cached_property
    def _shows_calls(self) -> bool:
        return self._template.shows(self._calls.adapt(round_of_calls(SIGN)))

    def _with_tools(self, conversation: Conversation, tools: Mapping[str, Tool]) -> Conversation:
        first, *rest = _led_by_system(conversation)
        return [first | self._calls.describe_in_message(tools.values()), *rest]

    def _with_instructions(self, conversation: Conversation, tools: Mapping[str, Tool]) -> Conversation:
        functions = [tool.description["function"] for tool in tools.values()]
        instructions = "\n".join(
            [
                "You can call these functions:",
                *(json.dumps(function, ensure_ascii=False) for function in functions),
                "To call one, reply in exactly this form, with nothing else:",
                self._calls.write([("function_name", {"parameter_name": "value"})]),
                "You will then be given its result. If you need no function, reply in words.",
            ]
        )
        first, *rest = _led_by_system(conversation)
        parts = [first["content"], instructions]
        return [first | {"content": "\n\n".join(filter(None, parts))}, *rest]

    def _as_text(self, conversation: Conversation) -> Conversation:
        """Calls as the assistant's words and results as the user's, with the two still taking turns."""
        told: Conversation = []
        names: dict[str, str] = {}
        follows_result = False
        for message in conversation:
            role, content = message["role"], message["content"]
            if calls := calls_of(message):
                names |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}
                told.append({"role": role, "content": "\n".join(filter(None, [content, self._calls.write(calls)]))})
            elif role == "tool" or (role == "user" and follows_result):
                if role == "tool":
                    content = f"The result of {names.get(str(message.get('tool_call_id')), 'the call')}: {content}"
                if told and told[-1]["role"] == "user":
                    content = f"{told.pop()['content']}\n\n{content}"
                told.append({"role": "user", "content": content})
            else:
                told.append(message)
            follows_result = role == "tool"
        return told


def _described_throughout(tool: Tool) -> Tool:
    """With a description, if only an empty one, for the function and for each of its parameters."""
    properties = {
        name: {"description": ""} | schema if isinstance(schema, dict) else schema
        for name, schema in tool.description["function"].get("parameters", {}).get("properties", {}).items()
    }
    function = {"description": ""} | tool.description["function"]
    function["parameters"] = function.get("parameters", {}) | {"properties": properties}
    return replace(tool, description=tool.description | {"function": function})


def _led_by_system(conversation: Conversation) -> Conversation:
    is_led = conversation[0]["role"] in SYSTEM_ROLES
    return conversation if is_led else [{"role": "system", "content": ""}, *conversation]
