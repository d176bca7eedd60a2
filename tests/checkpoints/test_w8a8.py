"""Checkpoints that quantise activations, on a kernel that follows them as a GPU's does."""

import json
import logging
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch

from jaxserve.checkpoints.loading import load_weights
from jaxserve.checkpoints.quantisation import Quantisation
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.config import EngineArgs
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, Backend
from jaxserve.models.batch import ALL_ROWS
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.runtime.startup.blueprint import Blueprint
from tests.checkpoints.test_quantised import FIXTURES, edited

EXPECTED = load_file(FIXTURES / "w8a8.safetensors")
DOWN_PROJ = "model.layers.1.mlp.down_proj"


@dataclass(frozen=True, kw_only=True)
class W8A8(XlaMatmul):
    def form_in_use(self, form):
        return form


def load(folder, kernel, devices=1):
    files = ModelFiles(str(folder))
    blueprint = Blueprint.read(EngineArgs(str(folder), dtype="float32"), files)
    tensors = open_tensors(files, blueprint.family)
    model = blueprint.knowing(tensors).build(make_mesh(jax.devices()[:devices]), Backend.of(CPU, matmul=kernel))
    load_weights(model, tensors, lambda _: None)
    return model, blueprint.quantisation


def down_projection(model):
    return np.asarray(jax.jit(lambda inputs: model.blocks[0].mlp.down.fused(inputs, 1, ALL_ROWS))(EXPECTED["inputs"]))


def relative_errors(got, expected):
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("name", ["ct-w8a8", "ct-fp8-tensor", "ct-fp8-channel", "ct-fp8-block"])
def test_activations_are_rounded_as_compressed_tensors_rounds_them(name):
    model, _ = load(FIXTURES / name, W8A8())
    assert relative_errors(down_projection(model), EXPECTED[name]).max() < 1e-5


def test_other_kernels_leave_activations_alone_and_the_log_says_which(caplog):
    with caplog.at_level(logging.INFO, "jaxserve"):
        for kernel in W8A8(), XlaMatmul():
            model, quantisation = load(FIXTURES / "ct-w8a8", kernel)
            quantisation.log_activations(model)
    with_them, without = caplog.messages
    assert "int8 quantise their activations" in with_them
    assert "int8 keep their activations in float32" in without
    assert relative_errors(down_projection(model), EXPECTED["ct-w8a8"]).min() > 1e-3


def test_fused_modules_take_their_largest_scale_on_every_device():
    stored = load_torch(FIXTURES / "fp8-tensor/model.safetensors")
    names = [[f"model.layers.{layer}.mlp.{part}_proj.input_scale" for part in ("gate", "up")] for layer in (0, 1)]
    scales = np.array([[stored[name].item() for name in pair] for pair in names], np.float32)
    assert (scales[:, 0] != scales[:, 1]).all()
    model, _ = load(FIXTURES / "fp8-tensor", W8A8(), devices=2)
    [stack] = model.blocks[0].mlp.inner.runs
    shares = [share.data for share in stack.input_scale.get_value().addressable_shards]
    np.testing.assert_array_equal(shares, [scales.max(1)] * 2)


@pytest.mark.parametrize("scale", [None, np.nan, np.inf])
def test_a_module_that_was_never_calibrated_finds_its_scales_as_it_runs(scale, tmp_path):
    def change(tensors):
        del tensors[f"{DOWN_PROJ}.input_scale"]
        if scale is not None:
            tensors[f"{DOWN_PROJ}.input_scale"] = torch.tensor([scale])

    folder = edited("ct-w8a8", tmp_path, change)
    rounded, exact = (down_projection(load(folder, kernel)[0]) for kernel in (W8A8(), XlaMatmul()))
    errors = relative_errors(rounded, exact)
    assert 1e-3 < errors.min() < errors.max() < 0.02


@pytest.mark.parametrize(
    ("inputs", "weights", "expected"),
    [
        ({}, {}, "static"),
        ({"dynamic": True, "strategy": "token"}, {}, "dynamic"),
        ({"symmetric": False}, {}, None),
        ({}, {"symmetric": False}, None),
        ({"type": "float"}, {}, None),
        ({"num_bits": 4}, {}, None),
        ({"dynamic": True, "strategy": "group", "group_size": 32}, {}, None),
    ],
)
def test_activations_that_w8a8_cannot_follow_keep_their_bits(inputs, weights, expected):
    config = json.loads((FIXTURES / "ct-w8a8/config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["input_activations"] |= inputs
    group["weights"] |= weights
    assert Quantisation.from_config(config, None)(DOWN_PROJ, keep_unquantised=False).activations == expected
