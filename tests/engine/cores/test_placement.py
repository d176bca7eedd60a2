"""Which devices each replica gets, and which replica each request gets."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from jaxserve.config import EngineArgs
from jaxserve.engine.cores.placement import Placement, place_replicas
from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE, CoreProcess
from jaxserve.engine.replicas.routing import Router
from jaxserve.errors import StartupError
from jaxserve.protocol.messages import Sampling
from jaxserve.protocol.prompt_parts import Tokens


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def place(replicas, size=1, *, gpus=0, files=None, **environment):
        for name, text in ({f"dev/nvidia{number}": "" for number in range(gpus)} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        placements = place_replicas(EngineArgs("m", data_parallel_size=replicas, tensor_parallel_size=size), tmp_path)
        return [each.environment.get("CUDA_VISIBLE_DEVICES") or each.cpus for each in placements]

    return place


def test_replicas_get_disjoint_gpus_out_of_those_that_the_user_named(place):
    assert place(1, 2, gpus=8) == [()]
    assert place(3, 2, gpus=8) == ["0,1", "2,3", "4,5"]
    assert place(2, 2, gpus=8, CUDA_VISIBLE_DEVICES="7, 5,GPU-8f2c,MIG-11aa,0") == ["7,5", "GPU-8f2c,MIG-11aa"]


@pytest.mark.parametrize("visible", [None, "4,5,6", "0,1,2,-1,3", "0,1,2,2"])
def test_too_few_gpus_is_a_clear_error(place, visible):
    source = "CUDA_VISIBLE_DEVICES names" if visible else "this machine has"
    with pytest.raises(StartupError, match=f"needs 4 GPUs, and {source} 3"):
        place(2, 2, **{"gpus": 8, "CUDA_VISIBLE_DEVICES": visible} if visible else {"gpus": 3})


@pytest.mark.parametrize("why", [{}, {"gpus": 2, "JAX_PLATFORMS": "cpu"}, {"gpus": 2, "CUDA_VISIBLE_DEVICES": ""}])
def test_on_a_cpu_replicas_get_equal_shares_of_the_processors(place, why):
    assert place(3, **why) == [(0, 1), (2, 3), (4, 5)]
    with pytest.raises(StartupError, match="can run 8 replicas"):
        place(9)


def test_the_two_threads_of_a_physical_core_go_to_one_replica(place):
    topology = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/{name}": f"{value}\n"
        for cpu in range(8)
        for name, value in (("physical_package_id", cpu % 2), ("core_id", cpu % 4 // 2))
    }
    assert place(4, files=topology) == [(0, 4), (2, 6), (1, 5), (3, 7)]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
@pytest.mark.parametrize(("ending", "cause"), [("os.kill(os.getpid(), 9)", "killed"), ("os.abort()", "crash")])
def test_a_core_has_its_devices_from_birth_and_its_end_is_known_before_its_burial(tmp_path, monkeypatch, ending, cause):
    (tmp_path / "telling_core.py").write_text(
        "import faulthandler, os, pathlib, resource, sys\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "faulthandler.enable(int(sys.argv[2]))\n"
        "seen = os.environ['CUDA_VISIBLE_DEVICES'], os.sched_getaffinity(0)\n"
        f"pathlib.Path(__file__).with_name('seen').write_text(repr(seen))\n{ending}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend("")  # The first entry is not handed on.
    monkeypatch.setenv(CORE_MODULE_VARIABLE, "telling_core")
    before = os.sched_getaffinity(0)

    async def live():
        core = CoreProcess(Placement(gpus=("2", "3"), cpus=(max(before),)))
        await core.connect()
        assert await core.receive() is None
        return core.likely_cause, (await core.bury(grace=5))[0]

    assert asyncio.run(live()) == (cause, cause)
    assert (tmp_path / "seen").read_text() == repr(("2,3", {max(before)}))
    assert os.sched_getaffinity(0) == before


def router(*, prefix_caching=True):
    return Router(2, SimpleNamespace(page_size=16, num_pages=100, max_num_seqs=8), prefix_caching=prefix_caching)


def request(tokens, scope=b""):
    sampling = Sampling(max_tokens=1, cache_scope=scope)
    return SimpleNamespace(parts=[Tokens(list(tokens))], prompt_token_ids=list(tokens), sampling=sampling)


@pytest.mark.parametrize(
    ("later", "loads", "expected"),
    [
        pytest.param(request(range(1100)), (4, 1), 0, id="a long prefix outweighs some load"),
        pytest.param(request(range(1100)), (8, 1), 1, id="but not a wait for a slot"),
        pytest.param(request(range(1100)), (40, 30), 0, id="unless there is a wait everywhere"),
        pytest.param(request([*range(32), 0, 0]), (2, 1), 1, id="a short prefix does not"),
        pytest.param(request(range(1100), b"salt"), (4, 3), 1, id="another adapter or salt shares nothing"),
        pytest.param(request([9, *range(1, 1100)]), (4, 3), 1, id="nor do the same pages after another start"),
    ],
)
def test_the_router_weighs_a_prefix_against_load(later, loads, expected):
    chooser = router()
    chooser.choose(request(range(1024)), {0: 0})
    assert chooser.choose(later, dict(enumerate(loads))) == expected


@pytest.mark.parametrize("why", ["evicted", "died", "no cache"])
def test_the_router_counts_on_no_prefix_that_a_replica_cannot_have(why):
    chooser = router(prefix_caching=why != "no cache")
    chooser.choose(request(range(1024)), {0: 0})
    if why == "evicted":
        chooser.choose(request(range(5000, 6600)), {0: 0})
    elif why == "died":
        chooser.forget(0)
    assert chooser.choose(request(range(1024)), {0: 4, 1: 3}) == 1
