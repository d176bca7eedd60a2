"""A replacement core serves the model that the first one did, or none."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxserve
from jaxserve import LLM, EngineUnavailableError
from jaxserve.engine.cores import launcher
from jaxserve.files.identity import weights_digest
from jaxserve.files.model_files import ModelFiles
from tests.engines import TINY, core_pid, greedy, random_prompts, tokens_of
from tests.tiny_model import save_tiny_model

PROMPTS = random_prompts(20)


def test_recovery_from_files_refuses_other_weights_or_another_config_and_takes_the_same_files_back(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(launcher, "_RETRY_DELAYS", (0,))
    folder, other = shutil.copytree(tiny_model, tmp_path / "model"), save_tiny_model(tmp_path / "other", seed=1)
    config = json.loads((folder / "config.json").read_text())
    with LLM(folder, **TINY, keep_weights=False) as llm:
        expected = tokens_of(llm.generate(PROMPTS, greedy()))
        shutil.copy(Path(other, "model.safetensors"), folder)
        (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
        os.kill(core_pid(llm), signal.SIGKILL)
        with pytest.raises(EngineUnavailableError, match="weights and config changed on disk"):
            llm.generate(PROMPTS, greedy())
        shutil.copytree(tiny_model, folder, dirs_exist_ok=True, copy_function=shutil.copy)
        assert tokens_of(llm.generate(PROMPTS, greedy())) == expected


def test_a_change_to_one_small_tensor_of_a_large_file_shows(tmp_path):
    digests = set()
    for value in 0, 1:
        large = np.zeros(1 << 20, np.float32)
        save_file({"a": large, "b": np.full(8, value, np.float32), "c": large[:-5000]}, tmp_path / "model.safetensors")
        digests.add(weights_digest(ModelFiles(str(tmp_path))))
    assert len(digests) == 2


def test_a_process_that_outlives_an_upgrade_keeps_the_programs_key_of_the_code_that_it_runs(tmp_path):
    shutil.copytree(Path(jaxserve.__file__).parent, tmp_path / "jaxserve")
    script = """
import jax
from jaxserve.runtime.execution.executables import describe_environment
open("jaxserve/models/layers/basic.py", "a").write("# Upgraded.")
print(describe_environment(jax.devices()))
open("jaxserve/models/layers/basic.py", "a").write("# Again.")
print(describe_environment(jax.devices()))
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    first, second = printed.stdout.splitlines()
    assert first == second and jaxserve.files.identity.CODE in first


def test_a_new_core_takes_the_draft_model_that_the_first_one_found(tiny_model, tmp_path, quick_cores):
    (latest := tmp_path / "latest").symlink_to(tiny_model)
    with LLM(tiny_model, **TINY, speculative_config={"model": str(latest)}) as llm:
        expected, supervisor = tokens_of(llm.generate(PROMPTS, greedy())), llm._front.supervisor
        latest.unlink()
        llm._front.run(lambda: supervisor.interrupt(supervisor.launcher.restart))
        assert tokens_of(llm.generate(PROMPTS, greedy())) == expected
