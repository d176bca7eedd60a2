"""Recurrent state and its snapshots die with the core, and are rebuilt from the tokens."""

import pytest

from jaxserve import LLM
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference


@pytest.mark.exhaustive
def test_a_hybrid_model_carries_on_through_a_crash_an_error_and_a_neighbours_nan(tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    reference = Reference(save_family(CONFIGS["qwen3-next"](**layers), tmp_path / "model"))
    (tmp_path / "faults").mkdir()
    faults, prompts = FaultFolder(tmp_path / "faults"), random_prompts(40, 3, 21, 9)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    options = {"max_num_batched_tokens": 2, "max_num_seqs": 2, "skip_tokenizer_init": True}
    with LLM(tmp_path / "model", **TINY | options) as llm:
        faults.add(Fault(action="segfault", prompt=prompts[0], after_tokens=5, once=True))
        faults.add(Fault(action="step_error", prompt=prompts[0], after_tokens=12, once=True))
        outputs = llm.generate(prompts, greedy(20, logprobs=2))
        faults.add(Fault(action="nan", prompt=prompts[1], after_tokens=3))
        first, spoilt, *others = llm.generate(prompts, greedy(20, logprobs=2))
        assert +stats_of(llm).restarts == {"crash": 1, "step_error": 1}
    assert "NaN" in str(spoilt.error)
    for output in *outputs, first, *others:
        reference.assert_greedy(output)
