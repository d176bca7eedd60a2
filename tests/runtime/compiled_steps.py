"""Runs compile_step.py on a published model, and reads its report."""

import shutil
from pathlib import Path

from tests.processes import report_of

PUBLISHED = Path(__file__).parents[1] / "models/published"
MOST_TEMPORARY_BYTES = (64 + 2 * 128) << 20
"""In a step of up to 256 tokens: activations, and attention's splits for decodes and for prefill."""


def folder_for(name, tmp_path):
    shutil.copy(PUBLISHED / f"{name}.json", tmp_path / "config.json")
    return str(tmp_path)


def compile_published(name, sm, gpu, *flags, bucket=4096, programs="forward,full"):
    return report_of("tests.runtime.compile_step", PUBLISHED / f"{name}.json", sm, gpu, bucket, programs, *flags)


def assert_one_graph(program):
    """The host launches it once, and has no part in it after that."""
    assert program["launches"] == ["kCommandBuffer"]
    for needs_the_host in "branches", "loops_of_unknown_length", "host_transfers", "slices_by_the_host":
        assert program[needs_the_host] == 0, needs_the_host
    assert not [call for call in program["custom_calls"] if "callback" in call.lower()]
