from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

from jaxserve import EngineArgs, StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import GPU, Backend
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.sharding import TENSOR
from jaxserve.models.weights import find_modules
from jaxserve.pallas_kernels.attention.kernel import XlaAttention
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.runtime.execution.executables import CompileCounter
from jaxserve.runtime.startup import devices
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.gpu_checks import find_matmul_problem, find_problem


@pytest.mark.parametrize(
    ("text", "major"),
    [
        ("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 01:15:15 UTC 2023", 535),
        ("NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release Build", 580),
    ],
)
def test_the_drivers_version_is_read_from_the_kernel(tmp_path, text, major):
    assert devices.nvidia_driver(tmp_path) is None
    (tmp_path / "proc/driver/nvidia").mkdir(parents=True)
    (tmp_path / "proc/driver/nvidia/version").write_text(text)
    assert devices.nvidia_driver(tmp_path) == major


@pytest.mark.parametrize(
    ("driver", "plugins", "advice"),
    [
        (470, [], "Upgrade the driver"),
        (525, [], "jax[cuda12]"),
        (580, [], "jax[cuda13]"),
        (535, ["cuda13"], "Uninstall"),
    ],
)
def test_an_unusable_gpu_comes_with_what_to_install(driver, plugins, advice):
    assert advice in devices.gpu_advice(driver, plugins)


def test_the_cpu_beside_an_unusable_gpu_is_refused_unless_it_was_chosen(monkeypatch):
    cpu = devices.jax.devices()[0]
    monkeypatch.setattr(devices, "nvidia_driver", lambda: 535)
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms=None)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(StartupError, match=r"NVIDIA GPU \(driver 535\), and JAX cannot use it.*--device cpu"):
        devices.check_kind(cpu, EngineArgs("any"))
    with pytest.raises(StartupError, match="device is cuda"):
        devices.check_kind(cpu, EngineArgs("any", device="cuda"))
    devices.check_kind(cpu, EngineArgs("any", device="cpu"))


def test_the_compile_counter_sees_even_an_eager_operation():
    counter = CompileCounter()
    jnp.zeros((3, 1237)).sum()
    assert counter.take() > 0
    assert counter.take() == 0


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda x: x, None),
        (lambda x: x.at[1].mul(0.5), "differs"),
        (lambda x: x * jnp.nan, "differs"),
        (lambda x: 1 / 0, "Zero"),
    ],
)
def test_a_kernel_is_trusted_only_if_it_matches_its_fallback(spoil, problem):
    class Kernel(XlaAttention):
        def __call__(self, *arguments, **options):
            return spoil(super().__call__(*arguments, **options))

    found = find_problem(Kernel(), XlaAttention(), kv_heads=1, group=2, head_dim=64, page_size=16, dtype=jnp.bfloat16)
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize(("factor", "problem"), [(1, None), (0.5, "differs")])
def test_a_matmul_kernel_is_checked_at_the_shapes_of_the_models_own_experts(factor, problem):
    class Kernel(XlaMatmul):
        def grouped(self, inputs, matrix, tiles, **options):
            assert (matrix.code, matrix.values.shape, matrix.scales.shape) == ("fp4", (2, 64, 24), (2, 3, 64))
            return factor * super().grouped(inputs, matrix, tiles, **options)

    args = EngineArgs(str(Path(__file__).parents[2] / "checkpoints/quantised/mxfp4-gpt-oss"))
    model = Blueprint.read(args, ModelFiles.find(args.model)).build(AbstractMesh((2,), (TENSOR,)), Backend.of(GPU))
    [stack] = find_modules(model.blocks[0].mlp.experts.down, Matrices)
    found = find_matmul_problem(Kernel(), XlaMatmul(), form=stack.form, is_grouped=True, dtype=jnp.bfloat16)
    assert found is None if problem is None else problem in found
