import argparse
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxserve import EngineArgs
from jaxserve.cli import main, serve
from jaxserve.cli.flags import engine_args, server_command, with_dashes
from tests.engines import TINY, flags

ROOT = Path(__file__).parents[2]


def parse(*arguments):
    parser = argparse.ArgumentParser()
    serve.configure(parser)
    return parser.parse_args(with_dashes(list(arguments)))


def test_flags_are_spelt_as_vllm_spells_them_and_pass_on_unchanged():
    parsed = parse(
        "a_b",
        "-tp",
        "2",
        "--max_model_len=8K",
        "--no-enable-prefix-caching",
        "--dtype",
        "half",
        "--block-size",
        "32",
        '--hf-overrides={"a": [true]}',
    )
    expected = EngineArgs(
        "a_b",
        tensor_parallel_size=2,
        max_model_len=8192,
        enable_prefix_caching=False,
        dtype="half",
        block_size=32,
        hf_overrides={"a": [True]},
    )
    assert engine_args(parsed) == expected
    model, passed_on = server_command(parsed)
    assert engine_args(parse("--model", model, *passed_on)) == expected


def test_server_py_is_the_serve_command():
    result = subprocess.run([sys.executable, ROOT / "server.py", "--help"], capture_output=True, text=True, check=True)
    assert "--gpu-memory-utilization" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["./no/such/folder", "--port=0"], "neither a folder nor a hub name"),
        ([str(ROOT / "docs"), "--port=0"], "has no config.json"),
        (["m", "--api-key", ""], "api_key is empty"),
        (["m", "--gpu-memory-utilization=1.5"], "at most 1"),
        (["m", "--port={busy}"], "Address already in use"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = [argument.format(busy=busy.getsockname()[1]) for argument in arguments]
        result = subprocess.run([sys.executable, "-m", "jaxserve", "serve", *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_a_short_chaos_run_keeps_the_promise(tiny_model, capsys):
    assert main(["chaos", tiny_model, *flags(TINY), "--standby-core", "--step-timeout=3", "--seed=1"]) == 0
    printed = capsys.readouterr().out
    assert "poison request" in printed and "The promise held." in printed


def test_a_short_soak_leaks_nothing(tiny_model, capsys):
    assert main(["chaos", tiny_model, *flags(TINY), "--soak=2000"]) == 0
    assert "The promise held." in capsys.readouterr().out
