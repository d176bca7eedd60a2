"""The examples, on the tiny model."""

import re
import runpy
from pathlib import Path

import numpy as np
import peft
import pytest

from jaxserve import LLM, LoRARequest
from jaxserve.runtime.scheduling.buckets import Ladder
from tests.engines import TINY, greedy
from tests.reference import Reference


@pytest.fixture
def run(tiny_model, capsys, monkeypatch):
    def run(example, *arguments):
        path = Path(__file__).parents[2] / "examples" / example
        runpy.run_path(str(path))["main"](["--model", tiny_model, *map(str, arguments)])
        return capsys.readouterr().out

    monkeypatch.setattr(Ladder, "up_to", lambda largest, **_: Ladder((largest,)))
    return run


def test_the_lora_examples_loss_falls_and_its_adapter_does_the_same_in_peft(run, tiny_model, tmp_path):
    printed = run("lora_finetune.py", tmp_path, "--steps", 20, "--learning-rate", 0.01)
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert losses[-1] < losses[0] / 2
    without, with_it = re.findall(r"the adapter: (.*)", printed)
    assert without != with_it

    reference = Reference(peft.PeftModel.from_pretrained(Reference(tiny_model).model, tmp_path))
    with LLM(tiny_model, in_process=True, enable_lora=True, **TINY) as llm:
        [output] = llm.generate("the fox", greedy(logprobs=3), lora_request=LoRARequest("ours", 1, str(tmp_path)))
    reference.assert_greedy(output)


def test_the_grpo_examples_reward_rises(run, tmp_path):
    printed = run("grpo.py", "--steps", 30, "--learning-rate", 0.01, "--save", tmp_path)
    rewards, gaps = np.array(re.findall(r"reward (\S+), logprobs within (\S+),", printed), float).T
    assert rewards[-5:].mean() > rewards[:5].mean() + 0.2
    assert gaps.max() < 1e-3  # So the engine had the trainer's weights at every step.
    assert (tmp_path / "jaxserve.json").exists()
