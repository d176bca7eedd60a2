"""The body of /v1/messages, and the chat that it stands for."""

import re
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from jaxserve.api.anthropic.tools import Toolbox
from jaxserve.api.call import Json
from jaxserve.api.openai.schema import CHAT_ONLY, ChatBody, Effort
from jaxserve.api.translation import SharedFields, add_message, joined, unseal
from jaxserve.errors import InvalidRequestError
from jaxserve.text.chat import text_of
from jaxserve.text.content import parts_of

NAMES = {
    r"messages\[.*": "messages",
    "continue_final_message": "messages",
    "stop$": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "thinking",
    "thinking_token_budget": "thinking.budget_tokens",
    r"(tools\[\d+\])\.function\.parameters": r"\1.input_schema",
    r"(tools\[\d+\])\.function": r"\1",
}
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
"""Claude Code's note to Anthropic. It changes with each request, so nothing after it would be found in the cache."""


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


def to_chat(body: MessagesBody) -> ChatBody:
    toolbox, choice, form = Toolbox(body.tools), body.tool_choice, body.output_config.format or body.output_format
    conversation = _conversation(body, toolbox)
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
        tools=toolbox.offered(choice.name),
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=form and {"type": "json_schema", "json_schema": {"schema": form.schema, "strict": True}},
        **_reasoning_fields(body),
    )


def _reasoning_fields(body: MessagesBody) -> Json:
    thinking, effort = body.thinking, body.output_config.effort
    if thinking and thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    fields: Json = {"reasoning_effort": effort}
    if thinking:
        fields["chat_template_kwargs"] = {"enable_thinking": True} | (body.chat_template_kwargs or {})
        if thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = thinking.budget_tokens
    return fields


def _conversation(body: MessagesBody, toolbox: Toolbox) -> list[Json]:
    conversation: list[Json] = []
    if not body.messages:
        raise InvalidRequestError.expected("messages", "a list of at least one message", body.messages)
    if system := _BILLING_LINE.sub("", text_of(body.system or "", "system")):
        add_message(conversation, "system", content=system)
    for place, message in enumerate(body.messages):
        name, content = f"messages[{place}].content", message.content or ""
        for index, block in enumerate([{"type": "text", "text": content}] if isinstance(content, str) else content):
            _add_block(conversation, message.role, block, name, index, toolbox)
    return joined(conversation)


def _add_block(conversation: list[Json], role: str, block: Json, name: str, index: int, toolbox: Toolbox) -> None:
    match role, block:
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(function), "input": dict(given)}:
            call = {"id": call_id, "type": "function", "function": {"name": function, "arguments": given}}
            add_message(conversation, role, tool_calls=call)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            content = toolbox.with_references_spelt_out(block.get("content") or "")
            result = parts_of(content, f"{name}[{index}].content")
            if block.get("is_error"):
                result[:1] = [f"Error: {result[0]}"] if isinstance(result[0], str) else ["Error: ", result[0]]
            conversation.append({"role": "tool", "tool_call_id": call_id, "content": result})
        case "assistant", {"type": "thinking", "thinking": str(thinking)}:
            add_message(conversation, role, reasoning=thinking or unseal(block.get("signature")) or "")
        case "assistant", {"type": "redacted_thinking"}:  # Only the service that wrote it can read it.
            add_message(conversation, role)
        case _, {"type": "tool_use" | "tool_result" | "thinking" as kind}:
            raise InvalidRequestError(f"{name} has a {kind} block that lacks a field, or is not for a {role}.", name)
        case _:
            [part] = parts_of(toolbox.with_references_spelt_out([block]), name, index)
            add_message(conversation, role, content=part)
