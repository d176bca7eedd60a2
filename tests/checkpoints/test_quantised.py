"""Quantised checkpoints through the whole engine, against what each format's own library read from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file as save_torch

from jaxserve import LLM, StartupError
from jaxserve.checkpoints.cache_scales import read_cache_scales
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.decoder import Decoder
from tests.engines import TINY, greedy, random_prompts
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference

pytestmark = pytest.mark.usefixtures("quick_cores")
FIXTURES = Path(__file__).parent / "quantised"
NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
OPTIONS = TINY | {"skip_tokenizer_init": True}
# Each way in which groups, zero points and permutations can be cut between devices.
SHARDED = [
    ("gptq-int4-actorder", 4, False),
    ("gptq-qwen3-moe", 2, True),
    ("fp8-block", 4, False),
    ("ct-nvfp4a16-qwen3-moe", 2, True),
    *(
        pytest.param(name, devices, False, marks=pytest.mark.exhaustive)
        for name, devices in [
            ("awq", 4),
            ("gptq-v2", 2),
            ("ct-int4-qwen3-next", 4),
            ("mxfp4-gpt-oss", 2),
            ("modelopt-nvfp4", 2),
            ("modelopt-fp8", 2),
            ("modelopt-mixed-qwen3-moe", 2),
            ("ct-nvfp4", 4),
        ]
    ),
]


def largest_error(folder, **options):
    expected = load_file(Path(folder, "expected.safetensors"))
    with LLM(folder, **OPTIONS | options) as llm:
        [output] = llm.generate(expected["token_ids"].tolist(), greedy(1, prompt_logprobs=20))
    rows = zip(expected["logprobs"][:-1], output.prompt_logprobs[1:], strict=True)
    return max(abs(row[token] - entry.logprob) for row, entries in rows for token, entry in entries.items())


def edited(name, tmp_path, change):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    tensors = load_torch(FIXTURES / name / "model.safetensors")
    change(tensors)
    save_torch(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("name", "devices", "whole_experts"), [(name, 1, False) for name in NAMES] + SHARDED)
def test_a_format_gives_the_logprobs_that_its_library_does(name, devices, whole_experts):
    assert largest_error(FIXTURES / name, tensor_parallel_size=devices, enable_expert_parallel=whole_experts) < 1e-3


def test_an_early_modelopt_folder_serves_on_the_native_kernel_with_its_settings_beside(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "modelopt-nvfp4", tmp_path / "early")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with caplog.at_level("INFO", "jaxserve"):
        assert largest_error(folder, quantization="modelopt_fp4", matmul_backend="native") < 1e-3
    assert "Products in nvfp4 keep their activations in float32" in caplog.text


@pytest.mark.parametrize(
    ("name", "kind", "value"),
    [
        ("ct-nvfp4", "weight_global_scale", 0),
        ("modelopt-nvfp4", "weight_scale_2", np.nan),
        ("ct-nvfp4", "weight_scale", -1),
    ],
)
def test_an_nvfp4_scale_that_is_none_is_refused(name, kind, value, tmp_path):
    tensor = f"model.layers.1.mlp.up_proj.{kind}"
    with pytest.raises(StartupError, match=f"{tensor} .* no scale"):
        LLM(edited(name, tmp_path, lambda tensors: tensors[tensor].fill_(value)), **OPTIONS)


def test_modelopts_cache_scales_are_read_unless_they_need_its_biases():
    tensors = open_tensors(ModelFiles(str(FIXTURES / "modelopt-fp8")), Decoder)
    stored = load_torch(FIXTURES / "modelopt-fp8/model.safetensors")
    scales = tuple(stored[f"model.layers.1.self_attn.{kind}_proj.{kind}_scale"].item() for kind in "kv")
    assert read_cache_scales(tensors, 2)[1] == scales != (1, 1)
    bias = {"model.layers.1.self_attn.k_proj.k_bias": tensors["model.layers.1.self_attn.k_proj.bias"]}
    assert read_cache_scales(tensors | bias, 2) is None


def test_an_early_gptq_folder_loads_with_its_config_beside_and_biases_of_zeros(tmp_path):
    bias = {"model.layers.0.mlp.down_proj.bias": torch.zeros(128)}
    folder = edited("gptq-int4-actorder", tmp_path, lambda tensors: tensors.update(bias))
    config = json.loads((folder / "config.json").read_text())
    kept = {key: config["quantization_config"][key] for key in ("bits", "group_size", "desc_act", "sym")}
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(json.dumps(kept))
    assert largest_error(folder, quantization="gptq_marlin") < 1e-3


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-int4-actorder", {"desc_act": False}, "g_idx disagrees"),
        ("gptq-int4-actorder", {"sym": True}, "symmetric, and its zero points are not"),
        ("gptq-int4", {"bits": 3}, "bits is 3"),
        ("gptq-int4", {"group_size": 64}, "misshapen"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-int4", {"dynamic": {"-:(": {}}}, "pattern"),
        ("awq", {"version": "GEMV"}, "only gemm"),
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes.*Supported: awq"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "rotates"),
        ("ct-int4", {"config_groups": {"mx": {"format": "mxfp4-pack-quantized", "weights": {"num_bits": 4}}}}, "mxfp4"),
        ("fp8-tensor", {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_a_scheme_that_is_unknown_or_untrue_is_refused_by_name(name, change, message):
    with pytest.raises(StartupError, match=message):
        LLM(FIXTURES / name, **OPTIONS, hf_overrides={"quantization_config": change})


def test_the_quantization_option_must_agree_with_the_checkpoint(tiny_model):
    with pytest.raises(StartupError, match="is in awq already"):
        LLM(FIXTURES / "awq", **OPTIONS, quantization="int8")
    with pytest.raises(StartupError, match="is not quantised"):
        LLM(tiny_model, **OPTIONS, quantization="awq")


@pytest.mark.parametrize(("method", "family", "devices"), [("int8", "mixtral", 4), ("fp8", "phi3", 1)])
def test_quantising_at_load_rounds_each_row_as_torch_does(method, family, devices, tmp_path):
    model = save_family(CONFIGS[family](), tmp_path)
    with torch.no_grad():
        for name, weight in model.model.layers.named_parameters():
            if "proj" in name:
                scales = weight.abs().amax(-1, keepdim=True) / (127 if method == "int8" else 448)
                codes = (weight / scales).round() if method == "int8" else (weight / scales).to(torch.float8_e4m3fn)
                weight.copy_(codes.float() * scales)
    with LLM(tmp_path, **OPTIONS, quantization=method, tensor_parallel_size=devices) as llm:
        Reference(model).assert_greedy(*llm.generate(random_prompts(40), greedy(logprobs=2, prompt_logprobs=2)))


@pytest.mark.parametrize("scales", [None, [(0.013, 0.3), (0.07, 0.011)]], ids=["plain", "scaled"])
def test_an_fp8_cache_is_a_quarter_of_float32_and_rounds_as_torch_does(tmp_path, scales):
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, layer, *rest, **more):
            parts = zip((keys, values), scales[layer] if scales else (1, 1), strict=True)
            rounded = ((part / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for part, scale in parts)
            return super().update(*rounded, layer, *rest, **more)

    model, [prompt] = save_family(CONFIGS["llama"](), tmp_path), random_prompts(40)
    tensors = load_torch(tmp_path / "model.safetensors")
    for layer, pair in enumerate(scales or ()):
        for kind, scale in zip("kv", pair, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{kind}_scale"] = torch.tensor(scale)
    save_torch(tensors, tmp_path / "model.safetensors")
    with LLM(tmp_path, **OPTIONS, kv_cache_dtype="fp8") as llm:
        [output] = llm.generate(prompt, greedy(1, prompt_logprobs=0))
        assert llm._front.info.pool_bytes == 2 * 32 * 2 * 2 * 16 * 16
    got = [entries[token].logprob for token, entries in zip(prompt[1:], output.prompt_logprobs[1:], strict=True)]
    with torch.no_grad():
        rounded = model(torch.tensor([prompt]), past_key_values=Rounding()).logits[0].log_softmax(-1).numpy()
    rows = np.arange(39), prompt[1:]
    assert np.abs(rounded[rows] - got).max() < 1e-3 < np.abs(Reference(model).logprobs(prompt)[rows] - got).max()


@pytest.mark.parametrize(
    "name", ["gptq-int4-actorder", "mxfp4-gpt-oss", "ct-int4-qwen3-next", "fp8-block", "ct-nvfp4", "modelopt-fp8"]
)
def test_random_weights_stay_finite_in_each_packed_form(name):
    with LLM(FIXTURES / name, **OPTIONS, load_format="dummy") as llm:
        assert llm.generate([5, 6], greedy(3))[0].error is None
