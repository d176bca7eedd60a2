import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxserve import LLM, EngineArgs, StartupError
from jaxserve.bench.chaos import costly
from jaxserve.bench.server_process import ServerProcess
from jaxserve.cli import main
from tests.engines import TINY, flags

ROOT = Path(__file__).parents[2]


def test_server_py_is_the_serve_command_and_its_help_is_grouped_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", ROOT / "server.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--gpu-memory-utilization" in result.stdout.partition("\nDevices and memory:\n")[2].partition("\n\n")[0]
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jaxserve.cli" in imported
    assert not imported & {"jax", "numpy", "transformers", "huggingface_hub", "fastapi", "aiohttp", "rich", "yaml"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "Name a model"),
        (["serve", "m", "--api-key", ""], "api_key is empty"),
        (["serve", "m", "--gpu-memory-utilization=1.5"], "at most 1"),
        (["plan", "./no/such/folder", "--gpu=L4", "--port=0"], "neither a folder nor a hub name"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("port", "message"), [("0", "has no config.json"), ("{busy}", "Address already in use")])
def test_a_server_that_cannot_start_prints_one_line_and_no_traceback(port, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = ROOT / "docs", "--port", port.format(busy=busy.getsockname()[1])
        result = subprocess.run([sys.executable, "-m", "jaxserve", "serve", *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_sampling_defaults_can_be_overridden(tiny_model, quick_cores):
    with LLM(tiny_model, **TINY, override_generation_config={"temperature": 0.25}, enforce_eager=True) as llm:
        assert llm.get_default_sampling_params().temperature == 0.25
    for wrong in {"temperature": -1}, {"num_beams": 5}, {"top_k": None}:
        with pytest.raises(StartupError, match="override_generation_config"):
            EngineArgs("m", override_generation_config=wrong)


# This seed starts with one fault for each way of injecting them. tests/engine/recovery/test_recovery.py has every kind.
@pytest.mark.parametrize("faults", [6, pytest.param(17, marks=pytest.mark.exhaustive)])
def test_a_short_chaos_run_keeps_the_promise(tiny_model, capsys, faults):
    options = "--standby-core", "--step-timeout=3", "--seed=447", f"--faults={faults}"
    assert main(["chaos", tiny_model, *flags(TINY), *options]) == 0
    printed = capsys.readouterr().out
    kinds = "poison request", "SIGKILL", "scheduler_error", "NaN", "flipped_byte", "files overwritten"
    assert all(text in printed for text in (*kinds, "The promise held."))


@pytest.mark.parametrize("requests", [400, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_a_short_soak_leaks_nothing(tiny_model, capsys, requests):
    assert main(["chaos", tiny_model, *flags(TINY), f"--soak={requests}"]) == 0
    assert "The promise held." in capsys.readouterr().out


def test_costly_calls_fail_nobody_else_and_give_back_all_that_they_paid(tiny_model, monkeypatch):
    monkeypatch.setattr(costly, "_QUIET_SECONDS", 0.4)
    options = [*flags(TINY), *costly.SERVER_FLAGS, "--shutdown-timeout=0"]
    with ServerProcess(tiny_model, options, api_key=costly.INNOCENT_KEY) as server:
        result = asyncio.run(costly.run_costly(server, calls=60, clients=30, seed=0, on_call=lambda: None))
        assert "Traceback" not in server.log
    assert result.faults == []
    assert result.statuses.total() == 60 and result.flooded.tokens and result.tables()
