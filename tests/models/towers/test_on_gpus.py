"""Towers at their published sizes, planned and compiled for GPUs that are absent."""

import json

import pytest

from jaxserve.bench.gpu_check.tower_check import QWEN3_VL_8B_TOWER
from jaxserve.cli import main
from tests.processes import needs_cuda_plugin, report_of
from tests.runtime.compiled_steps import PUBLISHED, assert_one_graph

_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_QWEN_8B = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
_QWEN_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True}


def published(name, **vision):
    return json.loads((PUBLISHED / f"{name}.json").read_text()) | {"vision_config": vision}


def qwen(model_type, architecture, **vision):
    return {"model_type": model_type, "architectures": [architecture], "text_config": _QWEN_8B, "vision_config": vision}


# Each one's config, and the tokens of its largest slice.
MODELS = {
    "qwen3-vl": (qwen("qwen3_vl", "Qwen3VLForConditionalGeneration", **QWEN3_VL_8B_TOWER), 1024),
    "qwen2.5-vl": (qwen("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", hidden_size=1280), 1024),
    "gemma3": (published("gemma-3-27b", **_SIGLIP, image_size=896, patch_size=14), 256),
    "gemma4": (published("gemma-4-31b", **_GEMMA4), 280),
    "mistral3": (published("devstral-small-2-fp8", image_size=1540, patch_size=14, hidden_act="silu"), 1024),
}


@needs_cuda_plugin
@pytest.mark.parametrize(
    ("name", "sm", "gpu", "devices"),
    [
        pytest.param("qwen3-vl", 89, "L40S", 1, marks=pytest.mark.exhaustive),
        pytest.param("qwen3-vl", 120, "RTXPRO6000", 1, marks=pytest.mark.exhaustive),
        pytest.param("qwen2.5-vl", 86, "A10G", 2, marks=pytest.mark.exhaustive),
        pytest.param("gemma3", 90, "H100", 1, marks=pytest.mark.exhaustive),
        pytest.param("gemma4", 80, "A100-80GB", 2, marks=pytest.mark.exhaustive),
        pytest.param("mistral3", 100, "B200", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_a_tower_compiles_and_works_in_place_and_a_step_is_still_one_graph(name, sm, gpu, devices, tmp_path):
    report = compile_tower(name, sm, gpu, devices, tmp_path, "begin", "advance", "merge", beside="forward,full")
    assert_one_graph(report["forward"])
    assert report["forward"]["aliased_bytes"] >= report["cache_bytes"]
    assert report["estimated_working_bytes"] == pytest.approx(report["working_bytes"], rel=0.3)


@needs_cuda_plugin
def test_a_towers_layers_compile_and_work_in_place(tmp_path):
    compile_tower("qwen3-vl", 90, "H100", 1, tmp_path, "advance")


def compile_tower(name, sm, gpu, devices, tmp_path, *stages, beside=None):
    config, size = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(config))
    towers = [f"tower_{stage}_{size}" for stage in stages]
    programs = ",".join(filter(None, [*towers, beside]))
    flags = f"-tp={devices}", "--max-model-len=32768"
    report = report_of("tests.runtime.compile_step", tmp_path / "config.json", sm, gpu, 4096, programs, *flags)
    assert report["fits"]
    for program in towers:
        assert report[program]["aliased_bytes"] >= report["cache_bytes"] - report["pool_bytes"]
        assert report[program]["temporary_bytes"] < 2**28
    return report


def test_plan_counts_the_towers_weights_and_memory_unless_it_is_left_out(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["qwen3-vl"][0]))

    def plan(*flags):
        assert main(["plan", str(tmp_path), "--gpu", "H100", *flags]) == 0
        lines = (line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" GiB"))
        return {" ".join(words[:-2]): float(words[-2]) for words in lines}

    seeing, blind = plan(), plan("--language-model-only")
    assert seeing["of which the vision tower's"] == 1.07  # 576 million weights.
    assert seeing["Weights, in bfloat16"] - blind["Weights, in bfloat16"] == pytest.approx(1.07, abs=0.011)
    memory = seeing["Pictures, of up to 16,640 tokens each"]
    assert blind["KV cache"] - seeing["KV cache"] > 1.07 + memory > 2
    assert plan('--mm-processor-kwargs={"max_pixels": 1048576}')["Pictures, of up to 1,280 tokens each"] < memory / 4
