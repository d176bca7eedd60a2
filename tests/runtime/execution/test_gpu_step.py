"""What XLA makes of a whole step of a real-sized model, compiled for GPUs that are not here."""

import json
import tempfile
from functools import cache

import pytest

from jaxserve.bench.gpu_check.engine_check import LLAMA_8B
from tests.processes import needs_cuda_plugin, report_of

pytestmark = needs_cuda_plugin

_GROWTH = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
MODELS = {"8b": LLAMA_8B, "70b": LLAMA_8B | _GROWTH}
# The model, its GPUs, and the bucket.
ONE_GPU, FOUR_GPUS = ("8b", 1, 8), ("70b", 4, 256)
each_deployment = pytest.mark.parametrize(
    "deployment", [pytest.param(ONE_GPU, marks=pytest.mark.exhaustive), FOUR_GPUS], ids=["8b", "70b"]
)


@cache
def compile_step(deployment, attention="pallas"):
    model, devices, bucket = deployment
    programs = "forward,plain,filtered,full" if attention == "pallas" else "forward"
    flags = f"-tp={devices}", f"--attention-backend={attention}", "--num-gpu-blocks-override=20000"
    with tempfile.NamedTemporaryFile("w", buffering=1) as config:
        print(json.dumps(MODELS[model]), file=config)
        return report_of("tests.runtime.compile_step", config.name, 90, "H100", bucket, programs, *flags)


@each_deployment
def test_neither_the_pool_nor_a_weight_is_copied(deployment):
    report = compile_step(deployment)
    assert report["forward"]["aliased_bytes"] >= report["pool_bytes"]
    assert report["forward"]["temporary_bytes"] < 2**26
    for program in "forward", "plain", "filtered", "full":
        assert report[program]["copied_weights"] == []


@each_deployment
def test_a_layer_has_four_matmuls_since_qkv_and_gate_up_are_fused(deployment):
    assert compile_step(deployment)["forward"]["matmuls"] == 4


def test_a_layer_has_two_all_reduces_and_the_embedding_one():
    forward = compile_step(FOUR_GPUS)["forward"]
    assert (forward["all_reduces"], forward["other_collectives"]) == (2 + 1, 0)


@each_deployment
@pytest.mark.parametrize("program", ["forward", "plain", "filtered", "full"])
def test_no_program_waits_for_the_host_so_each_can_be_a_cuda_graph(deployment, program):
    report = compile_step(deployment)[program]
    assert (report["branches"], report["loops_of_unknown_length"], report["host_transfers"]) == (0, 0, 0)
    assert not [call for call in report["custom_calls"] if "callback" in call.lower()]


@pytest.mark.exhaustive
def test_the_fallback_copies_no_pool_either_and_its_loops_are_seen_to_wait_for_the_host():
    report = compile_step(ONE_GPU, "xla")
    assert report["forward"]["temporary_bytes"] < report["pool_bytes"] / 64
    assert report["forward"]["loops_of_unknown_length"] > 0
