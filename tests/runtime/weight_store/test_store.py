"""Weights go into the store and come out of it, in this process, with nothing compiled but the copies."""

import errno
import mmap
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxserve import EngineArgs, StartupError
from jaxserve.cli import main
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, GPU, Backend
from jaxserve.models.sharding import make_mesh
from jaxserve.protocol import weights_manifest
from jaxserve.protocol.stores import Stores, locked
from jaxserve.protocol.weights_manifest import is_sealed
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.opening import OpenedModel
from jaxserve.runtime.startup.served_models import ServedModels
from jaxserve.runtime.weight_store import arrays, mapping
from jaxserve.runtime.weight_store import store as store_module
from jaxserve.runtime.weight_store.store import WeightStore
from tests.runtime.startup.test_deployments import folder_for

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
QUANTISED = Path(__file__).parents[2] / "checkpoints/quantised"


@pytest.fixture
def stores():
    stores = Stores.create()
    yield stores
    stores.close()


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def start(folder, stores, defaults=CPU, **options):
    """What a core does about its weights."""
    args = EngineArgs(str(folder), **options)
    mesh = make_mesh(jax.devices()[: args.tensor_parallel_size])
    store = WeightStore(stores, args)
    blueprint = store.blueprint() or Blueprint.read(args, ModelFiles(str(folder)))

    def open_model(number, each):
        build = lambda known: known.build(mesh, Backend.of(defaults))  # noqa: E731
        return OpenedModel(each, build, lambda: None, is_first=False, remembered=store.remembered(number))

    opened = [open_model(number, each) for number, each in enumerate(blueprint.with_draft)]
    served = ServedModels(*(model.member for model in opened))
    store.load(opened, lambda _: None)
    store.keep(opened, lambda: None)
    shards = [shard.data for array in served.weights for shard in array.addressable_shards]
    return SimpleNamespace(
        blueprint=blueprint,
        identity=opened[0].identify(),
        contents=[(shard.device, shard.shape, shard.dtype, np.asarray(shard).tobytes()) for shard in shards],
        own_bytes=sum(shard.nbytes for shard in shards if not is_in_the_store(shard)),
        bytes=sum(shard.nbytes for shard in shards),
    )


def is_in_the_store(shard):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "jaxserve-weights" in line:
            first, last = (int(address, 16) for address in line.split()[0].split("-"))
            if first <= shard.unsafe_buffer_pointer() < last:
                return True
    return False


def assert_same(core, other):
    assert (core.identity, core.contents) == (other.identity, other.contents)


def shard_options(name):
    return {"tensor_parallel_size": 2, "enable_expert_parallel": "next" in name}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "ct-int4-qwen3-next" else [pytest.mark.exhaustive])
        for name in sorted(path.parent.name for path in QUANTISED.glob("*/config.json"))
    ],
)
def test_every_cpu_core_uses_the_kept_shares_in_place_and_needs_no_file(name, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 5000)
    folder = shutil.copytree(QUANTISED / name, tmp_path / "model")
    expected = start(folder, None, **shard_options(name))
    first = start(folder, stores, **shard_options(name))
    shutil.rmtree(folder)
    for core in first, start(folder, stores, **shard_options(name)):
        assert_same(core, expected)
        assert core.own_bytes == 0 < expected.own_bytes


def test_a_draft_is_kept_too_and_takes_the_options_that_were_settled_since(folder, stores):
    options = {"speculative_config": {"model": str(folder), "quantization": "int8"}}
    expected = start(folder, None, **options)
    start(folder, stores, **options)
    shutil.rmtree(folder)
    core = start(folder, stores, **options, max_model_len=99)
    assert_same(core, expected)
    assert [(each.args.max_model_len, each.args.quantization) for each in core.blueprint.with_draft] == [
        (99, None),
        (99, "int8"),
    ]


def test_adapters_slots_are_each_cores_own(folder, stores):
    plain, expected = start(folder, None), start(folder, None, enable_lora=True)
    for _ in range(2):
        core = start(folder, stores, enable_lora=True)
        assert_same(core, expected)
        assert core.own_bytes == expected.bytes - plain.bytes > 0


