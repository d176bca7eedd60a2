"""Nemotron-H's own settings, and its Mamba2 state through drafts, adapters and a killed core."""

import json
import math

import pytest
import torch

from jaxserve import LLM, StartupError
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.models import read_config
from tests.adapters import save_adapter
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.models.test_families import OPTIONS, assert_matches
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference
from tests.runtime.compiled_steps import PUBLISHED

NO_ROUTER = {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
DENSE = NO_ROUTER | {"layers_block_type": ["linear_attention", "mlp", "full_attention"]}


def save_with_a_long_memory(folder, **changes):
    """Random weights would halve a state at every token, and soon hide a fault in it."""
    model = save_family(CONFIGS["nemotron-h"](**changes), folder)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, 2, len(parameter)))
    model.save_pretrained(folder)
    return model


def published(name):
    return json.loads((PUBLISHED / f"{name}.json").read_text())


def test_each_spelling_of_the_layers_and_of_infinity_is_read():
    as_published = published("nemotron-3-super-120b")
    names = {"M": "mamba", "*": "attention", "E": "moe"}
    as_saved_now = as_published | {
        "layers_block_type": [names[letter] for letter in as_published["hybrid_override_pattern"]],
        "hybrid_override_pattern": None,
        "time_step_limit": [0.0, {"__float__": "Infinity"}],
    }
    _, config = read_config(as_published)
    assert read_config(as_saved_now)[1] == config
    assert (len(config.layers), config.experts.latent_size) == (88, 1024)
    assert config.mixer_config.step_limits == (0, math.inf)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hybrid_override_pattern": "M*G"}, "layer 'G'"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"mamba_n_groups": 7}, "7 groups"),
    ],
)
def test_what_would_give_other_numbers_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        read_config(published("nemotron-h-56b") | change)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        (DENSE | {"use_bias": True, "mlp_bias": True}, {"tensor_parallel_size": 2}),
        ({"use_conv_bias": False, "time_step_limit": (0.5, 0.9), "n_groups": 1}, {"tensor_parallel_size": 4}),
        (DENSE | {"n_groups": 3}, {"cpu_kernels": "xla"}),
        ({"n_groups": 3, "moe_latent_size": None}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["biases", "one group on four devices", "dense, in XLA", "three groups on two devices"],
)
def test_each_setting_matches_transformers(quick_cores, changes, options, tmp_path):
    assert_matches(tmp_path, save_with_a_long_memory(tmp_path, **changes), **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_an_adapter_and_rejected_drafts_match_transformers(quick_cores, devices, tmp_path):
    base = save_with_a_long_memory(tmp_path / "base")
    save_family(CONFIGS["nemotron-h"](**DENSE), tmp_path / "draft")
    adapter, adapted = save_adapter(base, tmp_path / "adapter", target_modules=["in_proj", "q_proj", "up_proj"])
    drafts = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
    options = {"enable_lora": True, "speculative_config": drafts, "tensor_parallel_size": devices}
    with LLM(tmp_path / "base", **OPTIONS | options) as llm:
        outputs = llm.generate(random_prompts(21, 40), greedy(20, logprobs=2), lora_request=[adapter, None])
        assert stats_of(llm).draft_tokens > stats_of(llm).accepted_tokens
    adapted.assert_greedy(outputs[0])
    Reference(base).assert_greedy(outputs[1])


@pytest.mark.exhaustive
def test_a_killed_core_changes_no_bit(tmp_path, monkeypatch):
    reference = Reference(save_with_a_long_memory(tmp_path / "model"))
    (tmp_path / "faults").mkdir()
    faults, prompts = FaultFolder(tmp_path / "faults"), random_prompts(40, 3, 21)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    options = {"max_num_batched_tokens": 4, "max_num_seqs": 4, "skip_tokenizer_init": True}
    with LLM(tmp_path / "model", **TINY | options) as llm:
        alone = [llm.generate(prompt, greedy(20, logprobs=2))[0] for prompt in prompts]
        faults.add(Fault(action="segfault", prompt=prompts[0], after_tokens=9, once=True))
        recovered = llm.generate(prompts, greedy(20, logprobs=2))
        assert +stats_of(llm).restarts == {"crash": 1}
    for output, undisturbed in zip(recovered, alone, strict=True):
        reference.assert_greedy(output)
        assert output.outputs[0].logprobs == undisturbed.outputs[0].logprobs
