"""The body of /v1/responses, and the chat that it stands for."""

from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from jaxserve.api.call import Json
from jaxserve.api.openai.schema import CHAT_ONLY, ChatBody, Effort
from jaxserve.api.responses.tools import TOOL_SEARCH, Toolbox, function_name
from jaxserve.api.translation import SharedFields, add_message, joined, unseal
from jaxserve.errors import InvalidRequestError
from jaxserve.text.chat import text_of
from jaxserve.text.content import parts_of

NAMES = {
    "messages.*": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    r"(tools\[\d+\])\.function": r"\1",
}
_STATELESS = "This server stores nothing. Send the whole conversation in input, with the earlier output items."

# Only the first two name anything that a reply here can hold.
type Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "message.input_image.image_url",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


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
    include: list[Includable] = field(default_factory=list)
    top_logprobs: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = field(default_factory=dict)
    store: bool = False
    """OpenAI's default is true, so it is accepted. The reply says false."""
    stream_options: dict[str, Any] | None = None
    """A stream always ends with its usage, and is never padded."""
    previous_response_id: str | None = None
    conversation: Any = None


def to_chat(body: ResponsesBody, toolbox: Toolbox) -> ChatBody:
    """The tools that `input` loads are added to the toolbox."""
    for name in "previous_response_id", "conversation":
        if getattr(body, name):
            raise InvalidRequestError(f"{name} is not supported. {_STATELESS}", name, code="unsupported_parameter")
    return body.as_chat(
        messages=_conversation(body, toolbox),
        max_completion_tokens=body.max_output_tokens,
        stop=body.stop,
        tools=toolbox.functions,
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text.format),
        reasoning_effort=body.reasoning.effort,
        logprobs=bool(body.top_logprobs or "message.output_text.logprobs" in body.include),
        top_logprobs=body.top_logprobs,
    )


def _conversation(body: ResponsesBody, toolbox: Toolbox) -> list[Json]:
    conversation: list[Json] = []
    if body.instructions:
        add_message(conversation, "system", content=body.instructions)
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for place, item in enumerate(items):
        name = f"input[{place}]"
        match {"type": "message"} | item:
            case {"type": "message", "role": "user" | "assistant" | "system" | "developer" as role}:
                role = "system" if role == "developer" else role
                for part in parts_of(item.get("content"), f"{name}.content"):
                    add_message(conversation, role, content=part)
            case {"type": "function_call", "call_id": str(), "name": str(function), "arguments": str(given)}:
                _add_call(conversation, item, function, given)
            case {"type": "custom_tool_call", "call_id": str(), "name": str(function), "input": str(given)}:
                _add_call(conversation, item, function, {"input": given})
            case {"type": "tool_search_call", "call_id": str()}:
                _add_call(conversation, item, TOOL_SEARCH, item.get("arguments"))
            case {"type": "tool_search_output", "call_id": str(call_id)}:
                found = toolbox.add_found(item.get("tools"), f"{name}.tools")
                conversation.append({"role": "tool", "tool_call_id": call_id, "content": found})
            case {
                "type": "function_call_output" | "custom_tool_call_output",
                "call_id": str(call_id),
                "output": output,
            }:
                result = parts_of(output, f"{name}.output")
                conversation.append({"role": "tool", "tool_call_id": call_id, "content": result})
            case {"type": "reasoning"}:
                if reasoning := _reasoning_of(item, name):
                    add_message(conversation, "assistant", reasoning=reasoning)
            case {"type": "item_reference"}:
                raise InvalidRequestError(f"{name} refers to a stored item. {_STATELESS}", name)
            case _:
                kinds = "a message with a role, reasoning, or a tool's call or output with a call_id"
                raise InvalidRequestError.expected(name, kinds, item)
    return joined(conversation)


def _add_call(conversation: list[Json], item: Json, function: str, arguments: Any) -> None:
    called = {"name": function_name(function, item.get("namespace")), "arguments": arguments}
    add_message(conversation, "assistant", tool_calls={"id": item["call_id"], "type": "function", "function": called})


def _reasoning_of(item: Json, name: str) -> str:
    if not item.get("content") and (reasoning := unseal(item.get("encrypted_content"))):
        return reasoning
    return text_of(item.get("content") or item.get("summary") or "", f"{name}.content")


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    match choice:
        case None | "none" | "auto" | "required":
            return choice
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": function_name(name, choice.get("namespace"))}}  # type: ignore[union-attr]
    allowed = 'none, auto, required or {"type": "function", "name": ...}'
    raise InvalidRequestError.expected("tool_choice", allowed, choice)


def _response_format(given: Json | None) -> Json | None:
    if not given or given.get("type") != "json_schema":
        return given
    if not isinstance(given.get("schema"), dict):
        raise InvalidRequestError.expected("text.format.schema", "a JSON Schema object", given.get("schema"))
    return {"type": "json_schema", "json_schema": given}
