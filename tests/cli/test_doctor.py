import errno
import importlib.metadata
import os
import sys
from types import SimpleNamespace

import jax
import pytest

from jaxserve.cli import main
from jaxserve.doctor import device_probe, diagnosis
from jaxserve.runtime.startup import devices, gpu_checks


def test_a_sound_machine_has_its_devices_kernels_and_versions_listed(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path / "new/cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(diagnosis, "LEAST_ROOM", 1)
    status, printed = main(["doctor"]), capsys.readouterr().out
    assert status == 0, printed
    for expected in f"jax {jax.__version__}", "1 x cpu", "native, for", "with a token", "Nothing to fix.":
        assert expected in printed
    assert "secret" not in printed and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("source", "timeout", "report"),
    [
        ("import ctypes; ctypes.memset(0, 0, 1)", 60, "crashed while importing: Segmentation fault"),
        ("raise ImportError('no AVX')", 60, "failed while importing: ImportError: no AVX"),
        ("import time; time.sleep(600)", 1, "hung for 1 s while"),
    ],
)
def test_a_jax_that_crashes_or_hangs_is_reported(source, timeout, report, tmp_path, monkeypatch, capsys):
    (tmp_path / "jax.py").write_text(source)
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path])
    assert main(["doctor", f"--timeout={timeout}"]) == 1
    printed = capsys.readouterr().out
    assert report in printed and "in a new environment" in printed and "Traceback" not in printed


@pytest.mark.parametrize(
    ("driver", "plugins", "fix"), [(550, [], 'pip install "jax[cuda12]"'), (470, ["cuda12"], "Upgrade the driver")]
)
def test_a_gpu_that_jax_cannot_use_gets_its_fix(driver, plugins, fix, monkeypatch):
    jax.devices()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(type(jax.config), "jax_platforms", None)
    monkeypatch.setattr(devices, "nvidia_driver", lambda: driver)
    monkeypatch.setattr(devices, "installed_cuda_plugins", lambda: plugins)
    [finding] = [finding for finding in device_probe.probe() if finding.fix and not finding.is_pending]
    assert fix in finding.fix and "--device cpu" in finding.fix


def test_a_gpu_too_old_for_the_kernels_is_told_so_and_a_sound_kernel_passes(monkeypatch):
    def kernels(capability):
        gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
        return [finding for finding in device_probe._kernels(gpu) if not finding.is_pending]

    assert ["sm_80" in finding.state and bool(finding.fix) for finding in kernels("7.5")] == [True, True]
    monkeypatch.setattr(gpu_checks, "example_step", lambda *_, **__: (None,))
    monkeypatch.setattr(gpu_checks, "_compare", lambda *_: None)
    assert [(finding.state[:6], finding.fix) for finding in kernels("9.0")] == [("Pallas", "")] * 2


def test_libraries_that_do_not_go_together_get_the_command_that_fixes_them(monkeypatch):
    real, wrong = importlib.metadata.version, {"flax": "0.1.0", "jax-cuda12-plugin": "0.4.30"}
    monkeypatch.setattr(importlib.metadata, "version", lambda name: wrong.get(name) or real(name))
    flax, plugin = [finding.fix for finding in diagnosis.check_versions() if finding.fix]
    assert flax.startswith('pip install "flax') and plugin == f'pip install "jax[cuda12]=={jax.__version__}"'


def test_a_folder_that_is_unwritable_or_nearly_full_is_a_problem(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert os.strerror(errno.ENOTDIR) in diagnosis.check_folder("Cache", tmp_path / "file/cache", "move it").state
    monkeypatch.setattr(diagnosis, "LEAST_ROOM", 1 << 70)
    assert diagnosis.check_folder("Cache", tmp_path, "move it").fix == f"Make room in {tmp_path}, or move it."
