"""Tools, reasoning and structured output on the wire. The model is random, so grammars make it say what we need."""

import json
import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.api.samples import CALLS, REASONS_AND_CALLS, Paint

HELLO = [{"role": "user", "content": "hi"}]
F = {"name": "f", "parameters": {"properties": {"x": {"enum": [1, "é"]}}, "required": ["x"]}}
TOOLS = [{"type": "function", "function": F}, {"type": "function", "function": {"name": "g"}}]


def both_ways(client, **options):
    """A reply's choices, having checked that the SDK's stream helper puts the same ones together."""
    options = {"model": "tiny", "messages": HELLO, "seed": 0, "max_tokens": 200} | options
    whole = client.chat.completions.create(**options).choices
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    assert list(map(summary, state.current_completion_snapshot.choices)) == list(map(summary, whole))
    return whole


def summary(choice):
    message = choice.message
    calls = [(call.type, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = [getattr(message, name, None) for name in ("reasoning", "reasoning_content")]
    return choice.finish_reason, message.content or None, reasoning, calls


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "nø"]}}, "yes|nø"),
        ({"structured_outputs": {"regex": "[a-c]{3}"}}, "[a-c]{3}"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]'}}, r"a\d"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_choice": ["yes", "nø"]}, "yes|nø"),
        ({"guided_regex": "[a-c]{3}"}, "[a-c]{3}"),
        ({"guided_grammar": 'start: "a" /[0-9]/'}, r"a\d"),
        ({"guided_json": '{"const": [1, 2]}', "structured_outputs": {"disable_any_whitespace": True}}, r"\[1,2\]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [7, 8]}}}}, "7|8"),
    ],
    ids=range(9),
)
def test_every_spelling_of_a_constraint_binds_chats_and_completions(client, fields, pattern):
    options = {"model": "tiny", "seed": 0, "extra_body": fields}
    [chat] = client.chat.completions.create(messages=HELLO, max_tokens=16, **options).choices
    completions = client.completions.create(prompt=["a", "b"], **options).choices
    for text in chat.message.content, *(choice.text for choice in completions):
        assert re.fullmatch(pattern, text)


def test_the_sdk_parses_a_reply_into_its_pydantic_model(client):
    [choice] = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Paint, seed=0).choices
    assert isinstance(choice.message.parsed, Paint)


def test_json_that_runs_out_of_tokens_finishes_with_length(client):
    [choice] = both_ways(client, response_format={"type": "json_object"}, max_tokens=1)
    assert (choice.message.content, choice.finish_reason) == ("{", "length")


def test_a_required_call_is_whole_and_valid_in_every_choice(client):
    for choice in both_ways(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=2):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        made = call.function.name, json.loads(call.function.arguments)
        assert made in [("f", {"x": 1}), ("f", {"x": "é"}), ("g", {})]


def test_a_named_call_streams_its_id_and_name_once_and_an_index_every_time(client):
    named = {"type": "function", "function": {"name": "f"}}
    with client.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS, tool_choice=named, seed=0) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    first, *rest = [part for delta in deltas for part in delta.tool_calls or ()]
    assert (first.index, first.id, first.type, first.function.name) == (0, call.id, "function", "f")
    assert all((part.index, part.id, part.type, part.function.name) == (0, None, None, None) for part in rest)
    assert json.loads(call.function.arguments)["x"] in (1, "é")


def test_tokenize_renders_tools_as_a_chat_does_and_tool_choice_none_hides_them(http):
    def prompt(**fields):
        body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True, **fields}
        return http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]

    with_tools = http.post("/tokenize", json={"messages": HELLO, "tools": TOOLS}).json()["tokens"]
    assert with_tools == prompt(tools=TOOLS) != prompt() == prompt(tools=TOOLS, tool_choice="none")


def test_reasoning_content_and_parallel_calls_come_apart(scripted):
    client = scripted(*REASONS_AND_CALLS)
    [choice] = both_ways(client, tools=TOOLS)
    assert summary(choice) == (
        "tool_calls",
        "So",
        ["Hm", "Hm"],
        [("function", "f", '{"x":1}'), ("function", "g", "{}")],
    )
    assert len({call.id for call in choice.message.tool_calls}) == 2
    [choice] = both_ways(client, tools=TOOLS, stop=["Hm"], extra_body={"include_reasoning": False})
    assert summary(choice)[:3] == ("tool_calls", "So", [None, None])


@pytest.mark.parametrize(
    ("stop", "content", "calls"), [('"arg', '<tool_call>{"name":"f",', []), ("1}", None, [("function", "f", '{"x":')])]
)
def test_a_call_that_is_cut_short_loses_no_text_and_is_not_reported_as_finished(scripted, stop, content, calls):
    [choice] = both_ways(scripted("", CALLS, tool_call_parser="hermes"), tools=TOOLS, stop=stop)
    assert summary(choice) == ("stop", content, [None, None], calls)


def test_a_template_may_open_the_reasoning_and_a_request_may_switch_it_off(scripted):
    client = scripted("<think>{{ '</think>' if enable_thinking is false }}", "A</think>B")
    assert summary(both_ways(client)[0])[1:3] == ("B", ["A", "A"])
    for off in {"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}:
        assert summary(both_ways(client, **off)[0])[1:3] == ("A</think>B", [None, None])


def test_a_marker_that_is_a_special_token_reaches_the_parser(scripted):
    client = scripted("{# <|channel|> #}", "<|start|>assistant<|channel|>final<|message|>Hi")
    assert both_ways(client)[0].message.content == "Hi"


def test_tool_choice_auto_can_be_switched_off(scripted):
    client = scripted("", "a", enable_auto_tool_choice=False)
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS}
    assert client.chat.completions.create(**options, tool_choice="required").choices
    with pytest.raises(openai.BadRequestError, match="no-enable-auto-tool-choice"):
        client.chat.completions.create(**options)