def test_a_gpus_weights_cross_the_bus_in_pieces_both_ways(folder, stores, monkeypatch):
    monkeypatch.setattr(arrays, "PIECE_BYTES", 15_000)
    monkeypatch.setattr(weights_manifest, "available_memory", lambda: 1 << 50)
    expected = start(folder, None, tensor_parallel_size=2)
    first = start(folder, stores, GPU, tensor_parallel_size=2)
    shutil.rmtree(folder)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        second = start(folder, stores, GPU, tensor_parallel_size=2)
    assert first.contents == second.contents == expected.contents
    assert first.own_bytes == first.bytes and second.own_bytes > 0


def test_a_replica_on_another_numa_node_takes_a_copy(folder, stores, monkeypatch):
    monkeypatch.setattr(mapping, "numa_nodes", lambda: [0])
    first = start(folder, stores)
    shutil.rmtree(folder)
    monkeypatch.setattr(mapping, "numa_nodes", lambda: [1])
    far = start(folder, stores)
    assert_same(far, first)
    assert far.own_bytes == far.bytes


def test_numa_nodes_are_those_of_the_processors_in_use(tmp_path, monkeypatch):
    for cpu in range(12):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/node{cpu // 4}").mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 10, 11})
    assert mapping.numa_nodes(tmp_path) == [0, 2]


def test_no_byte_of_a_full_store_can_be_changed(folder, stores):
    start(folder, stores)
    for change in (
        lambda: os.pwrite(stores.weights, b"x", 0),
        lambda: os.ftruncate(stores.weights, 0),
        lambda: mmap.mmap(stores.weights, 0),
    ):
        with pytest.raises(PermissionError):
            change()


def test_what_a_killed_writer_left_is_not_read_and_is_written_over(folder, stores, monkeypatch):
    def die(descriptor, manifest):
        os.pwrite(descriptor, b"\xff" * 1000, 0)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(store_module, "seal", die)
        start(folder, stores)
    assert_same(start(folder, stores), start(folder, None))
    assert is_sealed(stores)


def test_a_core_does_not_wait_for_another_that_is_writing(folder, stores):
    with locked(stores.weights):
        assert_same(start(folder, stores), start(folder, None))
    assert not os.fstat(stores.weights).st_size


@pytest.mark.parametrize("free", [[1 << 20], [1 << 50] * 3 + [1 << 20]], ids=["at first", "meanwhile"])
def test_a_gpus_weights_are_not_kept_if_memory_is_short(free, folder, stores, monkeypatch, caplog):
    answers = iter(free)
    monkeypatch.setattr(weights_manifest, "available_memory", lambda: next(answers, free[-1]))
    assert start(folder, stores, GPU).contents == start(folder, None).contents
    assert not os.fstat(stores.weights).st_size and "not kept" in caplog.text


def test_weights_that_a_failed_move_has_spoilt_are_loaded_again(folder, stores, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "no space")

    monkeypatch.setattr(store_module, "seal", refuse)
    assert_same(start(folder, stores), start(folder, None))
    assert not os.fstat(stores.weights).st_size


def test_a_core_with_other_code_or_another_layout_reads_the_files_if_there_is_room(folder, stores, monkeypatch):
    start(folder, stores)
    assert_same(start(folder, stores, tensor_parallel_size=2), start(folder, None, tensor_parallel_size=2))
    monkeypatch.setattr(weights_manifest, "CODE", "upgraded")
    upgraded = start(folder, stores)
    assert upgraded.own_bytes == upgraded.bytes
    monkeypatch.setattr(weights_manifest, "available_memory", lambda: 1 << 20)
    with pytest.raises(StartupError, match="no room for a second copy"):
        start(folder, stores)


def test_plan_estimates_recovery_at_the_speed_of_the_cards_bus(tmp_path, capsys):
    assert main(["plan", folder_for("llama-3.3-70b", tmp_path), "--gpu", "h100", "-tp", "4"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Recovery, an estimate for 48 GB/s to each GPU (PCIe 5):" in lines
    assert "Weights, from 131.4 GiB of the host's memory 0.74 s" in lines  # 35.3 GB to each GPU, side by side.
    assert "Each live context of 131,072 tokens 0.22 s" in lines  # 10.7 GB.
