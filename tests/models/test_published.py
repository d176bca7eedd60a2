"""The configs and tensors of published models. published/README.md says where each came from."""

import itertools
import json
import re

import jax
import numpy as np
import pytest

from jaxserve import EngineArgs
from jaxserve.checkpoints import tensor_files
from jaxserve.checkpoints.accounting import account_for_every_tensor
from jaxserve.checkpoints.tensors import Tensor
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, Backend
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.sharding import make_mesh
from jaxserve.models.weights import Vector, find_modules
from jaxserve.runtime.startup.blueprint import Blueprint
from tests.runtime.compiled_steps import PUBLISHED, folder_for

NAMES = sorted({path.stem for path in PUBLISHED.glob("*.json")} - {"glm-4-9b-chatglm"})
LISTS = {path.stem: path.read_text().splitlines() for path in sorted(PUBLISHED.glob("tensors/*.txt"))}
WITH_SHAPES = [name for name, lines in LISTS.items() if " " in lines[0]]
WITH_MTP = "deepseek-v3", "glm-4.5-fp8", "qwen3-next-80b", "qwen3.5-27b", "qwen3.5-35b-a3b"
LONGEST = "deepseek-v3", "glm-4.5-fp8", "kimi-k2", "minimax-m2.5-fp8", "qwen3-235b-a22b-fp8", "qwen3-next-80b"


def read(name, tmp_path, **options):
    folder = folder_for(name, tmp_path)
    return Blueprint.read(EngineArgs(model=folder, **options), ModelFiles(folder))


def build(blueprint):
    return blueprint.build(make_mesh(jax.devices()[:1]), Backend.of(CPU))


def numbers_in(spans):
    for span in spans.split(","):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)


def published_tensors(name):
    for line in LISTS[name]:
        pattern, _, about = line.partition(" ")
        kind, _, sizes = about.partition(" ")
        shape = tuple(map(int, sizes.split("x"))) if sizes else ()
        template = re.sub(r"\{.*?\}", "{}", pattern)
        for numbers in itertools.product(*map(numbers_in, re.findall(r"\{(.*?)\}", pattern))):
            yield Tensor(template.format(*numbers), kind, shape, fetch=None)


def wanted_names(model):
    for module in *find_modules(model, Vector), *find_modules(model, Matrices):
        scope = module.source.scope
        for part, entry in itertools.product(module.source.parts, np.ndindex(scope.stack_shape)):
            yield scope.resolve(part.name, entry) + ("" if isinstance(module, Vector) else ".weight")


@pytest.mark.parametrize("name", NAMES)
def test_a_published_config_is_accepted_with_any_tower_that_it_has(name, tmp_path):
    given, blueprint = json.loads((PUBLISHED / f"{name}.json").read_text()), read(name, tmp_path)
    assert given["architectures"][0] in blueprint.family.ARCHITECTURES
    assert bool(blueprint.config.tower) == ("vision_config" in given), blueprint.why_no_tower


@pytest.mark.parametrize("name", [name for name in LISTS if name not in WITH_SHAPES])
def test_a_model_wants_exactly_the_names_that_were_published(name, tmp_path):
    model = build(read(name, tmp_path))
    ours = filter(None, (model.name_of(tensor.name, model.config) for tensor in published_tensors(name)))
    assert {viewed for tensor in ours for viewed in model.views_of(tensor, (), model.config)} == {*wanted_names(model)}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in LONGEST)) for name in WITH_SHAPES]
)
def test_the_loader_accepts_the_names_types_and_shapes_that_were_published(name, tmp_path, monkeypatch):
    def stored_tensors(files, is_wanted):
        return (tensor for tensor in published_tensors(name) if is_wanted(tensor.name))

    monkeypatch.setattr(tensor_files, "stored_tensors", stored_tensors)
    drafts = {"method": "mtp"} if name in WITH_MTP else None
    for blueprint in read(name, tmp_path, speculative_config=drafts).with_draft:
        tensors = blueprint.open_tensors()
        model = build(blueprint.knowing(tensors))
        account_for_every_tensor(model, tensors)
        assert model.config.tower == blueprint.config.tower
