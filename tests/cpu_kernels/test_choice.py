"""Which kernels a core takes, and how many threads."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from jaxserve import LLM, EngineArgs, StartupError
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.config.machine import usable_processors
from jaxserve.cpu_kernels import library, targets
from jaxserve.cpu_kernels.attention import NativeAttention
from jaxserve.cpu_kernels.matmul import NativeMatmul
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import CPU, Backend
from jaxserve.models.sharding import make_mesh
from jaxserve.protocol.messages import CheckingKernel
from jaxserve.runtime.startup import kernel_choice
from jaxserve.runtime.startup.blueprint import Blueprint
from tests.engines import TINY, greedy, random_prompts

BEST = targets.runnable_targets()[0]


@pytest.fixture
def choose(tiny_model):
    def choose(sent=None, **options):
        args = EngineArgs(tiny_model, dtype="float32", **options)
        model = Blueprint.read(args, ModelFiles.find(tiny_model)).build(make_mesh(jax.devices()[:1]), Backend.of(CPU))
        send = ([] if sent is None else sent).append
        return kernel_choice.KernelChooser(args, model, jax.devices()[0], send, is_checked=False).backend(jnp.float32)

    return choose


def test_every_operation_is_native_by_default_and_a_pass_is_remembered(choose, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JAXSERVE_CACHE_DIR", str(tmp_path))
    first, second = [], []
    backend = choose(first)
    kernels = backend.attention, backend.matmul, backend.rowwise, backend.sampler
    assert {kernel.library for kernel in kernels} == {library.open_library(BEST)}
    assert first.count(CheckingKernel(option="cpu_kernels")) == 4
    assert (choose(second), second, caplog.text) == (backend, [], "")


def test_a_kernel_that_is_wrong_falls_back_alone_unless_it_was_asked_for(choose, monkeypatch, caplog):
    class Wrong(NativeMatmul):
        def __call__(self, *arguments, **options):
            return 1.01 * super().__call__(*arguments, **options)

    monkeypatch.setattr(kernel_choice, "NativeMatmul", Wrong)
    backend = choose()
    assert (backend.matmul.name, backend.attention.name) == ("xla", "native")
    assert "In place of the native matmul kernel" in caplog.text and "differs" in caplog.text
    with pytest.raises(StartupError, match=r"differs.*Set matmul_backend to auto"):
        choose(matmul_backend="native")


def test_an_instruction_set_that_cannot_be_used_gives_way_to_the_next(choose, monkeypatch, caplog):
    monkeypatch.setattr(kernel_choice, "runnable_targets", lambda: [BEST._replace(name="unbuilt"), BEST])
    assert choose().attention == NativeAttention(library=library.open_library(BEST))
    assert "kernel for unbuilt is not used: they have not been built" in caplog.text


def test_libraries_from_other_source_are_never_loaded(choose, monkeypatch, caplog):
    monkeypatch.setattr(targets, "SOURCE_DIGEST", "changed")
    assert choose() == Backend.of(CPU)
    assert "Install jaxserve again" in caplog.text


def test_the_options_turn_kernels_off_and_refuse_what_the_processor_lacks(choose):
    assert choose(cpu_kernels="xla") == Backend.of(CPU)
    assert choose(attention_backend="xla") == replace(choose(), attention=Backend.of(CPU).attention)
    with pytest.raises(StartupError, match="which this processor lacks"):
        choose(cpu_kernels="avx2" if BEST.name == "neon" else "neon")


def test_the_fallbacks_serve_if_a_kernel_crashes_its_check(tiny_model, tiny_reference, tmp_path, monkeypatch):
    faults = FaultFolder(tmp_path)
    faults.add(Fault("kernel_check", once=False))
    for name, value in (faults.environment | {"JAXSERVE_CACHE_DIR": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    with LLM(tiny_model, **TINY | {"max_num_batched_tokens": 4, "max_num_seqs": 1}) as llm:
        assert (llm._front.info.matmul_backend, llm._front.info.has_equal_bits) == ("xla", False)
        for output in llm.generate(random_prompts(1, 40), greedy(logprobs=2, prompt_logprobs=1)):
            tiny_reference.assert_greedy(output)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("avx", []),
        ("avx2 fma f16c bmi2 avx512f", ["avx2"]),
        ("avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl avx512_vnni", ["avx512_vnni"]),
    ],
)
def test_the_instruction_set_follows_the_processors_flags(flags, best, tmp_path, monkeypatch):
    monkeypatch.setattr(targets.platform, "machine", lambda: "x86_64")
    write(tmp_path, {"proc/cpuinfo": f"processor\t: 0\nflags\t\t: {flags}"})
    assert [target.name for target in targets.runnable_targets(tmp_path)[:1]] == best


@pytest.mark.parametrize(
    ("membership", "limits", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        (
            "4:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_keep_within_the_affinity_mask_and_the_cgroups_quota(
    membership, limits, threads, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    write(tmp_path, {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()})
    assert usable_processors(tmp_path) == threads
