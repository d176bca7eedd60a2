import json
import subprocess
import sys

import pytest

from jaxserve.bench.gpu_check import matmul_check
from jaxserve.bench.gpu_check.parts import run_part
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul

# What a bare GPU machine may lack.
ABSENT = "fastapi", "starlette", "pydantic", "uvicorn", "uvloop", "httptools", "aiohttp", "psutil"


@pytest.mark.exhaustive
def test_a_rehearsal_runs_every_part_without_a_web_framework_or_a_network(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "jaxserve.bench.gpu_check", "--rehearse", f"--output={tmp_path}/report.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert [len(report[part]) for part in ("check", "time", "matmul", "engine", "tune")] == [1, 1, 1, 5, 2]
    timings = report["time"] + report["matmul"]
    assert all({"ours_us", "xla_twin_us", "dense_us", "of_roofline"} < finding.keys() for finding in timings)
    assert all("ours_us" in finding for finding in report["tune"])


def test_a_part_that_crashes_keeps_its_findings_and_one_that_hangs_is_stopped():
    crash = "import os; print('{\"a\": 1}', flush=True); print('{\"cut', end='', flush=True); os.kill(os.getpid(), 9)"
    assert run_part([sys.executable, "-c", crash], 60) == ([{"a": 1}], "it ended with status -9")
    assert "was stopped" in run_part([sys.executable, "-c", "import time; time.sleep(600)"], 0.2)[1]


def test_a_wrong_matmul_is_reported_and_not_timed():
    class Negated(XlaMatmul):
        def __call__(self, *arguments, **options):
            return -super().__call__(*arguments, **options)

    finding = matmul_check.measure(matmul_check.REHEARSAL, Negated(), XlaMatmul())
    assert list(finding) == ["problem"]
    assert "differs from its fallback" in finding["problem"]
