"""Published models on the GPUs that people run them on: planned from their configs, and compiled without a device."""

import json

import pytest

from jaxserve import LLM, StartupError
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.runtime.startup import startup
from tests.processes import needs_cuda_plugin
from tests.runtime.compiled_steps import assert_one_graph, compile_published, folder_for

DEPLOYMENTS = {
    "qwen2.5-32b-awq": (80, "A100-40GB", "--max-model-len=32768"),
    "glm-4-9b": (86, "RTX3080", "-tp=2", "--quantization=int8", "--max-model-len=32768"),
    "mistral-large-fp8": (90, "H100", "-tp=4", "--max-model-len=131072"),
    "mixtral-8x22b": (90, "H100", "-tp=8", "--max-model-len=65536"),
    "llama-3.3-70b": (86, "A10G", "-tp=8", "--max-model-len=32000"),
    "qwen3-next-80b-int4": (90, "H20", "--max-model-len=262144"),
    "gemma-4-31b": (90, "H100", "-tp=2", "--max-model-len=262144"),
    "gemma-4-26b-a4b": (80, "A100-80GB", "--max-model-len=262144"),
    "gemma-4-e4b": (89, "L4", "--max-model-len=131072"),
    "glm-4.5-air": (90, "H100", "-tp=4", "--enable-expert-parallel", "--max-model-len=131072"),
    "minimax-m2.5-fp8": (90, "H200", "-tp=4", "--max-model-len=196608"),
    "devstral-small-2-fp8": (89, "L40S", "--max-model-len=65536"),
    "devstral-2-123b-fp8": (90, "H100", "-tp=4", "--max-model-len=262144"),
    "olmo-3.1-32b": (90, "H100", "-tp=2", "--max-model-len=65536"),
    "olmo-2-32b": (80, "A100-80GB"),
    "granite-3.3-2b": (89, "L4", "--max-model-len=131072"),
    "smollm3-3b": (86, "A10G", "--max-model-len=65536"),
    "nemotron-3-nano-30b": (90, "H100", "--max-model-len=262144"),
    "nemotron-3-super-120b": (90, "H100", "-tp=4", "--max-model-len=262144"),
    "nemotron-h-56b": (90, "H100", "-tp=2"),
}
IN_CI = "qwen2.5-32b-awq", "mixtral-8x22b"


@needs_cuda_plugin
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in IN_CI)) for n in DEPLOYMENTS]
)
def test_the_largest_step_compiles_and_fits_the_card_with_a_whole_context(name):
    report = compile_published(name, *DEPLOYMENTS[name])
    assert report["fits"]
    without_pool = report["resident_bytes"] - report["pool_bytes"]
    assert without_pool + report["context_bytes"] + report["working_bytes"] <= report["usable_bytes"]
    assert report["forward"]["aliased_bytes"] >= report["cache_bytes"]
    assert report["forward"]["temporary_bytes"] < report["pool_bytes"] / 4
    assert "mosaic_gpu_v2" in report["forward"]["custom_calls"]
    assert report["estimated_working_bytes"] == pytest.approx(report["working_bytes"], rel=0.25)
    assert report["forward"]["largest_matmul_bytes"] <= report["estimated_compile_bytes"] <= report["usable_bytes"]
    assert report["full"]["largest_sort"] <= report["slots"] * 20 * 128  # Of vocabularies of up to 152,064.
    assert_one_graph(report["forward"])
    assert_one_graph(report["full"])


@needs_cuda_plugin
@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["llama-3.3-70b -tp=8", "gpt-oss-20b --kv-cache-dtype=fp8 --enable-lora"])
def test_a_steps_temporary_memory_does_not_grow_with_the_context_limit(command):
    name, *flags = command.split()
    short, long = (
        compile_published(name, 89, "L40S", *flags, limit, programs="forward")["forward"]
        for limit in ("--max-model-len=8192", "--max-model-len=131072")
    )
    assert long["temporary_bytes"] <= short["temporary_bytes"] + 2**16


@needs_cuda_plugin
@pytest.mark.exhaustive
def test_an_mtp_head_and_the_programs_that_copy_caches_compile_and_copy_no_whole_cache():
    programs, flags = (
        "forward,draft,copy_state,read_pool_16,write_pool",
        ["-tp=2", '--speculative-config={"method":"mtp"}'],
    )
    report = compile_published("qwen3-next-80b-int4", 90, "H100", *flags, programs=programs)
    assert report["fits"] and "mosaic_gpu_v2" in report["draft"]["custom_calls"]
    assert report["forward"]["aliased_bytes"] >= report["cache_bytes"]
    assert report["draft"]["temporary_bytes"] < 2**30
    assert all(report[name]["temporary_bytes"] < 2**27 for name in ("copy_state", "read_pool_16", "write_pool"))


def test_plan_prints_the_budget_of_each_gpu(tmp_path, capsys):
    assert main(["plan", folder_for("llama-3.3-70b", tmp_path), "--gpu", "h100", "--tensor-parallel-size", "4"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Weights, in bfloat16 32.86 GiB" in lines  # A quarter of 70,553,706,496 weights, and whole norms.
    assert "one context of 131,072 tokens takes 10.00 GiB" in lines
    assert lines[-1].startswith("It fits.")


@pytest.mark.parametrize(("gpu", "at_once"), [("H100", 3), ("RTXPRO6000", 4), ("B200", 4), ("56GiB", 2)])
def test_plan_says_how_many_programs_a_gpu_has_room_to_compile(gpu, at_once, tmp_path, capsys):
    assert main(["plan", folder_for("llama-3.3-70b", tmp_path), "--gpu", gpu, "-tp", "4"]) == 0
    # Each takes 17.5 GiB for a quarter of the 80 gate and up matrices, and 2.8 of working memory.
    assert f"Compiling, {at_once} at a time" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command",
    [
        "llama-3.3-70b --gpu H100",
        "llama-3.3-70b --gpu A10G -tp 8 --max-model-len 131072",
        "glm-4-9b --gpu RTX3080 -tp 2",
        "qwen3-next-80b-int4 --gpu 48GiB",
        "gpt-oss-20b --gpu L4 --kv-cache-memory-bytes 20G",
    ],
)
def test_every_remedy_that_plan_names_makes_the_model_fit(command, tmp_path, capsys):
    name, *flags = command.split()
    assert main(["plan", folder_for(name, tmp_path), *flags]) == 1
    for remedy in capsys.readouterr().out.partition("It would fit with ")[2].strip(".\n").split(", or with "):
        assert main(["plan", str(tmp_path), *flags, *remedy.split()]) == 0


def test_a_model_that_cannot_fit_is_refused_before_any_weights_are_fetched(quick_cores, tmp_path, monkeypatch):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00030.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(startup, "host_memory", lambda: 100 << 30)
    monkeypatch.setattr(ModelFiles, "fetch", None)
    with pytest.raises(StartupError, match=r"has 100\.0 GiB: 131\.4 for weights.*fit with .*--quantization int8"):
        LLM(folder_for("llama-3.3-70b", tmp_path), skip_tokenizer_init=True, standby_core=False)


def test_an_old_chatglm_folder_is_refused_with_the_name_of_its_hf_version(tmp_path):
    with pytest.raises(StartupError, match="glm-4-9b-chat-hf"):
        LLM(folder_for("glm-4-9b-chatglm", tmp_path), standby_core=False)
