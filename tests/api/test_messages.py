"""/v1/messages, through Anthropic's SDK, with every reply and event checked against the SDK's own types."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.api.samples import CALLS, REASONS_AND_CALLS, SHOWS_ALL, Paint, X

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"name": "f", "input_schema": X}, {"name": "g", "input_schema": {"type": "object"}}]
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
PLAIN = {"model": "tiny", "messages": HELLO, "max_tokens": 200, "extra_body": {"temperature": 0}}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def through(scripted_client, key="none"):
    return anthropic.Anthropic(base_url="http://testserver", api_key=key, http_client=scripted_client.http)


def said(message):
    blocks = [block.to_dict() for block in message.content]
    return [(b["type"], b.get("thinking") or b.get("text") or b.get("input")) for b in blocks], message.stop_reason


def both_ways(client, **options):
    """A message, having checked that the SDK's stream helper puts the same one together."""
    whole = Message.model_validate(client.messages.create(**PLAIN | options).to_dict())
    with client.messages.stream(**PLAIN | options) as stream:
        streamed = stream.get_final_message()
    assert (said(streamed), streamed.stop_sequence) == (said(whole), whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_a_message_says_what_the_same_chat_says_and_its_usage_adds_up_to_the_count(claude, client):
    system = "Be kind. " * 4
    messages = [{"role": "system", "content": system}, *HELLO]
    chat = client.chat.completions.create(model="tiny", messages=messages, max_tokens=6, temperature=0)
    blocks = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
    message = both_ways(claude, system=blocks, max_tokens=6)
    assert said(message) == ([("text", chat.choices[0].message.content)], "max_tokens")
    count = claude.messages.count_tokens(model="tiny", system=system, messages=HELLO).input_tokens
    assert count == chat.usage.prompt_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert message.usage.cache_read_input_tokens > 0
    assert next(model.id for model in claude.models.list()) == "tiny"


def test_a_named_tool_is_used_and_counted(claude):
    options = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "f"}}
    message = both_ways(claude, **options)
    assert said(message) in [([("tool_use", {"x": x})], "tool_use") for x in (1, "é")]
    count = claude.messages.count_tokens(model="tiny", messages=HELLO, **options).input_tokens
    assert count == message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_the_sdk_parses_a_format(claude):
    assert isinstance(claude.messages.parse(**PLAIN, output_format=Paint).parsed_output, Paint)


def test_thinking_text_and_tool_uses_are_blocks_that_go_back_in_as_one_turn(scripted):
    template, script = REASONS_AND_CALLS
    client = through(inner := scripted(template + SHOWS_ALL, script))
    message = both_ways(client, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    assert said(message) == ([("thinking", "Hm"), ("text", "So"), ("tool_use", {"x": 1}), ("tool_use", {})], "tool_use")
    events = [EVENT.validate_python(e.to_dict()) for e in client.messages.create(**PLAIN, tools=TOOLS, stream=True)]
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    f, g = (block.id for block in message.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": f, "content": [{"type": "text", "text": "ok"}]},
        {"type": "tool_result", "tool_use_id": g, "content": "no", "is_error": True},
        {"type": "text", "text": "And?"},
    ]
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    client.messages.create(**PLAIN | {"messages": history, "max_tokens": 1})
    assert inner.prompts[-1].endswith(
        f"[assistant|Hm|So||{f}f{{'x': 1}}{g}g{{}}][tool||ok|{f}|][tool||Error: no|{g}|][user||And?||]"
    )


def test_thinking_is_switched_by_the_request_then_by_the_servers_default(scripted):
    template = "<think>{{ '</think>' if enable_thinking is false }}"
    client = through(scripted(template, "A</think>B", default_chat_template_kwargs={"enable_thinking": False}))
    assert said(both_ways(client))[0] == [("text", "A</think>B")]
    assert said(both_ways(client, thinking={"type": "adaptive"})) == ([("thinking", "A"), ("text", "B")], "end_turn")
    omitted = both_ways(client, thinking={"type": "adaptive", "display": "omitted"})
    assert said(omitted)[0] == [("thinking", None), ("text", "B")]
    inner = scripted(SHOWS_ALL, "C")
    through(inner).messages.create(
        **PLAIN | {"messages": [*HELLO, {"role": "assistant", "content": omitted.content}, *HELLO]}
    )
    assert "[assistant|A|B|" in inner.prompts[-1]
    assert said(both_ways(through(scripted(template, "A")), thinking={"type": "disabled"}))[0] == [("text", "A")]


def test_a_final_assistant_message_is_continued_up_to_a_stop_sequence(scripted):
    client = through(inner := scripted("END", "b, c, d"))
    message = both_ways(client, messages=[*HELLO, {"role": "assistant", "content": "a,"}], stop_sequences=[", d"])
    assert (inner.prompts[-1], message.stop_sequence) == ("a,", ", d")
    assert said(message) == ([("text", "b, c")], "stop_sequence")


def test_a_call_whose_arguments_are_cut_short_comes_back_as_text(scripted):
    client = through(scripted("", CALLS, tool_call_parser="hermes"))
    message = client.messages.create(**PLAIN, tools=TOOLS, stop_sequences=["1}"])
    assert said(message) == ([("text", 'f({"x":')], "stop_sequence")


def test_the_key_is_read_from_x_api_key_and_errors_have_anthropics_shape(scripted):
    inner = scripted("", "a", api_key=["secret"])
    assert through(inner, "secret").messages.create(**PLAIN).content[0].text == "a"
    for key, model, kind in ("wrong", "tiny", "authentication_error"), ("secret", "other", "not_found_error"):
        with pytest.raises(anthropic.APIStatusError) as raised:
            through(inner, key).messages.create(**PLAIN | {"model": model})
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
        assert raised.value.request_id


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (user(PICTURE), "'image', and this model reads only text"),
        (user({"type": "tool_result", "tool_use_id": "a", "content": [PICTURE]}), "reads only text"),
        (user({"type": "tool_result"}), "tool_result block that lacks a field"),
        ({"messages": []}, "messages must be"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages is not valid"),
        ({"stop_sequences": ["x"] * 257}, "stop_sequences "),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "only custom tools"),
        ({"tools": [{"name": "f", "input_schema": {"type": "array"}}]}, "tools[0].input_schema must be"),
        ({"tool_choice": {"type": "tool", "name": "h"}}, "not in tools"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "int"}}}}, "output_config.format"),
        ({"container": "c"}, "container is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_the_client_sent_it(claude, fields, words):
    with pytest.raises(anthropic.BadRequestError) as raised:
        claude.messages.create(**PLAIN | fields, stream=True)
    error = raised.value.body["error"]
    assert error["type"] == "invalid_request_error" and words in error["message"]
