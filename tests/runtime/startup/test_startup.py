"""The order of start-up, and what only a GPU's does, with the CPU posing as one."""

import ctypes
import itertools
import os
import shutil
import threading
from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, EngineArgs, StartupError
from jaxserve.models.backend import GPU
from jaxserve.runtime.core import describe_step_fault
from jaxserve.runtime.execution.executables import Executables
from jaxserve.runtime.execution.programs import Lowering
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Forward
from jaxserve.runtime.startup import compiling, cuda_driver, devices, opening, startup, trial
from tests.engines import TINY, greedy, random_prompts, stats_of

GIB = 1 << 30


def call_first(monkeypatch, owner, name, before):
    real = getattr(owner, name)

    def spy(*arguments, **options):
        before(*arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, spy)


def test_a_gpu_compiles_within_its_memory_before_it_loads_and_does_without_graphs_that_fail(
    quick_cores, tiny_model, tiny_reference, monkeypatch, caplog
):
    monkeypatch.setattr(startup, "defaults_for", lambda _: GPU)
    monkeypatch.setattr(startup, "least_memory", lambda *_: GIB // 2)
    monkeypatch.setattr(startup, "unused_memory", lambda _: GIB // 2)
    monkeypatch.setattr(cuda_driver, "cuda_version", lambda: (13, 0))
    monkeypatch.setattr(compiling, "compiler_options", lambda graphs: events.append(graphs) or {})
    events, runs = [], itertools.count(1)

    def fail_to_record(*_):
        if next(runs) == 2:
            raise jax.errors.JaxRuntimeError("INTERNAL: CUDA error: Failed to add a node to a CUDA graph")

    call_first(monkeypatch, Executables, "get", lambda self, *_: events.append(f"compile {self._at_once} at once"))
    call_first(monkeypatch, opening, "load_weights", lambda *_: events.append("load"))
    call_first(monkeypatch, Runner, "forward", fail_to_record)
    with LLM(tiny_model, **TINY | {"num_gpu_blocks_override": None, "cpu_kernels": "xla"}) as llm:
        one_start = ["compile 1 at once", "compile 1 at once", "load"]  # The first sizes the pool.
        assert events == ["step", *one_start, "none", *one_start]
        assert llm._front.info.cuda_graphs == "none" and "enforce_eager is now True" in caplog.text
        tiny_reference.assert_greedy(llm.generate(random_prompts(20), greedy(logprobs=1))[0])
        assert stats_of(llm).compiles_while_serving == 0


def test_a_bad_checkpoint_is_refused_before_anything_is_compiled(quick_cores, tiny_model, tmp_path, monkeypatch):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": np.zeros(5, np.float32)}, path)
    monkeypatch.setattr(Executables, "get", None)
    with pytest.raises(StartupError, match="misshapen"):
        LLM(path.parent, **TINY)


def test_weights_that_are_replaced_during_the_compile_are_refused(quick_cores, tiny_model, tmp_path, monkeypatch):
    path = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    others = {name: tensor + 1 for name, tensor in load_file(path).items()}
    call_first(monkeypatch, Executables, "get", lambda *_: save_file(others, path, {"longer": "header"}))
    with pytest.raises(StartupError, match="changed during start-up"):
        LLM(path.parent, **TINY)


@pytest.mark.parametrize("at_once", [1, 2])
def test_no_more_programs_compile_at_once_than_the_budget_allows(at_once, monkeypatch):
    together, threads = threading.Barrier(at_once, timeout=60), set()

    def compile_one(options):
        threads.add(threading.get_ident())
        together.wait()
        return options

    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(Executables, "_store", lambda *_: None)
    lowerings = {name: Lowering(lambda: SimpleNamespace(compile=compile_one), "a stand-in") for name in "abcdef"}
    compiler = Executables(jax.devices()[:1], {"an option": 1}, at_once=at_once)
    assert compiler.get(lowerings, lambda: None, in_a_hurry=False) == {name: {"an option": 1} for name in lowerings}
    assert len(threads) == at_once


@pytest.mark.parametrize("context", [1000, 8192])
def test_the_trial_records_and_replays_every_bucket(context):
    tokens, rows = Ladder.up_to(4096, smallest=8, halves_from=128), Ladder.up_to(256, smallest=8, halves_from=128)
    limits = Limits(
        num_pages=1024, page_size=16, num_slots=256, token_buckets=tokens, row_buckets=rows, tolerated_padding=64
    )
    forwards, samplers = Counter(), Counter()

    def forward(plan):
        sampling = plan.loads[0].sampling
        assert max(plan.context_lengths) <= context
        forwards[tokens.fit(len(plan.token_ids))] += 1
        samplers[rows.fit(len(plan.row_tokens)), sampling.top_k > 0, sampling.logprobs is not None] += 1
        return Forward(lambda masks: lambda: None, {})

    shapes = SimpleNamespace(limits=limits, max_model_len=context)
    trial.try_every_bucket(SimpleNamespace(forward=forward), shapes, lambda: None)
    assert min(forwards[size] for size in tokens.sizes) >= 3
    kinds = (False, False), (True, False), (False, True)
    assert min(samplers[size, *kind] for size in rows.sizes for kind in kinds) >= 3


class Driver:
    """Stands in for libcuda. Each GPU has 80 GiB, of which so many are free at each asking, and from then on."""

    def __init__(self, monkeypatch, *free, version=13000):
        self.free, self.version, self.current = [list(each) for each in free], version, []
        monkeypatch.setattr(ctypes, "CDLL", lambda _: self)

    def __getattr__(self, name):
        return lambda *arguments: self.call(name, *(getattr(each, "_obj", each) for each in arguments))

    def call(self, name, first, second=None):
        match name:
            case "cuDriverGetVersion":
                first.value = self.version
            case "cuDeviceGetCount":
                first.value = len(self.free)
            case "cuDeviceGet":
                first.value = second
            case "cuDeviceTotalMem_v2":
                first.value = 80 * GIB
            case "cuDevicePrimaryCtxRetain":
                first.value = second.value + 1
                free = self.free[second.value]
                self.now = free.pop(0) if len(free) > 1 else free[0]
                return 2 if self.now == 0 else 0  # CUDA_ERROR_OUT_OF_MEMORY
            case "cuCtxPushCurrent_v2":
                self.current.append(first.value)
            case "cuCtxPopCurrent_v2":
                self.current.pop()
            case "cuMemGetInfo_v2":
                assert self.current
                first.value = self.now * GIB
        return 0


def test_a_core_waits_for_the_memory_of_the_one_that_was_killed(monkeypatch):
    driver, beats = Driver(monkeypatch, [79], [0, 7, 71, 79]), []
    cuda_driver.wait_for_memory(2, 0.9, 60, lambda: beats.append(1))
    assert (len(beats), driver.current) == (3, [])


def test_a_core_takes_its_share_of_its_own_gpus_in_one_piece_and_keeps_the_users_flags(monkeypatch, caplog):
    Driver(monkeypatch, [79], [79], [0])  # The last is somebody else's.
    settings = {}
    monkeypatch.setattr(devices, "_choose_platform", lambda _: True)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_executable_terminate_timeout=5")
    args = EngineArgs("any", tensor_parallel_size=2)
    count = devices.prepare_gpus(args, compiling.graph_flags("none"))
    devices.wait_for_gpus(args, count, lambda: None, is_first=True)
    assert settings == {"jax_cuda_visible_devices": "0,1"}
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ and "PREALLOCATE is not used" in caplog.text
    assert os.environ["XLA_FLAGS"].endswith("_timeout=5 --xla_gpu_enable_command_buffer=")


def test_a_gpu_that_another_process_keeps_is_refused_with_the_figures(monkeypatch):
    Driver(monkeypatch, [79], [30])
    cuda_driver.wait_for_memory(2, 0.3, 0, lambda: None)
    with pytest.raises(StartupError, match=r"GPU 1 has 30\.0 of its 80\.0 GiB free, and .* 0\.9 asks for 72\.0"):
        cuda_driver.wait_for_memory(2, 0.9, 0, lambda: None)


@pytest.mark.parametrize(
    ("version", "flags", "is_eager", "graphs"),
    [
        (12090, "", False, "step"),
        (13000, "", False, "step"),
        (12080, "", False, "default"),
        (13000, "--xla_gpu_command_buffer_unroll_loops=false", False, "default"),
        (13000, "", True, "none"),
    ],
)
def test_a_step_is_one_graph_where_the_driver_can_record_it(version, flags, is_eager, graphs, monkeypatch):
    Driver(monkeypatch, version=version)
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert compiling.choose_graphs(EngineArgs("any", enforce_eager=is_eager)) == graphs


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2GiB with allocator GPU_0_bfc", "out_of_memory"),
        ("RESOURCE_EXHAUSTED: Failed to load a module: CUDA_ERROR_OUT_OF_MEMORY: out of memory", "device_error"),
        ("INTERNAL: NCCL operation ncclGroupEnd() failed: 'Cuda failure 2 'out of memory''", "device_error"),
    ],
)
def test_only_the_allocator_running_out_is_cured_by_a_smaller_step(words, cause):
    assert describe_step_fault(jax.errors.JaxRuntimeError(words)).cause == cause
