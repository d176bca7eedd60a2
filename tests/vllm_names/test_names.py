"""Programs that were written for vLLM, with the package's name changed."""

import argparse
import asyncio
import importlib
import subprocess
import sys

import pytest

import jaxserve
from jaxserve import LLM, EngineArgs, InvalidRequestError, SamplingParams, TextPrompt, TokensPrompt
from jaxserve.vllm_names import engines
from jaxserve.vllm_names.paths import PATHS
from tests.engines import greedy, random_prompts, stats_of, tokens_of


@pytest.mark.parametrize("path", PATHS)
def test_each_path_holds_the_objects_that_the_package_exports(path):
    module = importlib.import_module(f"jaxserve.{path}")
    for name in PATHS[path].split():
        assert getattr(module, name) is getattr(jaxserve, name, getattr(module, name))


def test_a_path_imports_in_a_new_process_without_jax_and_no_other_path_is_invented():
    program = "from jaxserve.v1.engine.async_llm import AsyncLLM; import sys; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
    for path in "jaxserve.lora.models", "jaxserve.lor", "jaxserve.engine.arg":
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(path)


@pytest.mark.parametrize("keywords", [{"best_of": 1}, {"bad_words": None}, {"extra_args": {}}, {"skip_clone": True}])
def test_a_keyword_that_asks_for_nothing_is_accepted(keywords):
    assert SamplingParams(**keywords) == SamplingParams()


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"best_of": 3}, "best_of=3 is not supported. Set n"),
        ({"logits_processors": [print]}, "Use logit_bias"),
        ({"use_beam_search": True}, "LLM.beam_search"),
        ({"temprature": 0}, "Did you mean temperature"),
    ],
)
def test_any_other_is_refused_with_what_to_do(keywords, advice):
    with pytest.raises(InvalidRequestError, match=advice) as caught:
        SamplingParams(**keywords)
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("is_flexible", [True, False])
def test_a_scripts_parser_takes_the_engines_flags(is_flexible):
    from jaxserve.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser() if is_flexible else argparse.ArgumentParser())
    parser.set_defaults(model="a/b", enforce_eager=True)
    parser.add_argument("--top-k", type=int)
    words = ["--max-model-len", "4K", "-tp", "2", *["--trust_remote_code"] * is_flexible]
    parsed = parser.parse_args(words)
    expected = EngineArgs("a/b", max_model_len=4096, tensor_parallel_size=2, enforce_eager=True)
    assert vars(parsed).pop("top_k") is None
    assert EngineArgs.from_cli_args(parsed) == EngineArgs(**vars(parsed)) == expected
    assert parsed.max_loras == 4
    assert parser.parse_args(["--model", "c/d"]).model == "c/d"


def test_prompts_and_tokenization_kwargs(tiny_llm, monkeypatch):
    tokenizer = tiny_llm._front.admission.tokenizer("prompt")
    plain = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, add_special_tokens: [1] * add_special_tokens + plain(text))
    prompts = ["the fox", TextPrompt(prompt="the fox"), TokensPrompt(prompt_token_ids=[5, 6, 7])]
    ids = plain("the fox")

    def tokens(**kwargs):
        return [output.prompt_token_ids for output in tiny_llm.generate(prompts, tokenization_kwargs=kwargs)]

    assert tokens() == [[1, *ids], [1, *ids], [5, 6, 7]]
    assert tokens(add_special_tokens=False) == [ids, ids, [5, 6, 7]]
    assert tokens(truncate_prompt_tokens=1) == [ids[-1:], ids[-1:], [7]]
    with pytest.raises(InvalidRequestError, match="Pass truncate_prompt_tokens"):
        tokens(truncation=True, max_length=2)


def test_a_chat_takes_vllms_keywords(tiny_llm):
    chat = [{"role": "user", "content": "the fox"}]
    outputs = tiny_llm.chat(chat, greedy(), chat_template_content_format="string", tokenization_kwargs=None)
    assert tokens_of(outputs) == tokens_of(tiny_llm.chat(chat, greedy()))
    with pytest.raises(InvalidRequestError, match="auto, string or openai"):
        tiny_llm.chat(chat, chat_template_content_format="xml")


def test_after_reset_prefix_cache_nothing_is_found_in_the_pool_or_the_store(tiny_llm):
    [prompt] = random_prompts(50, seed=21)
    cached = [tiny_llm.generate(prompt, greedy(40))[0].num_cached_tokens for _ in range(2)]
    assert tiny_llm.reset_prefix_cache() is True
    assert [*cached, tiny_llm.generate(prompt, greedy(2))[0].num_cached_tokens] == [0, 48, 0]


def test_the_config_and_the_metrics_describe_the_engine(tiny_llm, tiny_model):
    from jaxserve.v1.metrics.reader import Counter, Histogram

    config = tiny_llm.llm_engine.model_config
    assert (config.model, config.max_model_len, config.get_vocab_size()) == (tiny_model, 512, 301)
    assert (type(config.hf_config).__name__, tiny_llm.model_config.get_hidden_size()) == ("LlamaConfig", 48)
    tiny_llm.generate([5], greedy(3))
    metrics = {metric.name: metric for metric in tiny_llm.get_metrics()}
    tokens, waits = metrics["vllm:generation_tokens"], metrics["vllm:time_to_first_token_seconds"]
    assert isinstance(tokens, Counter) and tokens.value == stats_of(tiny_llm).generation_tokens
    assert isinstance(waits, Histogram) and waits.buckets["+Inf"] == waits.count > 0 < waits.sum


def test_an_engine_that_is_stepped_gives_what_generate_does_through_a_reset_and_an_abort(tiny_llm):
    engine, prompts, finished = tiny_llm.llm_engine, random_prompts(3, 30, 9), {}
    for name, prompt in zip("abc", prompts, strict=True):
        engine.add_request(name, {"prompt_token_ids": prompt}, greedy(30))
    engine.abort_request(["c"])
    engine.reset_prefix_cache(reset_running_requests=True)
    while engine.has_unfinished_requests():
        finished |= {output.request_id: output for output in engine.step() if output.finished}
    assert tokens_of(finished[name] for name in sorted(finished)) == tokens_of(
        tiny_llm.generate(prompts[:2], greedy(30))
    )
    assert engine.step() == []


def test_async_llm_takes_vllms_keywords(tiny_llm, monkeypatch):
    monkeypatch.setattr(engines.async_engine, "Front", lambda _: tiny_llm._front)
    monkeypatch.setattr(tiny_llm._front, "close", lambda: None)
    engine = jaxserve.AsyncLLM.from_engine_args(None)

    async def last_output():
        keywords = {"trace_headers": None, "tokenization_kwargs": {"truncate_prompt_tokens": 2}}
        stream = engine.generate(request_id="1", prompt=[5, 6, 7], sampling_params=greedy(), **keywords)
        return [output async for output in stream][-1]

    assert tokens_of([asyncio.run(last_output())]) == tokens_of(tiny_llm.generate([6, 7], greedy()))
    assert engine.is_running and not engine.errored and isinstance(tiny_llm, LLM)
    engine.shutdown()
    assert engine.is_stopped
