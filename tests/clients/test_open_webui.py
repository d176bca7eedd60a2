"""Requests in the shapes that Open WebUI 0.12 sends, read line by line as it reads them. It is too large to install."""

import json

import httpx
import pytest

from tests.api.samples import X

# Its panel of advanced parameters offers Ollama's too, and forwards whatever is set.
PANEL = {"temperature": 0.0, "top_p": 0.9, "min_p": 0.05, "top_k": 40, "seed": 1, "num_ctx": 2048, "mirostat": 0}
CHAT_PANEL = PANEL | {"frequency_penalty": 0.5, "presence_penalty": 0.0, "stop": ["\n\n\n"], "logit_bias": {"0": -100}}
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
FUNCTION = {"name": "f", "description": "", "parameters": X}


@pytest.fixture
def webui(server):
    headers = {"Authorization": "Bearer none", "X-OpenWebUI-User-Name": "Zo%C3%AB"}
    with httpx.Client(base_url=f"{server.url}/v1", headers=headers, timeout=60) as client:
        yield client


def stream(webui, path, **body):
    with webui.stream("POST", path, json={"model": "tiny", "stream": True, **body}) as response:
        assert "text/event-stream" in response.headers["content-type"], response.read()
        return [json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {")]


def test_it_lists_the_model_streams_a_chat_and_asks_for_a_title(webui):
    model = webui.get("/models").json()["data"][0]["id"]
    options = {"model": model, "messages": HELLO, "max_tokens": 6, **CHAT_PANEL}
    *chunks, last = stream(webui, "/chat/completions", stream_options={"include_usage": True}, **options)
    title = webui.post("/chat/completions", json=options | {"stream": False}).json()["choices"][0]["message"]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == title["content"] != ""
    assert last["usage"]["completion_tokens"] == 6


def test_it_sends_a_calls_result_back_and_then_continues_the_answer(webui):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    asked = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages = [*HELLO, asked, {"role": "tool", "tool_call_id": "call_1", "content": "ok"}]
    for history in messages, [*messages, {"role": "assistant", "content": "Well,"}]:
        tools = [{"type": "function", "function": FUNCTION}]
        chunks = stream(webui, "/chat/completions", messages=history, tools=tools, max_tokens=2, **CHAT_PANEL)
        assert chunks[-1]["choices"][0]["finish_reason"] in ("stop", "length")


def test_a_connection_of_the_responses_type_replays_stored_items(webui):
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "id": "r_1", "summary": None, "content": [{"type": "output_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": '{"x": 1}'},
        {"type": "function_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "ok"}]},
    ]
    tools = [{"type": "function", **FUNCTION, "strict": False}]
    events = stream(webui, "/responses", input=items, tools=tools, max_output_tokens=3, **PANEL)
    [message] = events[-1]["response"]["output"]
    deltas = [event["delta"] for event in events if event["type"] == "response.output_text.delta"]
    assert "".join(deltas) == message["content"][0]["text"] != ""


def test_an_attached_picture_gets_an_error_that_it_can_show(webui):
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:image/png,"}}]
    response = webui.post("/chat/completions", json={"messages": [{"role": "user", "content": parts}], "stream": True})
    assert response.status_code == 400 and "this model reads only text" in response.json()["error"]["message"]
