"""The parts that check the whole engine."""

import json
import random
import subprocess
import sys
from statistics import mean

import pytest

from jaxserve import EngineArgs
from jaxserve.bench.gpu_check import accuracy_check, engine_check, engines
from jaxserve.bench.gpu_check.cases import Context
from jaxserve.bench.gpu_check.fault_check import agreement
from jaxserve.bench.gpu_check.parts import PARTS
from jaxserve.files.model_files import ModelFiles
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.budget import Budget, Machine
from tests.processes import needs_cuda_plugin, output_of

REAL = Context(is_rehearsal=False)
H100_BYTES = 79 << 30
# What a bundle leaves out, and a bare GPU machine may lack.
ABSENT = "fastapi", "starlette", "pydantic", "uvicorn", "uvloop", "httptools", "aiohttp", "transformers", "orbax"


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", PARTS)
def test_a_part_is_rehearsed_without_a_web_framework_or_a_network(part, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "jaxserve.bench.gpu_check", "--rehearse", f"--output={tmp_path}/report.json"]
    done = subprocess.run([*command, "--only", part], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["parts"][part]["findings"]


def budget_of(config, **options):
    with engines.model_folder(REAL, config) as folder:
        args = EngineArgs(folder, **engines.OPTIONS | options)
        return Budget.of(Blueprint.read(args, ModelFiles.find(folder)), Machine(memory=H100_BYTES))


@pytest.mark.parametrize("name", accuracy_check.MODELS)
def test_a_model_that_rehearsals_shrink_fits_its_share_of_a_card_at_its_real_size(name):
    assert budget_of(accuracy_check.MODELS[name], **accuracy_check.CHECKED).fits


def test_the_full_card_has_no_room_for_another_layer():
    layers = engine_check.most_layers(REAL, H100_BYTES)
    fullest = budget_of(engine_check.QWEN_32B | {"num_hidden_layers": layers})
    assert fullest.fits
    assert fullest.weights > 0.75 * H100_BYTES
    assert not budget_of(engine_check.QWEN_32B | {"num_hidden_layers": layers + 1}).fits


def test_the_offline_prompts_are_as_long_as_sharegpts():
    assert mean(engine_check.sharegpt_lengths(1000)) == pytest.approx(215.196, rel=0.01)  # As vLLM's benchmark prints.


def test_an_engine_that_will_not_start_is_tried_once():
    def names(findings):
        cases = engines.on_one_engine(Context(is_rehearsal=True, findings=findings), None, {"work": None})
        return [case.name for case in cases]

    assert names({}) == ["start-up"]
    assert names({"start-up": {"problem": "it died", "error_tail": ""}}) == []
    assert names({"start-up": {}}) == ["start-up 2"]
    assert names({"start-up": {}, "work": {}}) == []


def test_streams_agree_after_a_changed_token_and_not_after_a_lost_or_repeated_one():
    tokens = random.Random(0).sample(range(1000), 65)
    expected = [tokens[:64]] * 2
    assert agreement([tokens[:64], [*tokens[:20], 1000, *tokens[21:64]]], expected) == 1
    assert agreement([tokens[:64], tokens[:20] + tokens[21:]], expected) == 0
    assert agreement([tokens[:64], tokens[:21] + tokens[20:63]], expected) == 0


def test_an_error_in_one_sequences_decoding_is_not_hidden_by_the_rest():
    expected = [[-8.0, -9.0] * 50] * 3
    got = [*expected[:2], expected[2][:-4] + [-8.5] * 4]
    assert accuracy_check.relative_error(got, expected, slice(None, -4)) == 0
    assert accuracy_check.relative_error(got, expected, slice(-4, None)) == 0.5


@needs_cuda_plugin
@pytest.mark.parametrize("sm", [90, pytest.param(80, marks=pytest.mark.exhaustive)])
def test_the_faulting_kernel_traps_and_writes_nothing(sm):
    ptx = output_of("tests.bench.compile_trap", sm)
    assert "trap;" in ptx
    assert "st.global" not in ptx
