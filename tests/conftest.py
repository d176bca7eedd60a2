import os

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
# Compiling takes most of the tests' time, and half as long without LLVM's optimiser. The real model's server keeps it.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# What `-m quick` runs: the scheduler, the front and the API, with one compile of the tiny model.
QUICK = (
    "tests/api/intake/test_budget.py",
    "tests/api/test_openai.py",
    "tests/engine/recovery/test_blame.py",
    "tests/engine/test_llm.py",
    "tests/models/layers/",
    "tests/protocol/",
    "tests/runtime/scheduling/",
    "tests/runtime/structured/",
    "tests/text/test_dialect.py",
    "tests/text/test_text.py",
)

# These take longest, and go first so that both workers end together.
LONGEST = (
    "tests/cpu_kernels/test_kernels.py",
    "tests/api/test_operations.py",
    "tests/engine/recovery/test_recovery.py",
    "tests/cli/test_cli.py",
    "tests/cpu_kernels/test_builds.py",
    "tests/pallas_kernels/",
    "tests/runtime/",
    "tests/models/",
    "tests/training/",
    "tests/test_",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [*map(item.nodeid.startswith, LONGEST), True].index(True))
    for item in items:
        if item.nodeid.startswith(QUICK) and not item.get_closest_marker("exhaustive"):
            item.add_marker(pytest.mark.quick)


@pytest.fixture(scope="session", autouse=True)
def shared_compile_cache(tmp_path_factory):
    """Tests share compiled programs with each other, and with earlier runs only if JAXSERVE_CACHE_DIR is set."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("JAXSERVE_CACHE_DIR", str(base / "cache"))
    os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(base / "zig"))


@pytest.fixture(scope="module")
def optimised():
    """Cores that start from now on compile as users' do."""
    jax.devices()  # This process reads its own flags first.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("XLA_FLAGS")
        yield


@pytest.fixture
def quick_cores(monkeypatch):
    """Engines start in a second or two: their core is a thread of this process, and has one bucket."""
    from tests.threaded_core import install

    install(monkeypatch)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny_model import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny_model):
    from tests.reference import Reference

    return Reference(tiny_model)


@pytest.fixture(scope="session")
def real_reference():
    from tests.engines import REAL_MODEL
    from tests.reference import Reference

    return Reference(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_llm(tiny_model):
    from jaxserve import LLM
    from tests.engines import TINY, stats_of

    with LLM(tiny_model, **TINY) as llm:
        yield llm
        assert stats_of(llm).compiles_while_serving == 0
        assert stats_of(llm).restarts.total() == 0


@pytest.fixture(scope="session")
def server(tiny_model):
    from jaxserve.bench.server_process import ServerProcess
    from tests.engines import TINY, flags

    with ServerProcess(tiny_model, [*flags(TINY), "--served-model-name", "tiny", 'a"b\nc']) as server:
        yield server
        assert server.metrics()["jaxserve:compiles_while_serving_total"] == 0
        assert server.metrics()["jaxserve:core_restarts_total"] == 0
        assert "Traceback" not in server.log
