import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import jaxserve
from jaxserve import LLM, InvalidRequestError, SamplingParams, StartupError
from tests.engines import TINY, greedy, random_prompts, stats_of, tokens_of, wait_until
from tests.tiny_model import EOS_IDS, VOCAB_SIZE


def test_a_crowded_batch_matches_transformers(tiny_llm, tiny_reference):
    before = stats_of(tiny_llm).preemptions
    outputs = tiny_llm.generate(
        random_prompts(1, 15, 16, 17, 100, 64, 33, 2, 70), greedy(60, logprobs=2, prompt_logprobs=1)
    )
    assert stats_of(tiny_llm).preemptions > before
    for output in outputs:
        tiny_reference.assert_greedy(output)


def test_a_seeded_request_gives_the_same_tokens_alone_and_when_preempted_in_a_crowd(tiny_llm):
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4}
    params = [
        SamplingParams(n=2, seed=seed, top_p=0.9, top_k=30, max_tokens=80, ignore_eos=True, **penalties)
        for seed in range(-2, 3)
    ]
    prompts, before = random_prompts(40, 40, 40, 40, 40), stats_of(tiny_llm).preemptions
    together = tokens_of(tiny_llm.generate(prompts, params))
    assert stats_of(tiny_llm).preemptions > before
    assert together == [tokens_of(tiny_llm.generate(*pair))[0] for pair in zip(prompts, params, strict=True)]
    assert all(first != second for first, second in together)


def test_requests_without_a_seed_differ(tiny_llm):
    first, second = tokens_of(tiny_llm.generate(["the"] * 2, SamplingParams(ignore_eos=True)))
    assert first != second


def test_repetition_penalty_matches_transformers(tiny_llm, tiny_reference):
    [prompt] = random_prompts(30)
    expected = tiny_reference.generate(prompt, 40, repetition_penalty=1.5)
    assert expected != tiny_reference.generate(prompt, 40)
    assert tokens_of(tiny_llm.generate(prompt, greedy(40, repetition_penalty=1.5))) == [[expected]]


@pytest.mark.parametrize("eos", EOS_IDS)
def test_each_eos_token_stops_unless_ignored_or_too_soon(tiny_llm, eos):
    def run(**options):
        choice = tiny_llm.generate("the", SamplingParams(max_tokens=5, logit_bias={eos: 100}, **options))[0].outputs[0]
        return len(choice.token_ids), choice.finish_reason, choice.stop_reason

    assert run() == (1, "stop", None)
    assert run(ignore_eos=True) == (5, "length", None)
    assert run(min_tokens=3) == (4, "stop", None)


def test_stop_strings_and_ids_end_the_text_before_them(tiny_llm):
    [a] = tiny_llm.get_tokenizer()("a").input_ids

    def run(**options):
        choice = tiny_llm.generate("the", greedy(6, logit_bias={a: 100}, **options))[0].outputs[0]
        return choice.text, len(choice.token_ids), choice.finish_reason, choice.stop_reason

    assert run(stop="aaa") == ("", 3, "stop", "aaa")
    assert run(stop=["aaa"], include_stop_str_in_output=True) == ("aaa", 3, "stop", "aaa")
    assert run(stop="aa", min_tokens=4) == ("aa", 4, "stop", "aa")
    assert run(stop="aab") == ("aaaaaa", 6, "length", None)
    assert run(stop_token_ids=[a]) == ("", 1, "stop", a)
    assert run(detokenize=False) == ("", 6, "length", None)


def test_output_ends_at_the_contexts_edge_and_a_full_prompt_can_still_be_scored(tiny_llm, tiny_reference):
    nearly_full, full, over = random_prompts(509, 512, 600)
    [output] = tiny_llm.generate(nearly_full, greedy(1000))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (3, "length")
    [scored] = tiny_llm.generate(full, greedy(0, logprobs=0, prompt_logprobs=0))
    assert tiny_reference.errors(scored).max() < 1e-3
    assert tiny_llm.generate(over, greedy(12, truncate_prompt_tokens=-1))[0].prompt_token_ids == over[-500:]
    assert tiny_llm.generate(over, greedy(truncate_prompt_tokens=5))[0].prompt_token_ids == over[-5:]


