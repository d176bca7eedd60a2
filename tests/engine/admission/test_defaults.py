"""Results that a default must not quietly change or lose."""

import json
import pickle
import shutil

import httpx
import numpy as np
import pytest
from scipy.special import logsumexp

from jaxserve import LLM, InvalidRequestError, StartupError, StructuredOutputsParams
from jaxserve.config.generation import sampling_defaults
from jaxserve.engine.admission.truncation import truncated
from tests.engines import TINY, greedy, random_prompts

pytestmark = pytest.mark.usefixtures("quick_cores")
[PROMPT] = random_prompts(9)


@pytest.fixture(params=["auto", "xla"])
def any_sampler(request, tiny_llm, tiny_model):
    if request.param == "auto":
        yield tiny_llm
    else:
        with LLM(tiny_model, **TINY, cpu_kernels="xla") as llm:
            yield llm


def test_logprobs_follow_a_grammars_mask_and_list_the_tokens_that_were_asked_for(any_sampler, tiny_reference):
    expected, labels = tiny_reference.logprobs(PROMPT)[-1], any_sampler.get_tokenizer().encode("+-")
    listed = [int(expected.argmin()), 7, 299]
    params = [
        greedy(1, logprobs=20, structured_outputs=StructuredOutputsParams(choice=["+", "-"])),
        greedy(1, logprob_token_ids=listed, prompt_logprobs=2),
        greedy(1, logprobs=3),
    ]
    outputs = any_sampler.generate([PROMPT] * 3, params)
    masked, asked, plain = ({t: e.logprob for t, e in each.outputs[0].logprobs[0].items()} for each in outputs)
    assert masked == pytest.approx({t: expected[t] - logsumexp(expected[labels]) for t in labels}, abs=1e-3)
    assert asked == pytest.approx({t: expected[t] for t in [expected.argmax(), *listed]}, abs=1e-3)
    assert plain == pytest.approx({t: expected[t] for t in np.argsort(-expected)[:3]}, abs=1e-3)
    assert tiny_reference.logprobs(PROMPT)[-2].argmax() in outputs[1].prompt_logprobs[-1]


def test_listed_tokens_come_back_over_http(server):
    body = {"max_tokens": 1, "logprob_token_ids": [7, 8], "return_tokens_as_token_ids": True}
    chat = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "temperature": 0}
    [entry] = httpx.post(f"{server.url}/v1/chat/completions", json=body | chat).json()["choices"][0]["logprobs"][
        "content"
    ]
    assert {each["token"] for each in entry["top_logprobs"]} == {"token_id:7", "token_id:8"}
    assert httpx.post(f"{server.url}/v1/completions", json=body | {"prompt": "a"}).status_code == 400


def test_a_failed_prompt_of_a_batch_has_no_text_to_mistake_for_an_answer(tiny_llm):
    [failed] = pickle.loads(pickle.dumps(tiny_llm.generate([[9999]], greedy())))
    assert failed.outputs[0].finish_reason == "error" and "9999" in repr(failed)
    with pytest.raises(InvalidRequestError, match="9999"):
        _ = failed.outputs[0].text


def test_truncation_leaves_room_for_both_the_prompt_and_an_answer(tiny_llm):
    short, long = random_prompts(30, 600)
    params = [greedy(limit, truncate_prompt_tokens=-1, stop_token_ids=list(range(256))) for limit in (512, 10, None)]
    outputs = tiny_llm.generate([short, long, long], params)
    assert [output.prompt_token_ids for output in outputs] == [short, long[-502:], long[-384:]]
    assert tiny_llm.embed([long], truncate_prompt_tokens=20)[0].prompt_token_ids == long[:20]


def test_truncation_keeps_the_special_tokens_around_a_text():
    framed, frame = [1, 5, 6, 7, 8, 2], ([1], [2])
    assert truncated(framed, 4, frame, keeps_end=True) == [1, 7, 8, 2]
    assert truncated(framed, 4, frame, keeps_end=False) == [1, 5, 6, 2]
    assert truncated(framed[1:-1], 2, frame, keeps_end=False) == [5, 6]


def test_generation_config_sets_greediness_and_length_unless_overridden(tiny_model, tmp_path):
    folder, own = shutil.copytree(tiny_model, tmp_path / "model"), {"do_sample": False, "temperature": 0.7}
    (folder / "generation_config.json").write_text(json.dumps(own | {"max_new_tokens": 3}))
    with LLM(folder, **TINY) as llm:
        params = llm.get_default_sampling_params()
    assert (params.temperature, params.max_tokens) == (0, 3)
    assert sampling_defaults(own, {"do_sample": True}) == {"temperature": 0.7}
    assert sampling_defaults(own, {"temperature": 1, "max_new_tokens": 9}) == {"temperature": 1, "max_tokens": 9}


def test_a_pool_too_small_for_the_context_is_refused_unless_the_context_is_auto(tiny_model):
    small = TINY | {"num_gpu_blocks_override": 8}
    with pytest.raises(StartupError, match=r"fewer than a context of 512. Pass --max-model-len auto"):
        LLM(tiny_model, **small)
    with LLM(tiny_model, **small, max_model_len="auto") as llm:
        assert llm._front.info.max_model_len in (128, 129)
