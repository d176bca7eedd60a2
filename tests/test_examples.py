import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

import jaxserve
from tests.engines import TINY, greedy

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, argument):
        monkeypatch.setattr(sys, "argv", [name, argument])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def small_engines(tiny_llm, quick_cores, monkeypatch):
    """The scripts' engines get the tests' sizes, and so share their compiled programs."""
    for name in ("LLM", "AsyncEngineArgs"):
        monkeypatch.setitem(vars(jaxserve), name, partial(getattr(jaxserve, name), **TINY))


def test_offline_batch_prints_each_answer(run, small_engines, tiny_model, tiny_llm):
    printed = run("offline_batch.py", tiny_model)
    output = tiny_llm.chat([{"role": "user", "content": "Name three fruits."}], greedy(48, ignore_eos=False))[0]
    assert printed.count("\n") == 3
    assert f"Name three fruits. -> {output.outputs[0].text!r}\n" in printed


def test_async_streaming_prints_the_stream_and_then_the_others(run, small_engines, tiny_model, tiny_llm):
    printed = run("async_streaming.py", tiny_model)
    outputs = tiny_llm.generate(["Once upon a time", "To make tea, first"], greedy(32, ignore_eos=False))
    story, tea = (output.outputs[0].text for output in outputs)
    assert printed.startswith(f"Once upon a time{story}\n") and printed.endswith(f"To make tea, first -> {tea!r}\n")


def test_openai_client_makes_a_call_and_gets_typed_output(run, server):
    printed = run("openai_client.py", f"{server.url}/v1")
    assert re.fullmatch(r"weather\('(Oslo'\) -> snow|Lima'\) -> sun)\nAdvice\(wear='\w+', stay_inside=\w+\)\n", printed)


@pytest.mark.exhaustive
def test_retrieval_puts_the_answer_first(run):
    assert "two tides a day" in run("retrieval.py", "Why does the sea rise and fall?").splitlines()[0]
