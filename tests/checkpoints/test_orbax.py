"""Checkpoints that `jaxserve convert` and a trainer write."""

import json
import multiprocessing
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from safetensors.torch import load_file, save_file

from jaxserve import LLM, StartupError
from jaxserve.checkpoints import folders, orbax_files
from jaxserve.checkpoints.tensor_files import stored_tensors
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.flops import weights_of
from jaxserve.training import load_model, save_checkpoint
from tests.checkpoints.test_loading import edit, load
from tests.engines import TINY, greedy

QUANTISED = Path(__file__).parent / "quantised"


@pytest.fixture(autouse=True)
def logging_left_alone(monkeypatch):
    monkeypatch.setattr("jaxserve.cli.configure_logging", lambda level: None)


def convert(source, folder):
    return main(["convert", str(source), str(folder)])


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    save_checkpoint(load_model(tiny_model, dtype="float32"), folder := tmp_path_factory.mktemp("orbax"))
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "saved")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(first, second):
    for one, other in zip(weights_of(first), weights_of(second), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.usefixtures("quick_cores")
def test_a_converted_model_chats_as_the_original(tiny_model, tiny_reference, tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_files, "_SHARD_BYTES", 150_000)
    assert convert(tiny_model, tmp_path / "new" / "folder") == 0
    assert len(list(tmp_path.glob("new/folder/weights-*/*"))) > 1
    with LLM(tmp_path / "new" / "folder", **TINY) as llm:
        tiny_reference.assert_greedy(*llm.chat([{"role": "user", "content": "the fox"}], greedy(logprobs=2)))
    assert (tmp_path / "new/folder/generation_config.json").exists()


@pytest.mark.parametrize(
    "name",
    [
        "fp8-tensor",
        "modelopt-nvfp4",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("mxfp4-gpt-oss", "gptq-int4-actorder")),
    ],
)
def test_a_quantised_checkpoint_loads_the_same_onto_any_mesh(name, tmp_path):
    assert convert(QUANTISED / name, tmp_path) == 0
    for devices in 1, 2:
        assert_same_weights(*(load(folder, tensor_parallel_size=devices) for folder in (tmp_path, QUANTISED / name)))


def test_orbax_itself_restores_a_shard_onto_a_mesh(saved, tiny_model):
    [shard], expected = saved.glob("weights-*/*"), load_file(Path(tiny_model, "model.safetensors"))
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P())
    wanted = {name: jax.ShapeDtypeStruct(one.shape, np.float32, sharding=sharding) for name, one in expected.items()}
    for name, array in ocp.StandardCheckpointer().restore(shard, wanted).items():
        assert array.sharding == sharding
        np.testing.assert_array_equal(array, expected[name])


