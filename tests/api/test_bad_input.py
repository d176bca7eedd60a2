import json
import os
from itertools import product

import pytest
import schemathesis
from hypothesis import given, settings

from jaxserve.api.intake.body import MAX_BODY_BYTES, MAX_DEPTH
from tests.tiny_model import VOCAB_SIZE

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PLAIN = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2},
    TEXT: {"prompt": "hi", "max_tokens": 2},
}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_TYPE = {"type": "object", "properties": {"age": {"type": "int"}}, "required": ["age"]}
BAD_PATTERN = {"type": "object", "properties": {"code": {"type": "string", "pattern": "([a-z"}}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def post(http, path, change):
    return http.post(path, content=json.dumps(PLAIN[path] | change))


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        *[(CHAT, "temperature", value) for value in (-0.5, "hot", float("nan"), float("inf"), [1])],
        *[
            (CHAT, "messages", value)
            for value in ([], None, "hi", [5], [{}], user(None), user(5), user([{}]), user("x " * 999))
        ],
        (CHAT, "messages", user([{"type": "image_url", "image_url": {"url": "data:,"}}])),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}]),
        *[
            (CHAT, "logit_bias", value)
            for value in ({str(VOCAB_SIZE): 1}, {"pear": 1}, {"-1": 1}, {"1": None}, {"9" * 5000: 1})
        ],
        *[(CHAT, "top_logprobs", value) for value in (60000, -1, 2)],
        *[(CHAT, "n", 0), (CHAT, "n", 10**6), (CHAT, "seed", 2**64 + 5), (CHAT, "max_completion_tokens", -5)],
        *[(CHAT, "tools", value) for value in ([TOOL, TOOL], [{"type": "custom"}], [{"function": {"name": "a b"}}])],
        (CHAT, "tools", [{"function": {"name": "f", "parameters": {"type": "array"}}}]),
        (CHAT, "tools", [{"function": {"name": "f", "parameters": BAD_TYPE, "strict": True}}]),
        *[(CHAT, "tool_choice", value) for value in ("required", "any", TOOL)],
        (CHAT, "reasoning_effort", "lots"),
        (CHAT, "thinking_token_budget", -2),
        *[(CHAT, "response_format", value) for value in ({"type": "xml"}, {"type": "json_schema"})],
        *[(CHAT, "response_format", json_schema(schema)) for schema in (BAD_TYPE, BAD_PATTERN)],
        *[(TEXT, "structured_outputs", value) for value in ({"regex": "a", "choice": ["a"]}, {"re": "a"}, {"json": 5})],
        *[(TEXT, "guided_json", "{"), (TEXT, "guided_choice", [1]), (TEXT, "guided_grammar", "start: missing")],
        (TEXT, "tools", [TOOL]),
        *[
            (CHAT, "guided_regex", "(a"),
            (CHAT, "chat_template", "{{ 1 }}"),
            (CHAT, "chat_template_kwargs", {"messages": []}),
        ],
        *[
            (TEXT, "prompt", value)
            for value in ("", [], [[]], None, 5, [5, VOCAB_SIZE], [-1], [5, "x"], [2**70], [5] * 512)
        ],
        *[(TEXT, "prompt", ["fine", ""]), (TEXT, "prompt", ["x"] * 4097), (TEXT, "prompt", [[[5]]])],
        *[(TEXT, "top_k", 0.3), (TEXT, "min_tokens", 20), (TEXT, "logprobs", 21), (TEXT, "stop", ["x"] * 257)],
        *[
            (TEXT, "suffix", "x"),
            (TEXT, "best_of", 3),
            (TEXT, "priority", 2**70),
            (TEXT, "stop_token_ids", [VOCAB_SIZE]),
        ],
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_gets_a_400_that_names_it_before_any_stream_starts(http, path, field, value, stream):
    response = post(http, path, {field: value, "stream": stream})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(field)
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert len(response.text) < 600


