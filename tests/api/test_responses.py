"""/v1/responses, through OpenAI's SDK, with every reply and event checked against the SDK's own types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.samples import REASONS_AND_CALLS, SHOWS_ALL, Paint, X

TOOLS = [{"type": "function", "name": "f", "parameters": X}, {"type": "function", "name": "g"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def said(item):
    return item.type, item.status, item.arguments if item.type == "function_call" else item.content[0].text


def both_ways(client, **options):
    """A response, having checked that a stream's deltas, its finished items and its last event all agree with it."""
    options = {"model": "tiny", "input": "hi", "max_output_tokens": 200, "temperature": 0} | options
    whole = Response.model_validate(client.responses.create(**options).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in client.responses.create(**options, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output and list(map(said, done)) == list(map(said, whole.output))
    for item in done:
        assert "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id) == said(item)[2]
    assert events[-1].response.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_a_response_says_what_the_same_chat_says_and_reuses_its_cache(client):
    messages = [{"role": "system", "content": "Be brief. " * 4}, {"role": "user", "content": "hi"}]
    chat = client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=6, temperature=0, logprobs=True, top_logprobs=2
    )
    response = both_ways(client, instructions=messages[0]["content"], max_output_tokens=6, top_logprobs=2, store=True)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 6)
    assert response.usage.input_tokens_details.cached_tokens == (chat.usage.prompt_tokens - 1) // 16 * 16 > 0
    scores = [entry.logprob for entry in response.output[0].content[0].logprobs]
    assert scores == pytest.approx([entry.logprob for entry in chat.choices[0].logprobs.content], abs=1e-4)
    assert response.store is False


def test_the_sdk_parses_a_format_whole_and_streamed(client):
    options = {"model": "tiny", "input": "hi", "text_format": Paint, "extra_body": {"seed": 0}}
    with client.responses.stream(**options) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Paint) and streamed == client.responses.parse(**options).output_parsed


def test_a_named_function_is_called_with_valid_arguments(client):
    [call] = both_ways(client, tools=TOOLS, tool_choice={"type": "function", "name": "f"}).output
    assert call.name == "f" and json.loads(call.arguments)["x"] in (1, "é")


def test_reasoning_text_and_calls_are_items_that_go_back_in_as_one_turn(scripted):
    template, script = REASONS_AND_CALLS
    client = scripted(template + SHOWS_ALL, script)
    response = both_ways(client, tools=TOOLS)
    assert list(map(said, response.output)) == [
        ("reasoning", "completed", "Hm"),
        ("message", "completed", "So"),
        ("function_call", "completed", '{"x":1}'),
        ("function_call", "completed", "{}"),
    ]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    f, g = (call.call_id for call in response.output[2:])
    results = [{"type": "function_call_output", "call_id": call, "output": "ok"} for call in (f, g)]
    history = [{"role": "developer", "content": "B"}, {"role": "user", "content": "hi"}, *response.output, *results]
    client.responses.create(model="tiny", instructions="A", input=history, max_output_tokens=1)
    assert client.prompts[-1].endswith(
        f"[system||A\nB||][user||hi||][assistant|Hm|So||{f}f{{'x': 1}}{g}g{{}}][tool||ok|{f}|][tool||ok|{g}|]"
    )


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]", "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content", "only text"),
        ({"input": []}, "input", "input must be"),
        ({"input": "x " * 999}, "input", "maximum context"),
        ({"background": True}, "background", "not supported"),
        ({"extra_body": {"max_tokens": 5}}, "max_tokens", "not supported"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens must be"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]", "Only function"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name", r"tools\[0\].name must be"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "must be none"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "int"}}}}, "text.format", "text.format is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_the_client_sent_it(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        client.responses.create(**{"model": "tiny", "input": "hi", "stream": True} | fields)
    assert raised.value.param == param