def test_every_form_of_prompt_gives_the_same_output(tiny_llm):
    ids = tiny_llm.get_tokenizer()("the lazy dog").input_ids
    forms = ["the lazy dog", {"prompt": "the lazy dog"}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    expected = tokens_of(tiny_llm.generate(forms[0], greedy()))
    assert tokens_of(tiny_llm.generate(forms, greedy())) == expected * len(forms)
    assert all(tokens_of(tiny_llm.generate(form, greedy())) == expected for form in forms)
    assert tiny_llm.generate([]) == []


def test_chat_renders_the_template_and_marks_a_bad_conversation(tiny_llm):
    hello = [{"role": "user", "content": "hello"}]
    good, bad = tiny_llm.chat([hello, [{"role": "pirate", "content": "arr"}]], greedy())
    assert good.prompt == "<|start|>user\nhello<|end|>\n<|start|>assistant\n"
    assert tokens_of([good]) == tokens_of(tiny_llm.chat(hello, greedy()))
    assert bad.error.param == "messages[0].role"


def test_bad_prompts_in_a_batch_come_back_marked_and_the_rest_run(tiny_llm):
    bad = ["", [VOCAB_SIZE], [-1], [1.5], [True], [5] * 512, "dog " * 9999, None, b"bytes", {"text": "x"}]
    outputs = tiny_llm.generate(["the", *bad, "fox"], greedy())
    assert [output.outputs[0].finish_reason for output in outputs] == ["length", *["error"] * len(bad), "length"]
    assert all(
        isinstance(output.error, InvalidRequestError) and output.error.param == "prompt" for output in outputs[1:-1]
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("temperature", value) for value in (-1, float("nan"), float("inf"), 10**400, "1", None, True)],
        *[("n", value) for value in (0, 1025, 1.5)],
        *[("logit_bias", value) for value in ({VOCAB_SIZE: 1}, {-1: 1}, {"x": 1}, {"²": 1}, {1: 101}, [1])],
        *[("stop", value) for value in ([""], [1], ["x"] * 257, "x" * 1025, 5)],
        *[("stop_token_ids", value) for value in ([VOCAB_SIZE], [-1], 5)],
        *[("top_p", 1.1), ("top_k", -2), ("top_k", 0.3), ("min_p", 2), ("seed", 2**64), ("seed", 10**5000)],
        *[("max_tokens", -1), ("min_tokens", 17), ("logprobs", 21), ("logprobs", True), ("prompt_logprobs", 21)],
        *[("presence_penalty", 3), ("frequency_penalty", -3), ("repetition_penalty", 0), ("ignore_eos", "no")],
        ("truncate_prompt_tokens", 0),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_option_is_refused_by_name_even_if_set_after_construction(tiny_llm, field, value):
    params = SamplingParams()
    setattr(params, field, value)
    with pytest.raises(ValueError, match=field) as raised:
        tiny_llm.generate("the", params)
    assert raised.value.param == field


def test_many_threads_and_a_running_loop_get_their_own_answers(tiny_llm):
    prompts = random_prompts(*range(1, 41))
    expected = tokens_of(tiny_llm.generate(prompts, greedy()))

    async def as_in_a_notebook(prompt):
        return tokens_of(tiny_llm.generate([prompt], greedy()))[0]

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(lambda prompt: asyncio.run(as_in_a_notebook(prompt)), prompts)) == expected


def test_ctrl_c_aborts_the_batch_and_leaves_the_engine_usable(tiny_llm, tiny_reference):
    stats = stats_of(tiny_llm)
    before, aborted = stats.generation_tokens, stats.finished["abort"]

    def interrupt():
        wait_until(lambda: stats.generation_tokens > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        tiny_llm.generate(["the"] * 500, greedy(400))
    signal.signal(signal.SIGINT, previous)
    tiny_reference.assert_greedy(tiny_llm.generate("fox", greedy())[0])
    assert stats.finished["abort"] > aborted
    assert tiny_llm._front.load == (0, 0)


def test_a_script_needs_no_main_guard_imports_no_jax_and_leaves_no_process(tiny_model, tmp_path):
    (tmp_path / "jax.py").write_text("raise ImportError('the working directory was searched')")
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/run.py").write_text(
        "import sys, psutil, jaxserve\n"
        f"llm = jaxserve.LLM({tiny_model!r}, **{TINY | {'standby_core': True}})\n"
        "assert llm.generate(['the'])[0].finished\n"
        "assert not {'jax', 'fastapi'} & set(sys.modules)\n"
        "print(*(child.pid for child in psutil.Process().children()))\n"
    )
    result = subprocess.run([sys.executable, "scripts/run.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Loading weights" in result.stderr and "Generating" in result.stderr
    assert [psutil.pid_exists(int(pid)) for pid in result.stdout.split()] == [False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int3"}, "dtype must be one of"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"max_model_len": 513}, "the model's context is 512"),
        ({"max_model_len": 500, "num_gpu_blocks_override": 2}, "The pool holds 32 tokens"),
        ({"attention_backend": "pallas"}, "needs an NVIDIA GPU"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tiny_model, options, message):
    with pytest.raises(StartupError, match=message):
        LLM(tiny_model, **TINY | options)


def test_every_exported_name_can_be_imported():
    assert all(getattr(jaxserve, name) for name in jaxserve.__all__)
