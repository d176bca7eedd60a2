import json
import socket
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

import jaxserve
from tests.engines import random_prompts, wait_until
from tests.tiny_model import VOCAB_SIZE

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"ignore_eos": True}


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *data, last = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line.startswith("data: ")]
    assert last == "[DONE]"
    return list(map(json.loads, data))


def test_a_streamed_chat_reassembles_to_the_whole_reply(client):
    options = {"model": "tiny", "messages": HELLO, "n": 3, "seed": -7, "max_tokens": 40, "extra_body": ENDLESS}
    options |= {"logprobs": True, "top_logprobs": 20}
    whole = client.chat.completions.create(**options)
    chunks = list(client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in chunks}) == 1
    assert [(c.choices[0].index, c.choices[0].delta.role) for c in chunks[:3]] == [(i, "assistant") for i in range(3)]
    assert not any(choice.delta.role for chunk in chunks[3:] for choice in chunk.choices)
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 120)
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 120
    for choice in whole.choices:
        parts = [part for chunk in chunks[3:] for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        entries = [entry for part in parts for entry in part.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        for entry in entries:
            tops = [top.logprob for top in entry.top_logprobs]
            assert len(tops) == 20 and tops == sorted(tops, reverse=True)


def test_chat_logprobs_carry_the_raw_bytes_of_part_of_a_character(client, http):
    first = http.post("/tokenize", json={"prompt": "漢"}).json()["tokens"][0]
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, max_completion_tokens=1, logprobs=True, logit_bias={first: 100}
    )
    [entry] = reply.choices[0].logprobs.content
    assert (entry.token, entry.bytes, entry.top_logprobs) == ("bytes:\\xe6", [0xE6], [])
    assert reply.choices[0].message.content == "\ufffd"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_prompts_as_an_evaluation_harness_expects(client, tiny_reference, max_tokens):
    prompts = random_prompts(1, 5, 40)
    reply = client.completions.create(
        model="tiny", prompt=prompts, max_tokens=max_tokens, echo=True, logprobs=1, temperature=0, logit_bias={0: 100}
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        logprobs, expected = choice.logprobs, tiny_reference.logprobs(prompt)
        tokens = prompt + [0] * max_tokens  # The new token is EOS, and still has its entry.
        assert len(logprobs.tokens) == len(logprobs.text_offset) == len(logprobs.top_logprobs) == len(tokens)
        assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
        np.testing.assert_allclose(logprobs.token_logprobs[1:], expected[range(len(tokens) - 1), tokens[1:]], atol=1e-3)
        assert choice.text == tiny_reference.tokenizer.decode(prompt)


def test_a_greedy_tokens_logprob_equals_the_best_of_its_alternatives_exactly(client):
    logprobs = client.completions.create(model="tiny", prompt="the", logprobs=3, temperature=0).choices[0].logprobs
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]


def test_streamed_completions_of_many_prompts_equal_the_whole_ones(http):
    body = {"prompt": ["the café", "🦜🦜"], "n": 2, "seed": 1, "echo": True, "logprobs": 0, "max_tokens": 20}
    whole = http.post("/v1/completions", json=body).json()["choices"]
    parts = [event["choices"][0] for event in events(http.post("/v1/completions", json=body | {"stream": True}))]
    assert [choice["index"] for choice in whole] == [0, 1, 2, 3]
    assert whole[0]["text"].startswith("the café") and whole[2]["text"].startswith("🦜🦜")
    for choice in whole:
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        for field in "tokens", "text_offset":
            assert [item for part in own for item in part["logprobs"][field]] == choice["logprobs"][field]


def test_models_version_and_health_answer(client, http):
    assert [model.id for model in client.models.list()] == ["tiny", 'a"b\nc']
    assert client.models.retrieve("tiny").max_model_len == 512
    assert http.get("/version").json() == {"version": jaxserve.__version__}
    assert http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="not served here"):
        client.completions.create(model="other", prompt="the")
    for response, status in (http.get("/nowhere"), 404), (http.get("/v1/completions"), 405):
        assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})


def test_tokenize_and_detokenize_agree_with_transformers(http, tiny_reference):
    tokens = http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    assert tokens == tiny_reference.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {
        "prompt": tiny_reference.tokenizer.decode(tokens)
    }
    assert http.post("/detokenize", json={"tokens": [VOCAB_SIZE]}).json()["error"]["param"] == "tokens"


def test_metrics_have_vllms_names_and_count_what_happened(server, client):
    [prompt], before = random_prompts(40, seed=99), server.metrics()
    for _ in range(2):
        usage = client.completions.create(model="tiny", prompt=prompt, max_tokens=5, extra_body=ENDLESS).usage
    after = server.metrics()
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "num_preemptions_total": 0,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "inter_token_latency_seconds_count": 8,
        **{f"{name}_seconds_count": 2 for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time")},
        **dict.fromkeys(("num_requests_running", "num_requests_waiting", "cache_config_info", "lora_requests_info"), 0),
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected
    assert usage.prompt_tokens_details.cached_tokens == 32
    assert after.by("vllm:kv_cache_usage_perc", "model_name") == {"tiny": 0}


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_disconnects_frees_its_request(server, stream):
    body = json.dumps({"prompt": "the", "n": 200, "max_tokens": 400, "stream": stream} | ENDLESS).encode()
    address, before = urlsplit(server.url), server.metrics().by("vllm:request_success_total", "finished_reason")
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_until(lambda: server.metrics()["vllm:num_requests_running"])
    wait_until(
        lambda: not any(server.metrics()[f"vllm:{name}"] for name in ("num_requests_running", "kv_cache_usage_perc"))
    )
    assert server.metrics().by("vllm:request_success_total", "finished_reason")["abort"] > before["abort"] + 100
