"""Whatever a family keeps in the core is rebuilt from the tokens."""

import pytest

from jaxserve import LLM
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_carries_on_through_a_killed_core(family, tmp_path, monkeypatch):
    reference = Reference(save_family(CONFIGS[family](), tmp_path / "model"))
    (tmp_path / "faults").mkdir()
    faults = FaultFolder(tmp_path / "faults")
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    prompts = random_prompts(40, 3, 21)
    options = {"max_num_batched_tokens": 2, "max_num_seqs": 2, "max_model_len": 64, "skip_tokenizer_init": True}
    with LLM(tmp_path / "model", **TINY | options) as llm:
        faults.add(Fault(action="segfault", prompt=prompts[0], after_tokens=12))
        outputs = llm.generate(prompts, greedy(20, logprobs=2))
        assert +stats_of(llm).restarts == {"crash": 1}
    for output in outputs:
        reference.assert_greedy(output)
