"""What a newcomer does: serve the real model in its own type, and talk to it with the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from jaxserve.bench.server_process import ServerProcess
from tests.engines import REAL_MODEL

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.fixture(scope="module")
def client():
    with ServerProcess(REAL_MODEL, ["--no-standby-core"]) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.metrics().labels("jaxserve:core_info")["dtype"] == "bfloat16"
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        assert server.metrics()["jaxserve:compiles_while_serving_total"] == 0


def test_the_openai_client_streams_a_sensible_answer(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with client.chat.completions.stream(model=REAL_MODEL, messages=messages, temperature=0) as stream:
        [choice] = stream.get_final_completion().choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


def test_requests_get_the_same_bits_together_as_alone_and_from_the_prefix_cache(client):
    def ask(number, salt):
        prompt = " ".join(f"Boat {number} made {day * number % 17} trips on day {day}." for day in range(4 * number))
        options = {"max_tokens": 24, "logprobs": 3, "seed": number, "temperature": number % 2, "top_p": 0.9}
        reply = client.completions.create(model=REAL_MODEL, prompt=prompt, **options, extra_body={"cache_salt": salt})
        return reply.choices[0].logprobs

    numbers = range(1, 9)
    alone = [ask(number, "first") for number in numbers]
    with ThreadPoolExecutor(len(numbers)) as pool:
        for salt in "second", "first":
            assert list(pool.map(ask, numbers, [salt] * len(numbers))) == alone


def test_in_bfloat16_the_mean_logprob_error_is_under_five_hundredths(client, real_reference):
    long_prompt = " ".join(f"On day {day} the ferry carried {day * 7 % 23} sheep across." for day in range(22))
    for prompt, scoring in (long_prompt, {}), ("The history of the bicycle begins", {"echo": True}):
        options = {
            "max_tokens": 64,
            "seed": 0,
            "logprobs": 0,
            "extra_body": {"return_token_ids": True, "ignore_eos": True},
        }
        [choice] = client.completions.create(model=REAL_MODEL, prompt=prompt, **options, **scoring).choices
        tokens = choice.prompt_token_ids + choice.token_ids
        expected = real_reference.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]]
        got = choice.logprobs.token_logprobs[bool(scoring) :]
        assert np.abs(got - expected[-len(got) :]).mean() < 0.05


def test_no_part_of_a_stop_string_that_spans_tokens_is_streamed(client):
    options = {"model": REAL_MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0, "stream": True}
    assert "".join(c.choices[0].text for c in client.completions.create(stop=["6, 7"], **options)) == " 5, "
    cut_short = client.completions.create(stop=" 5, 6, pear", max_tokens=4, **options)
    assert "".join(chunk.choices[0].text for chunk in cut_short) == " 5, "


def test_a_model_with_no_tool_format_makes_a_named_call_and_is_shown_its_result(client):
    parameters = {"type": "object", "properties": {"town": {"enum": ["Oslo", "Lima"]}}, "required": ["town"]}
    tool = {"type": "function", "function": {"name": "get_time", "parameters": parameters}}
    messages = [{"role": "user", "content": "What time is it in Oslo?"}]
    options = {"model": REAL_MODEL, "messages": messages, "temperature": 0}
    with client.chat.completions.stream(**options, tools=[tool], tool_choice=tool) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"town": "Oslo"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "09:30"}]
    prompt = client.chat.completions.create(**options, max_tokens=1, extra_body={"return_token_ids": True})
    shown = httpx.post(str(client.base_url.join("/detokenize")), json={"tokens": prompt.prompt_token_ids}).json()[
        "prompt"
    ]
    assert '{"town": "Oslo"}' in shown and "09:30" in shown