def test_tensors_that_the_model_does_not_hold_are_kept(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    extras = {"mtp.fc.weight": torch.ones(3, 2).bfloat16(), "visual.on": torch.tensor(True), "visual.no": torch.ones(0)}
    save_file(load_file(source / "model.safetensors") | extras, source / "model.safetensors")
    assert convert(source, tmp_path / "converted") == 0
    save_checkpoint(model := load_model(tmp_path / "converted"), tmp_path / "trained")
    kept = {tensor.name: tensor.read().tolist() for tensor in stored_tensors(ModelFiles(str(tmp_path / "trained")))}
    assert [kept[name] for name in extras] == [[[1, 1]] * 3, [True], []]

    shutil.rmtree(tmp_path / "converted")
    save_checkpoint(model, tmp_path / "trained")
    assert extras.keys() <= {tensor.name for tensor in stored_tensors(ModelFiles(str(tmp_path / "trained")))}
    assert (tmp_path / "trained/tokenizer.json").exists()
    assert_same_weights(model, load_model(tmp_path / "trained"))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_trainer_saves_over_the_checkpoint_that_it_loaded(saved, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    model, earlier = load_model(saved, dtype="float32"), next(stored_tensors(ModelFiles(str(saved))))
    nnx.update(model, jax.tree.map(lambda weight: np.asarray(weight) + 1, nnx.state(model)))
    save_checkpoint(model, saved)
    assert_same_weights(model, load(saved))
    assert os.listdir(saved.parent) == ["saved"]
    with pytest.raises(StartupError):  # A reader never gets some of each.
        earlier.read()


def test_a_write_that_fails_leaves_what_was_there(saved, tiny_model, monkeypatch, capsys):
    def fill_the_disk(*paths):
        raise OSError(28, "No space left on device")

    before = contents(saved)
    monkeypatch.setattr(folders, "_flush", fill_the_disk)
    assert convert(tiny_model, saved) == convert(tiny_model, saved.parent / "new") == 1
    assert "No space left on device" in capsys.readouterr().err
    assert contents(saved) == before
    assert os.listdir(saved.parent) == ["saved"]


def die_while_writing(folder):
    with folders.replacing(folder, os.listdir(folder)) as new:
        (new / "config.json").write_text("{}")
        os._exit(9)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_writer_that_is_killed_loses_nothing_and_the_next_clears_up(saved, tiny_model):
    before = contents(saved)
    (writer := multiprocessing.get_context("fork").Process(target=die_while_writing, args=[saved])).start()
    writer.join()
    assert (writer.exitcode, contents(saved)) == (9, before)
    assert convert(tiny_model, saved) == 0
    assert os.listdir(saved.parent) == ["saved"]


def test_a_second_writer_is_refused(tiny_model, tmp_path, capsys):
    with folders.replacing(tmp_path / "busy", []) as new:
        (new / "first").touch()
        assert convert(tiny_model, tmp_path / "busy") == 1
    assert "Something else is writing" in capsys.readouterr().err
    assert os.listdir(tmp_path / "busy") == ["first"]


def test_files_that_are_not_a_checkpoints_are_never_replaced(saved, tiny_model, tmp_path, capsys):
    (saved / "notes.txt").write_text("mine")
    for folder in saved, shutil.copytree(tiny_model, tmp_path / "plain"):
        before = contents(folder)
        assert convert(tiny_model, folder) == 1
        assert "in it lost" in capsys.readouterr().err
        assert contents(folder) == before
    assert convert(tiny_model, saved / "notes.txt") == 1
    assert (saved / "notes.txt").read_text() == "mine"


def test_a_checkpoint_that_could_not_be_served_is_not_converted(saved, tmp_path, capsys):
    edit(saved / "config.json", num_hidden_layers=3)
    assert convert(saved, tmp_path / "new") == 1
    assert "lacks tensors" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 2, "tensors": None}, "of version 2, and this jaxserve reads version 1"), ({"tensors": 1}, "damaged")],
)
def test_a_manifest_that_is_not_understood_is_refused(saved, changes, message):
    edit(saved / "jaxserve.json", **changes)
    with pytest.raises(StartupError, match=message):
        load(saved)


def test_a_shard_outside_the_folder_is_refused(saved):
    tensors = json.loads((saved / "jaxserve.json").read_text())["tensors"]
    edit(saved / "jaxserve.json", tensors={name: entry | {"shard": "../other"} for name, entry in tensors.items()})
    with pytest.raises(StartupError, match="outside its folder"):
        load(saved)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 100)], ids=["missing", "truncated"])
def test_a_partial_copy_is_refused(saved, harm):
    harm(max(saved.glob("weights-*/*/*/d/*"), key=os.path.getsize))
    with pytest.raises(StartupError, match="is damaged"):
        load(saved)


def test_a_template_in_a_subfolder_is_kept_and_its_checkpoint_can_be_replaced(tiny_model, tmp_path):
    source, name = shutil.copytree(tiny_model, tmp_path / "source"), "additional_chat_templates/tool_use.jinja"
    (source / name).parent.mkdir()
    (source / name).write_text("{{ tools }}")
    assert convert(source, tmp_path / "converted") == convert(source, tmp_path / "converted") == 0
    assert (tmp_path / "converted" / name).read_text() == "{{ tools }}"
