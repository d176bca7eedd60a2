"""The body of /v1/messages, and the chat that it stands for."""

from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from jaxserve.api.openai.reply import Json
from jaxserve.api.openai.schema import CHAT_ONLY, ChatBody, Effort, say_once
from jaxserve.api.service import Service
from jaxserve.api.translation import SharedFields, add_message, joined
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.text.chat import text_of

NAMES = {
    r"messages\[.*": "messages",
    "continue_final_message": "messages",
    "stop$": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
    r"(tools\[\d+\])\.function\.parameters": r"\1.input_schema",
    r"(tools\[\d+\])\.function": r"\1",
}


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(SharedFields, kw_only=True):
    UNSUPPORTED: ClassVar = CHAT_ONLY | dict.fromkeys(("container", "mcp_servers"), ())

    messages: list[Message]
    system: str | list[dict[str, Any]] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: Format | None = None
    """The older name of `output_config.format`."""

    def is_slow(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format or self.structured_outputs)


def to_chat(service: Service, body: MessagesBody) -> ChatBody:
    conversation, choice, form = _conversation(body), body.tool_choice, body.output_config.format or body.output_format
    last = conversation[-1]
    is_prefilled = last["role"] == "assistant" and "tool_calls" not in last
    if is_prefilled and not any(last.get("content", ())):
        conversation, is_prefilled = conversation[:-1], False
    named = {"type": "function", "function": {"name": choice.name}}
    return body.as_chat(
        messages=conversation,
        continue_final_message=is_prefilled,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=[_tool(tool, f"tools[{place}]") for place, tool in enumerate(body.tools)],
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=form and {"type": "json_schema", "json_schema": {"schema": form.schema}},
        **_reasoning_fields(service, body),
    )


def _reasoning_fields(service: Service, body: MessagesBody) -> Json:
    """Agents send these hints to every model, so one that cannot be followed is logged and not refused."""
    thinking, effort = body.thinking, body.output_config.effort
    if thinking and thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    fields: Json = {}
    if thinking:
        fields["chat_template_kwargs"] = {"enable_thinking": True} | (body.chat_template_kwargs or {})
        fields["include_reasoning"] = thinking.display != "omitted"
        if thinking.budget_tokens is not None:
            say_once(service.unknown_fields, "thinking.budget_tokens is not enforced: only max_tokens limits thinking.")
    if effort and service.dialect and service.dialect.reads("reasoning_effort"):
        fields["reasoning_effort"] = effort
    elif effort:
        say_once(service.unknown_fields, "output_config.effort has no effect: the chat template has no such setting.")
    return fields


def _conversation(body: MessagesBody) -> list[Json]:
    conversation: list[Json] = []
    if not body.messages:
        raise InvalidRequestError.expected("messages", "a list of at least one message", body.messages)
    if body.system:
        add_message(conversation, "system", content=text_of(body.system, "system"))
    for place, message in enumerate(body.messages):
        name, content = f"messages[{place}].content", message.content or ""
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            _add_block(conversation, message.role, block, name)
    return joined(conversation)


def _add_block(conversation: list[Json], role: str, block: Json, name: str) -> None:
    match role, block:
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(function), "input": dict(given)}:
            call = {"id": call_id, "type": "function", "function": {"name": function, "arguments": given}}
            add_message(conversation, role, tool_calls=call)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            result = ("Error: " if block.get("is_error") else "") + text_of(block.get("content") or "", name)
            conversation.append({"role": "tool", "tool_call_id": call_id, "content": result})
        case "assistant", {"type": "thinking", "thinking": str(thinking)}:
            add_message(conversation, role, reasoning=thinking)
        case "assistant", {"type": "redacted_thinking"}:  # Only the service that wrote it can read it.
            add_message(conversation, role)
        case _, {"type": "tool_use" | "tool_result" | "thinking" as kind}:
            raise InvalidRequestError(f"{name} has a {kind} block that lacks a field, or is not for a {role}.", name)
        case _:
            add_message(conversation, role, content=text_of([block], name))


def _tool(tool: Json, name: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InvalidRequestError(f"{name} is of type {brief(tool['type'])}, and only custom tools work.", name)
    function = {"name": tool.get("name"), "description": tool.get("description")}
    return {"function": function | {"parameters": tool.get("input_schema"), "strict": tool.get("strict")}}