@pytest.mark.parametrize(
    "change",
    [
        dict.fromkeys(
            ["temperature", "n", "stop", "seed", "stream", "stream_options", "logprobs", "logit_bias", "model"]
        ),
        {
            "tools": [],
            "tool_choice": "none",
            "response_format": {"type": "text"},
            "stop": [],
            "logit_bias": {},
            "user": "",
        },
        {"store": False, "service_tier": "auto", "stop": "", "top_k": -1, "max_tokens": 2.0},
        {"messages": user("half an emoji \ud83d"), "stop": ["\udc00"]},
        {"messages": user(""), "top_p": 0, "seed": 2**64 - 1, "top_k": 10**15},
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *user("\0")]},
        {
            "presence_penalty": -2,
            "frequency_penalty": 2,
            "logit_bias": {"0": -100, str(VOCAB_SIZE - 1): 100},
            "logprobs": True,
        },
        {"response_format": json_schema({"type": "array", "items": {"$ref": "#"}}), "structured_outputs": {}},
        {"response_format": {"type": "json_object"}, "guided_choice": [], "reasoning_effort": "none"},
        {"tools": [TOOL], "tool_choice": "none", "parallel_tool_calls": False},
        {"prompt_logprobs": 2, "stream": True, "n": 2},
        {"max_tokens": 10**12, "max_completion_tokens": 0},
        {"messages": [*user("hi"), {"role": "assistant", "content": "Well,"}], "continue_final_message": True},
    ],
    ids=lambda change: ",".join(change)[:40],
)
def test_what_real_clients_send_is_served(http, change):
    response = post(http, CHAT, change)
    assert response.status_code == 200, response.text
    assert '"finish_reason":"' in response.text and '"error"' not in response.text


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "guided_regex"),
        ({"tools": [TOOL], "tool_choice": "required", "response_format": json_schema(BAD_TYPE)}, "response_format"),
        (
            {"tools": [{"function": {"name": "f", "parameters": BAD_TYPE, "strict": True}}], "guided_regex": "a"},
            "tools",
        ),
    ],
)
def test_of_two_fields_that_constrain_the_output_the_400_names_the_one_at_fault(http, change, field):
    error = post(http, CHAT, change).json()["error"]
    assert error["param"] == field and field in error["message"]


def test_a_keyword_that_a_reader_drops_is_logged_once(server, http):
    schema = {"type": "object", "properties": {"distinct": {"type": "array", "uniqueItems": True}}}
    for _ in range(2):
        assert post(http, CHAT, {"response_format": json_schema(schema)}).status_code == 200
    assert server.log.count("uniqueItems cannot be enforced in the field 'distinct'") == 1


def test_an_unknown_field_is_logged_once_and_cannot_forge_a_log_line(server, http):
    for _ in range(2):
        assert post(http, CHAT, {"odd\nERROR forged": 1}).status_code == 200
    assert server.log.count("ERROR forged") == server.log.count(r"odd\nERROR forged") == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"seed": ' + b"9" * 9999 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"x":' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", "levels deep"),
        (b"[" * 10**6, "levels deep"),
    ],
    ids=range(7),
)
def test_a_malformed_body_gets_a_400(http, body, message):
    response = http.post(TEXT, content=body)
    assert (response.status_code, message in response.text) == (400, True)


def test_a_body_with_a_byte_order_mark_reads_like_a_clean_one(http):
    assert http.post(TEXT, content=b'\xef\xbb\xbf{\r\n"prompt": "hi"\r\n}\r\n').status_code == 200


def test_a_body_over_the_limit_gets_a_413_with_or_without_a_length(http):
    assert http.post(TEXT, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
    assert http.post(TEXT, content=(b" " * 2**20 for _ in range(1 + (MAX_BODY_BYTES >> 20)))).status_code == 413


def test_requests_generated_from_the_openapi_schema_never_get_a_5xx(server):
    operations = [
        found.ok() for found in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations()
    ]
    assert {CHAT, TEXT} < {operation.path for operation in operations}
    for operation, mode in product(operations, schemathesis.GenerationMode):
        if operation.method == "post" or mode is schemathesis.GenerationMode.POSITIVE:

            @settings(max_examples=int(os.environ.get("SCHEMATHESIS_EXAMPLES", 10)))
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])

            check()
