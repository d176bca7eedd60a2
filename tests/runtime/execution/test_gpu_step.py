"""What XLA makes of a whole step of a real-sized model, compiled for GPUs that are not here."""

import json
import tempfile
from functools import cache

import pytest

from jaxserve.bench.gpu_check.engines import LLAMA_8B
from tests.processes import needs_cuda_plugin, report_of
from tests.runtime.compiled_steps import MOST_TEMPORARY_BYTES, assert_one_graph, compile_published

pytestmark = needs_cuda_plugin

_GROWTH = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
MODELS = {"8b": LLAMA_8B, "70b": LLAMA_8B | _GROWTH}
# The model, its GPUs, and the bucket.
ONE_GPU, FOUR_GPUS = ("8b", 1, 8), ("70b", 4, 256)
each_deployment = pytest.mark.parametrize(
    "deployment", [pytest.param(ONE_GPU, marks=pytest.mark.exhaustive), FOUR_GPUS], ids=["8b", "70b"]
)


@cache
def compile_step(deployment, programs="forward,plain,filtered,full", *options):
    model, devices, bucket = deployment
    flags = f"-tp={devices}", "--num-gpu-blocks-override=20000", *options
    with tempfile.NamedTemporaryFile("w", buffering=1) as config:
        print(json.dumps(MODELS[model]), file=config)
        return report_of("tests.runtime.compile_step", config.name, 90, "H100", bucket, programs, *flags)


@each_deployment
def test_neither_the_pool_nor_a_weight_is_copied(deployment):
    report = compile_step(deployment)
    assert report["forward"]["aliased_bytes"] >= report["pool_bytes"]
    assert report["forward"]["temporary_bytes"] < MOST_TEMPORARY_BYTES
    for program in "forward", "plain", "filtered", "full":
        assert report[program]["copied_weights"] == []


@pytest.mark.exhaustive
def test_with_our_dense_matmul_a_step_is_one_graph_and_copies_no_weight():
    forward = compile_step(ONE_GPU, "forward", "--dense-matmul=pallas")["forward"]
    assert (forward["matmuls"], forward["copied_weights"]) == (0, [])
    assert_one_graph(forward)


@each_deployment
def test_a_layer_has_four_matmuls_since_qkv_and_gate_up_are_fused(deployment):
    assert compile_step(deployment)["forward"]["matmuls"] == 4


def test_a_layer_has_two_all_reduces_and_the_embedding_one():
    forward = compile_step(FOUR_GPUS)["forward"]
    assert (forward["all_reduces"], forward["other_collectives"]) == (2 + 1, 0)


@each_deployment
@pytest.mark.parametrize("program", ["forward", "plain", "filtered", "full"])
def test_each_program_is_one_cuda_graph_that_never_waits_for_the_host(deployment, program):
    assert_one_graph(compile_step(deployment)[program])


@pytest.mark.exhaustive
@pytest.mark.parametrize("bucket", [8, 4096])
@pytest.mark.parametrize("name", ["gpt-oss-20b", "qwen3-next-80b-int4"], ids=["windows and sinks", "hybrid"])
def test_so_is_a_step_with_experts_adapters_and_another_kind_of_layer(name, bucket):
    assert_one_graph(compile_published(name, 90, "H20", "--enable-lora", bucket=bucket, programs="forward")["forward"])


@cache
def compile_as_a_core():
    return report_of("tests.runtime.startup.compile_as_a_core")


def test_so_are_the_recurrences_even_by_the_flags_that_a_stored_program_goes_by():
    assert_one_graph(compile_as_a_core()["recurrences"])


def test_a_standby_opens_no_gpu_and_is_ready_to_link_stored_kernels():
    standby = compile_as_a_core()["standby"]
    assert not standby["has_opened_devices"]
    assert standby["mosaic_runtime"].endswith("libmosaic_gpu_runtime.so")


@pytest.mark.exhaustive
def test_enforce_eager_makes_no_graph():
    launches = compile_step(ONE_GPU, "forward", "--enforce-eager")["forward"]["launches"]
    assert "kWhile" in launches and "kCommandBuffer" not in launches


@each_deployment
def test_the_budget_for_compiling_covers_the_operands_of_the_largest_matmul(deployment):
    report = compile_step(deployment)
    assert 0 < report["forward"]["largest_matmul_bytes"] <= report["estimated_compile_bytes"]


@each_deployment
def test_only_the_alternatives_for_logprobs_are_sorted_and_not_the_vocabulary(deployment):
    report = compile_step(deployment)
    logits = deployment[2] * LLAMA_8B["vocab_size"]
    assert report["plain"]["largest_sort"] == report["filtered"]["largest_sort"] == 0
    assert 0 < report["full"]["largest_sort"] < logits / 32


@pytest.mark.exhaustive
def test_the_fallback_copies_no_pool_either_and_its_loops_are_seen_to_be_open():
    report = compile_step(ONE_GPU, "forward", "--attention-backend=xla")
    assert report["forward"]["temporary_bytes"] < report["pool_bytes"] / 64
    assert report["forward"]["loops_of_unknown_length"] > 0
