"""What coding agents send and need. The shapes are those of Codex's and Claude Code's requests."""

import json
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.api.conftest import TURNS
from tests.api.samples import SHOWS_ALL, X

HELLO = [{"role": "user", "content": "hi"}]
HERMES = "{# <tool_call> </think> #}"
PATCH = {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"}}
CODEX_TOOLS = [
    PATCH,
    {"type": "web_search", "external_web_access": False},
    {"type": "namespace", "name": "mcp__git__", "description": "Git.", "tools": [{"type": "function", "name": "log"}]},
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": X},
]
CODEX_CALLS = "".join(
    f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
    for name, arguments in [("apply_patch", {"input": 'a\n"b"'}), ("mcp__git__log", {}), ("tool_search", {"x": 1})]
)


class Order(pydantic.BaseModel):
    tags: set[Literal["a"]] = pydantic.Field(max_length=1)
    counts: dict[Literal["a"], bool]
    file: Path = pydantic.Field(json_schema_extra={"maxLength": 2})


def tool(parameters, **more):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **more}}


def test_codexs_tools_come_back_as_the_kinds_that_it_declared(scripted):
    client = scripted(HERMES + "{{ tools | map(attribute='function.name') | join(' ') }}" + SHOWS_ALL, CODEX_CALLS)
    with client.responses.stream(model="tiny", input="hi", tools=CODEX_TOOLS) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        patch, log, search = output = stream.get_final_response().output
    assert (patch.type, patch.name, patch.input, deltas) == ("custom_tool_call", "apply_patch", 'a\n"b"', ['a\n"b"'])
    assert (log.type, log.namespace, log.name, log.arguments) == ("function_call", "mcp__git__", "log", "{}")
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"x": 1})
    assert "apply_patch mcp__git__log tool_search[" in client.prompts[-1]

    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "patched"},
        {"type": "function_call_output", "call_id": log.call_id, "output": "logged"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [{"type": "function", "name": "found"}]},
    ]
    items = [*HELLO, *(item.model_dump(exclude_none=True) for item in output), *results]
    client.responses.create(model="tiny", input=items, tools=CODEX_TOOLS, max_output_tokens=1)
    for shown in (
        "tool_search[",
        'function: {"name": "found"}',
        "apply_patch{'input': 'a\\n\"b\"'}",
        "mcp__git__log{}",
        "|patched|",
        "|logged|",
    ):
        assert shown in client.prompts[-1]


def test_reasoning_comes_back_from_its_encrypted_content_alone(scripted):
    client = scripted(HERMES + SHOWS_ALL, "<think>Hm é</think>So")
    options = {"model": "tiny", "include": ["reasoning.encrypted_content"]}
    thought, answer = client.responses.create(input="hi", **options).output
    kept = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    client.responses.create(input=[*HELLO, kept, answer.model_dump(), *HELLO], **options)
    assert "[assistant|Hm é|So|" in client.prompts[-1]
    with pytest.raises(openai.BadRequestError, match="include"):
        client.responses.create(model="tiny", input="hi", include=["everything"])


