"""The body of /v1/responses, and the chat that it stands for."""

from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from jaxserve.api.openai.reply import Json
from jaxserve.api.openai.schema import CHAT_ONLY, ChatBody, Effort
from jaxserve.api.translation import SharedFields, add_message, joined
from jaxserve.errors import InvalidRequestError, brief
from jaxserve.text.chat import text_of

NAMES = {
    "messages.*": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    r"(tools\[\d+\])\.function": r"\1",
}
_STATELESS = "This server stores nothing. Send the whole conversation in input, with the earlier output items."


class Reasoning(Struct):
    effort: Effort | None = None


class Text(Struct):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesBody(SharedFields, kw_only=True):
    UNSUPPORTED: ClassVar = CHAT_ONLY | {
        "background": (False,),
        **dict.fromkeys(("prompt", "context_management", "moderation"), ()),
    }

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stop: str | list[str] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    text: Text = field(default_factory=Text)
    reasoning: Reasoning = field(default_factory=Reasoning)
    include: list[str] = field(default_factory=list)
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = field(default_factory=dict)
    store: bool = False
    """OpenAI's default is true, so it is accepted. The reply says false."""
    stream_options: dict[str, Any] | None = None
    """A stream always ends with its usage, and is never padded."""
    previous_response_id: str | None = None
    conversation: Any = None

    def is_slow(self) -> bool:
        return bool(self.tools or self.text.format or self.structured_outputs)


def to_chat(body: ResponsesBody) -> ChatBody:
    for name in "previous_response_id", "conversation":
        if getattr(body, name):
            raise InvalidRequestError(f"{name} is not supported. {_STATELESS}", name, code="unsupported_parameter")
    return body.as_chat(
        messages=_conversation(body),
        max_completion_tokens=body.max_output_tokens,
        stop=body.stop,
        tools=[_tool(tool, f"tools[{place}]") for place, tool in enumerate(body.tools)],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text.format),
        reasoning_effort=body.reasoning.effort,
        logprobs=bool(body.top_logprobs or "message.output_text.logprobs" in body.include),
        top_logprobs=body.top_logprobs,
        **{"truncate_prompt_tokens": -1} if body.truncation == "auto" and not body.truncate_prompt_tokens else {},
    )


def _conversation(body: ResponsesBody) -> list[Json]:
    conversation: list[Json] = []
    if body.instructions:
        add_message(conversation, "system", content=body.instructions)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for place, item in enumerate(items):
        name = f"input[{place}]"
        match {"type": "message"} | item:
            case {"type": "message", "role": "user" | "assistant" | "system" | "developer" as role}:
                role = "system" if role == "developer" else role
                add_message(conversation, role, content=text_of(item.get("content"), f"{name}.content"))
            case {"type": "function_call", "call_id": str(call_id), "name": str(function), "arguments": str(given)}:
                call = {"id": call_id, "type": "function", "function": {"name": function, "arguments": given}}
                add_message(conversation, "assistant", tool_calls=call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                result = text_of(output, f"{name}.output")
                conversation.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"type": "reasoning"}:
                if reasoning := text_of(item.get("content") or item.get("summary") or "", f"{name}.content"):
                    add_message(conversation, "assistant", reasoning=reasoning)
            case {"type": "item_reference"}:
                raise InvalidRequestError(f"{name} refers to a stored item. {_STATELESS}", name)
            case _:
                kinds = "a message with a role, reasoning, or a function_call or function_call_output with a call_id"
                raise InvalidRequestError.expected(name, kinds, item)
    return joined(conversation)


def _tool(tool: Json, name: str) -> Json:
    if tool.get("type") != "function":
        raise InvalidRequestError(f"{name} is of type {brief(tool.get('type'))}, and only function tools work.", name)
    return {"type": "function", "function": {k: tool.get(k) for k in ("name", "description", "parameters", "strict")}}


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    match choice:
        case None | "none" | "auto" | "required":
            return choice
        case {"type": "function", "name": name} if isinstance(name, str):
            return {"type": "function", "function": {"name": name}}
    allowed = 'none, auto, required or {"type": "function", "name": ...}'
    raise InvalidRequestError.expected("tool_choice", allowed, choice)


def _response_format(given: Json | None) -> Json | None:
    if not given or given.get("type") != "json_schema":
        return given
    if not isinstance(given.get("schema"), dict):
        raise InvalidRequestError.expected("text.format.schema", "a JSON Schema object", given.get("schema"))
    return {"type": "json_schema", "json_schema": given}
