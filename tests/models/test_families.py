"""Every family through the whole engine, against transformers."""

import json

import numpy as np
import pytest
import transformers as hf

from jaxserve import LLM
from jaxserve.models import read_config
from jaxserve.models.caches import CacheLayout
from jaxserve.models.key_value_cache import KeyValueSpec
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.models.tiny_families import CONFIGS, WITH_SIGHT, save_family
from tests.reference import Reference

pytestmark = pytest.mark.usefixtures("quick_cores")
OPTIONS = TINY | {"skip_tokenizer_init": True, "max_model_len": 128}


def assert_matches(folder, model, **options):
    """Alone, in chunks, from the prefix cache, in a batch, and after preemption."""
    first, *others = random_prompts(70, 1, 2, 9, 3, 17, 40)
    _, config = read_config(model.config.to_dict())
    windows = [config.window_of(layer.mixer) for layer in config.layers if layer.mixer != "linear_attention"]
    tables = len(CacheLayout.of([KeyValueSpec.of(config, window) for window in windows]).windows)
    reference, pages = Reference(model), 8 + 5 * (tables - 1)
    with LLM(folder, **OPTIONS | {"num_gpu_blocks_override": pages} | options) as llm:
        [alone] = llm.generate(first, greedy(4, logprobs=3, prompt_logprobs=2))
        [again] = llm.generate(first, greedy(4, logprobs=3))
        batch = llm.generate(others, greedy(40, logprobs=3))
        assert stats_of(llm).preemptions > 0
        assert stats_of(llm).restarts.total() == 0
    assert again.num_cached_tokens == 64
    for output in alone, again, *batch:
        reference.assert_greedy(output)


# Each family has one number of devices in every run, and the other two in an exhaustive one.
LAYOUTS = [
    pytest.param(family, devices, marks=[pytest.mark.exhaustive] * (devices != (4, 1, 2)[place % 3]))
    for place, family in enumerate(CONFIGS)
    for devices in (1, 2, 4)
]


@pytest.mark.parametrize(("family", "devices"), LAYOUTS)
def test_a_family_matches_transformers(family, devices, tmp_path):
    assert_matches(tmp_path, save_family(CONFIGS[family](), tmp_path), tensor_parallel_size=devices)


@pytest.mark.parametrize(("family", "devices"), [("gpt-oss", 2), ("qwen3-next", 4)])
def test_devices_that_hold_whole_experts_match(family, devices, tmp_path):
    model = save_family(CONFIGS[family](), tmp_path)
    assert_matches(tmp_path, model, tensor_parallel_size=devices, enable_expert_parallel=True)


@pytest.mark.parametrize("family", WITH_SIGHT)
def test_the_text_model_is_served_from_a_checkpoint_that_also_sees(family, tmp_path):
    model = save_family(WITH_SIGHT[family](), tmp_path, auto=hf.AutoModelForImageTextToText, max_shard_size="200KB")
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("family", ["mixtral", "qwen3.5-moe"])
def test_experts_load_from_one_tensor_for_all_of_them(family, tmp_path):
    assert_matches(tmp_path, save_family(CONFIGS[family](), tmp_path, save_original_format=False))


def test_longrope_takes_the_factors_that_suit_each_sequences_length(tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.2], "long_factor": [1.0, 3.0, 9.0]}
    config = CONFIGS["phi3"](original_max_position_embeddings=32, rope_scaling={"type": "longrope", **factors})
    reference = Reference(save_family(config, tmp_path))
    [stem] = random_prompts(60)
    prompts = [stem[:length] for length in (20, 29, 32, 33, 60)]  # They would share pages, if their keys were alike.
    with LLM(tmp_path, **OPTIONS | {"max_model_len": 100}) as llm:
        outputs = llm.generate(prompts, greedy(7, n=2, logprobs=0, prompt_logprobs=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        scored = [entry[token].logprob for token, entry in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
        np.testing.assert_allclose(scored, reference.logprobs(prompt)[range(len(prompt) - 1), prompt[1:]], atol=1e-3)
        for choice in output.outputs:
            assert len(choice.token_ids) == 7
            for place, token in enumerate(choice.token_ids):
                expected = reference.logprobs(prompt + choice.token_ids[:place])[-1]
                assert choice.logprobs[place][token].logprob == pytest.approx(expected.max(), abs=1e-3)


def test_hf_overrides_stretch_a_context_with_yarn(tmp_path, caplog):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = save_family(CONFIGS["qwen3"](rope_parameters=yarn | {"rope_theta": 500.0}), tmp_path)
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | plain))
    assert_matches(tmp_path, model, hf_overrides={"rope_scaling": yarn, "rope_scalling": 2})
    assert [record.args for record in caplog.records if "changes nothing" in record.msg] == [("'rope_scalling'",)]
