"""Every family through the whole engine, against transformers."""

import json
import re

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from jaxserve import LLM, EngineArgs
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, Backend
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.startup.blueprint import Blueprint
from tests.adapters import save_adapter
from tests.engines import TINY, greedy, random_prompts, stats_of
from tests.models.tiny_families import CONFIGS, WITH_SIGHT, save_family
from tests.reference import Reference

pytestmark = pytest.mark.usefixtures("quick_cores")
OPTIONS = TINY | {"skip_tokenizer_init": True, "max_model_len": 128}


def pages_for_one_context(folder, devices):
    """Few enough that a batch is preempted."""
    blueprint = Blueprint.read(EngineArgs(model=str(folder)), ModelFiles(str(folder)))
    windows = blueprint.build(make_mesh(jax.devices()[:devices]), Backend.of(CPU)).cache_layout.windows
    return max(sum(5 if window else 8 for window in windows), 8)


def assert_matches(folder, model, **options):
    """Alone, in chunks, from the prefix cache, in a batch, and after preemption."""
    first, *others = random_prompts(70, 1, 2, 9, 3, 17, 40)
    reference = Reference(model)
    pages = pages_for_one_context(folder, options.get("tensor_parallel_size", 1))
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


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_serves_an_adapter_beside_its_base(family, tmp_path):
    base = save_family(CONFIGS[family](), tmp_path / "base")
    request, adapted = save_adapter(base, tmp_path / "adapter", target_modules=linear_modules_of_layers(base))
    with LLM(tmp_path / "base", **OPTIONS, enable_lora=True, max_lora_rank=8, tensor_parallel_size=2) as llm:
        outputs = llm.generate(random_prompts(20) * 2, greedy(logprobs=2), lora_request=[request, None])
    adapted.assert_greedy(outputs[0])
    Reference(base).assert_greedy(outputs[1])


def linear_modules_of_layers(model):
    """Except the output of a Mamba layer, which peft refuses to adapt."""
    is_linear = torch.nn.Linear | hf.pytorch_utils.Conv1D
    names = [name for name, module in model.named_modules() if isinstance(module, is_linear)]
    return [name for name in names if re.search(r"\.\d", name) and not name.endswith(".mixer.out_proj")]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_is_planned_from_its_config_alone(family, tmp_path, capsys):
    CONFIGS[family]().save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--gpu", "H100", "-tp", "2"]) == 0
    assert "It fits" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("gpt-oss", 2),
        ("qwen3-next", 4),
        *(pytest.param(family, 2, marks=pytest.mark.exhaustive) for family in ("glm4.5", "gemma4-moe")),
    ],
)
def test_devices_that_hold_whole_experts_match(family, devices, tmp_path):
    model = save_family(CONFIGS[family](), tmp_path)
    assert_matches(tmp_path, model, tensor_parallel_size=devices, enable_expert_parallel=True)


def test_gemma_4_loads_as_published_with_its_first_spelling_and_projections_that_no_layer_uses(tmp_path):
    model = save_family(WITH_SIGHT["gemma4"](), tmp_path, auto=hf.AutoModelForImageTextToText)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"]["global_head_dim"] = 32
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(tmp_path / "model.safetensors")
    for module in "k_proj", "v_proj", "k_norm":
        name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
        tensors[name.format(6)] = tensors[name.format(3)] + 1
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("family", ["gemma3", "ministral3", "qwen3.5-moe"])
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
