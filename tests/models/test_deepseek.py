"""What DeepSeek V3 has that other families lack: a cache of latents, and a matrix that is absorbed into both sides."""

import json
from functools import partial

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import AbstractMesh
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file as save_torch

from jaxserve import LLM, EngineArgs, LoRARequest, StartupError
from jaxserve.checkpoints.accounting import account_for_every_tensor
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import GPU, Backend
from jaxserve.models.layers.linear import Linear, Matrices
from jaxserve.models.sharding import TENSOR
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.sizing import bytes_per_device
from jaxserve.training import add_lora, load_model
from jaxserve.training import save_adapter as save_trained_adapter
from tests.adapters import save_adapter
from tests.checkpoints.test_quantised import FIXTURES, NAMES
from tests.engines import TINY, greedy, random_prompts, tokens_of
from tests.models.test_families import assert_matches
from tests.models.tiny_families import CONFIGS, save_family
from tests.mtp import MtpHead
from tests.processes import needs_cuda_plugin
from tests.reference import Reference
from tests.runtime.compiled_steps import assert_one_graph, compile_published, folder_for

pytestmark = pytest.mark.usefixtures("quick_cores")
exhaustive = pytest.mark.exhaustive
OPTIONS = TINY | {"skip_tokenizer_init": True, "max_model_len": 128}
NATIVE = {"attention_backend": "native", "matmul_backend": "native"}
BLOCK = 16


def blueprints(folder, **options):
    return Blueprint.read(EngineArgs(str(folder), **options), ModelFiles.find(str(folder))).with_draft


def build(folder, devices=1, **options):
    """The model and any that drafts for it, with abstract weights, for H100s."""
    backend = Backend.of(GPU, attention=PallasAttention(compute_capability=90))
    return [each.build(AbstractMesh((devices,), (TENSOR,)), backend) for each in blueprints(folder, **options)]


def save_in_block_fp8(config, folder):
    """As DeepSeek's README_WEIGHTS.md has it. Returns transformers' model, with the weights that it stands for."""
    model = save_family(config, folder)
    stored, restored = load_torch(folder / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        if "_proj" in name and weight.ndim == 2:
            padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % BLOCK, 0, -len(weight) % BLOCK))
            scales = padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK).abs().amax((1, 3)) / 448
            spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            weight = stored[name].float() * spread
        restored[name] = weight
    save_torch(restored, folder / "model.safetensors", {"format": "pt"})
    model = type(model).from_pretrained(folder, experts_implementation="eager")
    save_torch(stored, folder / "model.safetensors", {"format": "pt"})
    fp8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": fp8}))
    return model


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("name", ["deepseek-v3", "kimi-k2"])
def test_a_token_takes_the_cache_that_the_paper_says(name, devices, tmp_path):
    """DeepSeek-V2's table 1: (d_c + d_h^R) * l elements a token."""
    [model] = build(folder_for(name, tmp_path), devices)
    page = model.cache_layout.declare_pool(model.layout, pages=1, page_size=16, dtype=model.layout.dtype)
    assert bytes_per_device(page) * len(model.cache_layout.windows) / 16 == (512 + 64) * 61 * 2


@pytest.mark.parametrize("options", [NATIVE, pytest.param({"tensor_parallel_size": 4}, marks=exhaustive)], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_block_fp8_checkpoint_serves_adapters_beside_itself_with_the_same_bits_in_any_batch(options, tmp_path):
    base = save_in_block_fp8(CONFIGS["deepseek-v3"](), tmp_path / "base")
    modules = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    made = [save_adapter(base, tmp_path / str(seed), seed, target_modules=modules) for seed in (0, 1)]
    requests, references = zip(*made, (None, Reference(base)), strict=True)
    adapters = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "enable_prefix_caching": False}
    prompts, params = random_prompts(21, 6, 37), greedy(logprobs=2)
    with LLM(tmp_path / "base", **OPTIONS | adapters | options) as llm:
        outputs = llm.generate(prompts, params, lora_request=requests)
        [alone] = llm.generate(prompts[1], params, lora_request=requests[1])
    for output, reference in zip(outputs, references, strict=True):
        reference.assert_greedy(output)
    assert tokens_of([alone]) == tokens_of(outputs[1:2])
    assert options != NATIVE or alone.outputs[0].logprobs == outputs[1].outputs[0].logprobs


@pytest.mark.parametrize("family", ["deepseek-v3", "glm4.5"])
def test_the_layer_after_the_last_is_the_mtp_heads_and_the_model_never_opens_it(family, tmp_path):
    MtpHead(save_family(CONFIGS[family](), tmp_path)).save_into(tmp_path)
    options = {"speculative_config": {"method": "deepseek_mtp"}}
    for blueprint, model in zip(blueprints(tmp_path, **options), build(tmp_path, **options), strict=True):
        tensors = open_tensors(blueprint.files, blueprint.family, blueprint.config)
        account_for_every_tensor(model, tensors)
        assert {name.startswith("model.layers.3.") for name in tensors} == {blueprint.is_mtp_head}


