"""Runs one of the tests' own modules in a process of its own, as compiling for an absent GPU needs."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

needs_cuda_plugin = pytest.mark.skipif(find_spec("jax_cuda12_plugin") is None, reason="needs JAX's CUDA plugin")


def output_of(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def report_of(module, *arguments):
    return json.loads(output_of(module, *arguments).splitlines()[-1])