def test_claude_codes_billing_line_does_not_defeat_the_cache(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    for nonce in "1fdf3", "6d579":
        lines = f"x-anthropic-billing-header: cc_version=2.1.150; cch={nonce};", "You are an otter. " * 6
        system = [{"type": "text", "text": line} for line in lines]
        usage = client.messages.create(model="tiny", max_tokens=1, system=system, messages=HELLO).usage
    assert usage.input_tokens <= 16 < usage.cache_read_input_tokens


def test_a_deferred_tool_is_described_where_it_is_referenced_and_can_then_be_called(scripted):
    client = scripted("{{ tools | length if tools }}" + SHOWS_ALL, '{"name": "Edit", "arguments": {"x": 1}}')
    asked = {"type": "tool_use", "id": "a", "name": "ToolSearch", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Edit"}]}
    messages = [*HELLO, {"role": "assistant", "content": [asked]}, {"role": "user", "content": [found]}]
    tools = [{"name": "ToolSearch"}, {"name": "Edit", "input_schema": X, "defer_loading": True}]
    for history, kind in (HELLO, "text"), (messages, "tool_use"):
        reply = client.http.post("/v1/messages", json={"messages": history, "tools": tools}).json()
        assert reply["content"][0]["type"] == kind
        assert "1[user||hi" in client.prompts[-1]
    assert '[tool||You can now call this function: {"name": "Edit", "parameters"' in client.prompts[-1]


def test_under_auto_a_call_that_a_random_model_opens_is_valid(app_client, tiny_llm):
    """In GLM's format a tool's name and a newline open a call, and biases make the model write those."""
    name, newline = tiny_llm.get_tokenizer().encode("Z\n")
    offered = {"type": "function", "function": {"name": "Z", "parameters": X}}
    options = {"logit_bias": {name: 31, newline: 30}, "presence_penalty": 2, "temperature": 0, "max_tokens": 60}
    template = "{{ tools[0].function.name }}"
    reply = app_client(template, tool_call_parser="glm4").chat.completions.create(
        model="tiny", messages=HELLO, tools=[offered], parallel_tool_calls=False, **options
    )
    [call] = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["x"] in (1, "é")


def test_a_tool_with_pydantics_ordinary_types_works_unless_it_is_strict(app_client):
    client = app_client(TURNS)
    options = {"model": "tiny", "messages": HELLO, "tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    [choice] = client.chat.completions.create(tools=[tool(Order.model_json_schema())], **options).choices
    Order.model_validate_json(choice.message.tool_calls[0].function.arguments)
    with pytest.raises(openai.BadRequestError, match=r"'f'.*uniqueItems cannot be enforced in the field 'tags'"):
        client.chat.completions.create(tools=[tool(Order.model_json_schema(), strict=True)], **options)
    with pytest.raises(openai.BadRequestError, match="uniqueItems cannot be enforced in the field 'tags'"):
        client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Order)


def test_a_schema_that_does_not_compile_is_named_by_its_field_and_spoils_no_other_tool(client):
    faulty = {"properties": {"a": {"type": "string"}, "b": {"type": "str"}}}
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 2}
    assert client.chat.completions.create(tools=[tool(faulty)], **options).choices
    for fields in {"tools": [tool(faulty, strict=True)]}, {"extra_body": {"guided_json": faulty}}:
        with pytest.raises(openai.BadRequestError, match="The field 'b' cannot be enforced: failed to compile"):
            client.chat.completions.create(**fields, **options)


@pytest.fixture
def thinker(app_client, monkeypatch):
    """A model whose prompt opens its reasoning, and whose start token ends it."""
    from jaxserve.text.formats import detection

    monkeypatch.setattr(detection, "reasoning_format", lambda *_: detection.ThinkTags("<think>", "<|start|>"))
    return app_client("{{ messages[-1].content }}<think>")


@pytest.mark.parametrize(
    ("fields", "budget"), [({"thinking_token_budget": 5}, 5), ({"reasoning_effort": "none"}, 0)], ids=["5", "none"]
)
def test_reasoning_ends_at_its_budget_and_an_answer_follows(thinker, tiny_llm, fields, budget):
    letter = tiny_llm.get_tokenizer().convert_tokens_to_ids("z")
    body = {"messages": HELLO, "max_tokens": 9, "logit_bias": {letter: 100}, **fields}
    message = thinker.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert (message.get("reasoning", ""), message["content"]) == ("z" * budget, "z" * (8 - budget))


def test_anthropics_budget_and_effort_limit_thinking(thinker, tiny_llm, monkeypatch):
    monkeypatch.setattr("jaxserve.text.dialect._EFFORT_BUDGETS", {"low": 3})
    letter = tiny_llm.get_tokenizer().convert_tokens_to_ids("z")
    for fields in {"thinking": {"type": "enabled", "budget_tokens": 3}}, {"output_config": {"effort": "low"}}:
        body = {"messages": HELLO, "max_tokens": 6, "logit_bias": {letter: 100}, **fields}
        thought, answer = thinker.http.post("/v1/messages", json=body).json()["content"]
        assert (thought["thinking"], answer["text"]) == ("zzz", "zz")


def turn(number):
    return [{"role": "user", "content": f"Q{number} " + "x" * 60}, {"role": "assistant", "content": f"A{number}"}]


def round_of(number):
    call = {"type": "function_call", "call_id": f"c{number}", "name": "f", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": f"c{number}", "output": f"R{number} " + "x" * 60}]


def test_truncation_drops_whole_old_turns_and_keeps_the_instructions_and_the_question(scripted):
    client = scripted(SHOWS_ALL, "So")

    def prompt_for(items, **options):
        client.responses.create(model="tiny", instructions="Be brief.", input=items, truncation="auto", **options)
        return client.prompts[-1]

    assert prompt_for(HELLO, max_output_tokens=10**6).endswith("[system||Be brief.||][user||hi||]")
    for options in {}, {"max_output_tokens": 512}:
        prompt = prompt_for([*(item for number in range(9) for item in turn(number)), *HELLO], **options)
        assert "[system||Be brief.||][user||Q" in prompt and "Q0" not in prompt and prompt.endswith("A8||][user||hi||]")
        assert prompt.count("|Q") == prompt.count("|A") > 1
    prompt = prompt_for([*turn(0), *HELLO, *(item for number in range(9) for item in round_of(number))])
    assert "Be brief.||][user||hi||][assistant" in prompt and "R0" not in prompt and "R8" in prompt
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        prompt_for("x" * 600)
