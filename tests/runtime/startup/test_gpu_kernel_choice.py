"""Which of a GPU's kernels serve, given how their checks end. The checks need a GPU, so these have stand-ins."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh

from jaxserve import EngineArgs, StartupError
from jaxserve.engine.cores.launcher import Recipe
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import GPU, Backend
from jaxserve.models.sharding import TENSOR
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from jaxserve.protocol.messages import CheckingKernel
from jaxserve.runtime.startup import gpu_checks
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.kernel_choice import KernelChooser
from tests.runtime.compiled_steps import folder_for


class Hopper:
    """Kernels with a name in `failing` differ from their fallbacks."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.failing, self.checked, self.sent = folder, [], [], []
        monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(folder / "cache"))
        monkeypatch.setattr(gpu_checks, "pallas_for", lambda _: PallasAttention(compute_capability=90))
        monkeypatch.setattr(gpu_checks, "find_problem", self.check)
        monkeypatch.setattr(gpu_checks, "find_matmul_problem", self.check)

    def check(self, kernel, fallback, **case):
        self.checked.append(case)
        return "it differs" if kernel.name in self.failing else None

    def choose(self, name="mistral-large-fp8", *, is_checked=False, **options):
        args = EngineArgs(folder_for(name, self.folder), **options)
        model = Blueprint.read(args, ModelFiles.find(args.model)).build(AbstractMesh((1,), (TENSOR,)), Backend.of(GPU))
        chooser = KernelChooser(args, model, jax.devices()[0], self.sent.append, is_checked=is_checked)
        return chooser._for_a_gpu(jnp.bfloat16)


@pytest.fixture
def hopper(tmp_path, monkeypatch):
    return Hopper(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("failing", "serving"), [([], "pallas"), (["pallas"], "pallas-mma"), (["pallas", "pallas-mma"], "xla")]
)
def test_wgmma_gives_way_to_mma_before_xla_and_later_cores_take_the_same(failing, serving, hopper):
    hopper.failing = failing
    kernels = hopper.choose()
    assert [kernel.name if kernel else "xla" for kernel in kernels.values()] == [serving, serving]
    hopper.checked.clear()
    assert hopper.choose(attention_backend=serving, matmul_backend=serving, is_checked=True) == kernels
    assert hopper.checked == []


@pytest.mark.parametrize("option", ["attention_backend", "matmul_backend"])
def test_so_it_does_if_the_checks_take_their_cores_down(option, hopper):
    recipe, values = Recipe(options={option: "auto"}, trace_file=None), []
    for _ in range(2):
        hopper.sent.clear()
        hopper.choose(**recipe.options)
        assert recipe.give_way(next(m for m in hopper.sent if isinstance(m, CheckingKernel) and m.option == option))
        values.append(recipe.options[option])
    assert values == ["pallas-mma", "xla"]


def test_a_check_that_spoils_the_gpu_ends_the_core_before_it_says_that_the_check_is_over(hopper, monkeypatch):
    def spoil(*_, **__):
        monkeypatch.setattr(jnp, "zeros", illegal_address)
        illegal_address()

    def illegal_address(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA error: CUDA_ERROR_ILLEGAL_ADDRESS")

    monkeypatch.setattr(gpu_checks, "find_problem", spoil)
    with pytest.raises(jax.errors.JaxRuntimeError):
        hopper.choose()
    assert hopper.sent == [CheckingKernel(option="attention_backend", instead="pallas-mma")]


def test_a_kernel_that_was_asked_for_never_gives_way_to_xla(hopper):
    hopper.failing = ["pallas", "pallas-mma"]
    with pytest.raises(StartupError, match="Set matmul_backend to auto"):
        hopper.choose(matmul_backend="pallas")
    assert not Recipe(options={"matmul_backend": "pallas"}, trace_file=None).give_way(
        CheckingKernel(option="matmul_backend")
    )


def test_w8a8_and_dense_products_are_checked_as_they_will_run_and_only_once(hopper):
    hopper.choose(attention_backend="xla", dense_matmul="pallas")
    forms = [case["form"] for case in hopper.checked]
    assert {(form.code, bool(form.activations)) for form in forms} == {("fp8", True), (None, False)}
    hopper.choose(attention_backend="xla", dense_matmul="pallas")
    assert len(hopper.checked) == len(forms)


@pytest.mark.parametrize(("version", "is_ours"), [((0, 11, 2), True), ((0, 12, 1), False)])
def test_dense_products_are_ours_where_xla_would_copy_the_weights(version, is_ours, hopper, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(gpu_checks, "dense_is_cheap", lambda _: False)
    assert ("matmul" in hopper.choose("llama-3.3-70b")) == is_ours
