"""Each family that sees, beside transformers, on a core without a front."""

from dataclasses import replace

import pytest

from jaxserve.models import backend
from jaxserve.protocol.prompt_parts import Tokens
from tests.models.encoders.bare_core import start
from tests.models.towers.seeing import BareCore, assert_as_in_transformers, picture, text
from tests.tiny_vision import TOWERS, save_tiny_vision

OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 24, "max_num_seqs": 4}
IN_CI = {(family, 1, "auto") for family in TOWERS} - {("qwen3-vl", 1, "auto")}


@pytest.fixture(autouse=True)
def small_slices(quick_cores, monkeypatch):
    """So that most pictures take several, and windows straddle them."""
    monkeypatch.setattr(backend, "CPU", replace(backend.CPU, tower_slices=(28,)))


@pytest.mark.parametrize(
    ("family", "devices", "kernels"),
    [
        pytest.param(
            family, devices, kernels, marks=[pytest.mark.exhaustive] * ((family, devices, kernels) not in IN_CI)
        )
        for family in TOWERS
        for devices, kernels in [(1, "auto"), (2, "auto"), (2, "xla")]
    ],
)
def test_logprobs_agree_with_transformers_wherever_a_chunk_is_cut(family, devices, kernels, tmp_path):
    model = save_tiny_vision(family, tmp_path)
    device = start(tmp_path, tensor_parallel_size=devices, cpu_kernels=kernels, **OPTIONS)
    odd, tall, dot, wide = (
        picture(device, rows, columns, seed=rows, has_breaks=family == "mistral3")
        for rows, columns in [(5, 7), (8, 2), (1, 1), (2, 8)]
    )
    prompts = [
        [text(9), odd, text(5)],
        [tall, text(1), dot, text(13), wide, text(2), tall],
        [text(30, seed=1)],
    ]
    core = BareCore(device)
    outcomes = core.run(prompts, scores_prompts=True)
    assert_as_in_transformers(model, prompts, outcomes)
    assert core.pictures_encoded == 4

    # The next turn finds the last one's pages, and another prompt shares a page that ends within a picture.
    later = [[*prompts[0], Tokens(outcomes[0].tokens), wide, text(3)], [*prompts[0][:2], text(1, seed=2)]]
    outcomes = core.run(later)
    assert_as_in_transformers(model, later, outcomes)
    assert outcomes[0].cached >= 16
    assert core.pictures_encoded == 4

    for step_tokens in 1, 5, 11:
        core = BareCore(device)
        core.scheduler.max_step_tokens = step_tokens
        assert_as_in_transformers(model, prompts, core.run(prompts))
    assert device.take_compiles() == 0
