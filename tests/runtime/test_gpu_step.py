"""What XLA makes of a whole step of a real-sized model, compiled for GPUs that are not here."""

import json
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(find_spec("jax_cuda12_plugin") is None, reason="needs JAX's CUDA plugin")

# The model, its GPUs, and the bucket.
ONE_GPU, FOUR_GPUS = ("8b", 1, 8), ("70b", 4, 256)
each_deployment = pytest.mark.parametrize("deployment", [ONE_GPU, FOUR_GPUS], ids=["8b", "70b"])


@cache
def compile_step(deployment, attention="pallas"):
    model, devices, bucket = deployment
    command = [sys.executable, "-m", "tests.runtime.compile_step", model, "90", str(devices), str(bucket), attention]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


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


def test_the_twin_copies_no_pool_either_and_its_loops_are_seen_to_wait_for_the_host():
    report = compile_step(ONE_GPU, "xla")
    assert report["forward"]["temporary_bytes"] < report["pool_bytes"] / 64
    assert report["forward"]["loops_of_unknown_length"] > 0
