"""Bans, beams and a cap on output, through the openai client."""

import openai
import pytest

from jaxserve import BeamSearchParams, EngineArgs
from tests.engines import greedy

PROMPT = [50, 60, 70]
CHAT = [{"role": "user", "content": "the fox"}]


def test_bans_reach_the_engine(client, tiny_llm):
    bans = {"allowed_token_ids": [67, 68], "bad_words": ["aa", "bb"]}
    reply = client.completions.create(model="tiny", prompt=PROMPT, max_tokens=8, temperature=0, extra_body=bans)
    assert reply.choices[0].text == tiny_llm.generate(PROMPT, greedy(8, **bans))[0].outputs[0].text
    assert reply.choices[0].text in ("abababab", "babababa")


@pytest.mark.parametrize("stream", [False, True])
def test_beams_are_the_choices_best_first(client, tiny_llm, stream):
    extra = {"use_beam_search": True, "length_penalty": 0.5, "return_token_ids": True}
    reply = client.completions.create(
        model="tiny", prompt=PROMPT, n=3, max_tokens=6, logprobs=1, stream=stream, extra_body=extra
    )
    choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    [expected] = tiny_llm.beam_search([PROMPT], BeamSearchParams(3, 6, length_penalty=0.5))
    assert [PROMPT + choice.token_ids for choice in choices] == [each.tokens for each in expected.sequences]
    totals = [sum(choice.logprobs.token_logprobs) for choice in choices]
    assert totals == pytest.approx([each.cum_logprob for each in expected.sequences], abs=1e-4)


def test_a_chat_searches_within_its_constraint(client):
    extra = {"use_beam_search": True, "structured_outputs": {"choice": ["x", "y", "z"]}}
    reply = client.chat.completions.create(model="tiny", messages=CHAT, n=2, extra_body=extra)
    assert {choice.message.content for choice in reply.choices} <= {"x", "y", "z"}
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "stop"]


@pytest.mark.parametrize(
    ("extra", "param"),
    [
        ({"length_penalty": 2}, "length_penalty"),
        ({"use_beam_search": True, "length_penalty": 1e9}, "length_penalty"),
        ({"use_beam_search": True, "top_p": 0.5}, "top_p"),
        ({"use_beam_search": True, "stop": "a"}, "stop"),
        ({"use_beam_search": True, "n": 11}, "n"),
        ({"vllm_xargs": {"a": 1}}, "vllm_xargs"),
    ],
)
def test_what_a_search_cannot_honour_is_refused(client, extra, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt=PROMPT, extra_body=extra)
    assert caught.value.param == param


def test_max_new_tokens_among_the_overrides_caps_every_route(app_client, tiny_llm, tiny_model, monkeypatch):
    front = tiny_llm._front
    args = EngineArgs(tiny_model, override_generation_config={"max_new_tokens": 3})
    admission = type(front.admission)(args, front.replicas.recipe.files, front.info, front.admission._tokenizer, [])
    monkeypatch.setattr(front, "admission", admission)
    client, asked = app_client(), {"model": "tiny", "extra_body": {"ignore_eos": True}}
    assert client.completions.create(prompt=PROMPT, max_tokens=9, **asked).usage.completion_tokens == 3
    assert client.completions.create(prompt=PROMPT, max_tokens=2, **asked).usage.completion_tokens == 2
    assert client.chat.completions.create(messages=CHAT, **asked).usage.completion_tokens == 3
    assert client.responses.create(input="hi", max_output_tokens=20, **asked).usage.output_tokens == 3
    with pytest.raises(openai.BadRequestError, match="cap of 3"):
        client.completions.create(model="tiny", prompt=PROMPT, max_tokens=9, extra_body={"min_tokens": 4})