@exhaustive
def test_queries_that_are_not_compressed_and_a_router_without_groups_match_transformers(tmp_path):
    changes = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False, "attention_bias": True}
    assert_matches(tmp_path, save_family(CONFIGS["deepseek-v3"](**changes), tmp_path), tensor_parallel_size=2)


@exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_of_any_format_can_be_unpacked_as_it_is_loaded(name, monkeypatch):
    monkeypatch.setattr(Linear, "__init__", lambda *a, init=Linear.__init__, **k: init(*a, **k | {"unpacked": True}))
    expected, model = load_file(FIXTURES / name / "expected.safetensors"), load_model(FIXTURES / name, dtype="float32")
    assert not any(stack.scheme for stack in find_modules(model, Matrices))
    np.testing.assert_allclose(
        jax.nn.log_softmax(model(expected["token_ids"][None])[0]), expected["logprobs"], atol=1e-3
    )


@exhaustive
def test_an_adapter_that_was_trained_on_keys_and_values_gives_the_same_when_it_is_absorbed(tmp_path):
    save_family(CONFIGS["deepseek-v3"](), tmp_path / "base")
    model = load_model(tmp_path / "base", dtype="float32", tensor_parallel_size=2)
    add_lora(model, target_modules=["kv_b_proj"])
    nnx.update(model, jax.tree.map(partial(jax.numpy.add, 0.05), nnx.state(model, nnx.LoRAParam)))
    save_trained_adapter(model, tmp_path / "adapter")
    [prompt], request = random_prompts(30), LoRARequest("trained", 1, str(tmp_path / "adapter"))
    with LLM(tmp_path / "base", **OPTIONS, enable_lora=True) as llm:
        adapted, plain = llm.generate([prompt] * 2, greedy(1, prompt_logprobs=0), lora_request=[request, None])
    scores = [
        [row[t].logprob for t, row in zip(prompt[1:], o.prompt_logprobs[1:], strict=True)] for o in (adapted, plain)
    ]
    np.testing.assert_allclose(scores[0], model.logprobs([prompt])[0], atol=1e-3)
    assert np.abs(np.subtract(*scores)).max() > 0.05


@exhaustive
def test_an_fp8_cache_of_latents_takes_the_checkpoints_scale(tmp_path):
    """Latents this large would saturate without it."""
    model = save_family(CONFIGS["deepseek-v3"](), tmp_path)

    def typical_error():
        with LLM(tmp_path, **OPTIONS, kv_cache_dtype="fp8") as llm:
            [output] = llm.generate(random_prompts(60), greedy(1, logprobs=1, prompt_logprobs=1))
        return np.median(Reference(model).errors(output))

    of_small_latents = typical_error()
    tensors = load_torch(tmp_path / "model.safetensors")
    for layer in range(model.config.num_hidden_layers):
        attention = f"model.layers.{layer}.self_attn"
        tensors[f"{attention}.kv_a_layernorm.weight"] *= 1024
        tensors[f"{attention}.kv_b_proj.weight"] /= 1024
        tensors[f"{attention}.k_scale"] = torch.tensor(16.0)
    save_torch(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert typical_error() < 1.5 * of_small_latents < 0.3


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("kimi-k2", {"speculative_config": {"method": "mtp"}}, "num_nextn_predict_layers is 0"),
        ("deepseek-v3", {"hf_overrides": {"moe_layer_freq": 2}}, "moe_layer_freq"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(name, options, named, tmp_path):
    with pytest.raises(StartupError, match=named):
        build(folder_for(name, tmp_path), **options)


def test_plan_fits_deepseek_v3_on_eight_h200s(tmp_path, capsys):
    assert main(["plan", folder_for("deepseek-v3", tmp_path), "--gpu", "H200", "-tp", "8"]) == 0
    assert "one context of 163,840 tokens takes 10.72 GiB" in " ".join(capsys.readouterr().out.split())


@needs_cuda_plugin
@exhaustive
@pytest.mark.parametrize(
    ("name", "sm", "gpu", "flags"),
    [
        ("deepseek-v3", 90, "H200", ["-tp=8", '--speculative-config={"method":"mtp"}']),
        ("kimi-k2", 100, "B200", ["-tp=8", "--enable-lora"]),
    ],
)
def test_a_flagships_largest_step_compiles_and_fits_with_a_whole_context(name, sm, gpu, flags):
    programs = "forward,full,draft" if name == "deepseek-v3" else "forward,full"
    report = compile_published(name, sm, gpu, *flags, programs=programs)
    print(report)
    assert report["fits"]
    without_pool = report["resident_bytes"] - report["pool_bytes"]
    assert without_pool + report["context_bytes"] + report["working_bytes"] <= report["usable_bytes"]
    assert report["forward"]["aliased_bytes"] >= report["cache_bytes"]
    assert report["forward"]["temporary_bytes"] < report["pool_bytes"] / 4
    assert report["forward"]["copied_weights"] == []
    assert_one_graph(report["forward"])
