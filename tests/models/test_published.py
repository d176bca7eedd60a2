"""The configs and tensor names of published models. published/README.md says where each came from."""

import json
import re

import jax
import numpy as np
import pytest

from jaxserve import EngineArgs
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, Backend
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.sharding import make_mesh
from jaxserve.models.weights import Vector, find_modules
from jaxserve.runtime.startup.blueprint import Blueprint
from tests.runtime.compiled_steps import PUBLISHED, folder_for

NAMES = sorted({path.stem for path in PUBLISHED.glob("*.json")} - {"glm-4-9b-chatglm"})


def read(name, tmp_path):
    folder = folder_for(name, tmp_path)
    return Blueprint.read(EngineArgs(model=folder), ModelFiles(folder))


def published_tensors(name):
    """Each line has a name, in which {0-2,5} stands for layers, and may have a shape."""
    for line in (PUBLISHED / f"tensors/{name}.txt").read_text().splitlines():
        pattern, _, sizes = line.partition(" ")
        shape = tuple(map(int, sizes.split("x"))) if sizes else ()
        before, layers, after = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", pattern).groups()
        if not layers:
            yield pattern, shape
        for span in layers.split(",") if layers else ():
            first, _, last = span.partition("-")
            yield from ((f"{before}{layer}{after}", shape) for layer in range(int(first), int(last or first) + 1))


def wanted_tensors(model):
    wanted = {}
    for module in *find_modules(model, Vector), *find_modules(model, Matrices):
        is_vector = isinstance(module, Vector)
        scope = module.source.scope
        for part in module.source.parts:
            for entry in np.ndindex(scope.stack_shape):
                name = scope.resolve(part.name, entry) + ("" if is_vector else ".weight")
                wanted[name] = (part.size, *module.row_shape) if is_vector else (part.size, module.num_inputs)
    return wanted


@pytest.mark.parametrize("name", NAMES)
def test_a_published_config_is_accepted(name, tmp_path):
    assert json.loads((PUBLISHED / f"{name}.json").read_text())["architectures"][0] in (
        read(name, tmp_path).family.ARCHITECTURES
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in PUBLISHED.glob("tensors/*.txt")))
def test_a_model_wants_exactly_the_tensors_that_were_published(name, tmp_path):
    blueprint = read(name, tmp_path)
    model = blueprint.build(make_mesh(jax.devices()[:1]), Backend.of(CPU))
    wanted = wanted_tensors(model)
    found = set()
    for tensor, shape in published_tensors(name):
        ours = model.name_of(tensor, model.config)
        for viewed, view in model.views(ours, shape).items() if ours else ():
            found.add(viewed)
            assert not shape or view.of(np.broadcast_to(False, shape)).shape == wanted[viewed]
    assert found == wanted.keys()
