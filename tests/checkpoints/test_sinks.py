"""On a GPU, the first device has no room for a share that is on its way to another."""

import jax
import pytest

from jaxserve import EngineArgs
from jaxserve.checkpoints.loading import load_weights
from jaxserve.checkpoints.random_weights import randomise_weights
from jaxserve.checkpoints.tensor_files import open_tensors
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import GPU, Backend
from jaxserve.models.flops import weights_of
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.execution.adapter_slots import empty_the_slots
from jaxserve.runtime.startup.blueprint import Blueprint


@pytest.mark.parametrize("is_random", [False, True])
def test_no_share_of_a_weight_is_made_on_one_device_and_copied_to_another(is_random, tiny_model):
    files = ModelFiles.find(tiny_model)
    blueprint = Blueprint.read(EngineArgs(tiny_model, tensor_parallel_size=4, enable_lora=True), files)
    model = blueprint.build(make_mesh(jax.devices()), Backend.of(GPU))
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        if is_random:
            randomise_weights(model)
        else:
            load_weights(model, open_tensors(files, blueprint.family), lambda _: None)
        empty_the_slots(model)
    assert {len(array.devices()) for array in weights_of(model)} == {4}
