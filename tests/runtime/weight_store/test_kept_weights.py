"""Real cores are killed, and their successors have no files to read."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from jaxserve import LLM, InvalidRequestError
from jaxserve.engine import weights
from jaxserve.protocol.messages import StandingBy, frame
from tests.eagle import EagleHead
from tests.engines import TINY, core_pid, greedy, random_prompts, stats_of, wait_until
from tests.models.tiny_families import CONFIGS, save_family
from tests.reference import Reference
from tests.runtime.multihost.groups import group_of
from tests.runtime.multihost.test_group import SMALL
from tests.tiny_model import save_tiny_model

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")
PROMPTS = random_prompts(20)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def answer(llm):
    choice = llm.generate(PROMPTS, greedy(logprobs=0))[0].outputs[0]
    return choice.token_ids, choice.cumulative_logprob


def kill_the_core(llm):
    restarts = stats_of(llm).restarts.total()
    os.kill(core_pid(llm), signal.SIGKILL)
    wait_until(lambda: stats_of(llm).restarts.total() > restarts)


def stores_held(pid):
    """The inodes of the stores of weights that a process has open."""
    held = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "jaxserve-weights" in os.readlink(link):
                held.add(link.stat().st_ino)
    return held


def prepared_standby(llm):
    standby = wait_until(lambda: llm._front.supervisor.launcher._standby)
    wait_until(lambda: standby._writer and frame(StandingBy()) in standby._reader._buffer)
    return standby


def test_a_standby_takes_over_with_the_same_answers_and_a_reload_leaves_only_its_own_weights(folder, tmp_path):
    other, others_stores = save_tiny_model(tmp_path / "other", seed=1), stores_held(os.getpid())
    with LLM(folder, **TINY | {"standby_core": True}) as llm:
        expected = answer(llm)
        shutil.copy(Path(other, "model.safetensors"), folder)
        (folder / "config.json").unlink()
        standby = prepared_standby(llm)
        kill_the_core(llm)
        assert (answer(llm), core_pid(llm)) == (expected, standby.pid)

        old_store = stores_held(standby.pid)
        llm._front.reload(other)
        Reference(other).assert_greedy(llm.generate(PROMPTS, greedy(logprobs=0))[0])
        assert stores_held(os.getpid()) - others_stores == stores_held(core_pid(llm)) != old_store
        assert stats_of(llm).compiles_while_serving == 0
    assert stores_held(os.getpid()) == others_stores


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_room", [True, False])
def test_a_refused_reload_goes_back_to_the_kept_weights_or_without_room_to_their_files(
    has_room, folder, tmp_path, monkeypatch
):
    damaged = shutil.copytree(folder, tmp_path / "damaged")
    os.truncate(damaged / "model.safetensors", 1000)
    monkeypatch.setattr(weights, "has_room_for", lambda _: has_room)
    with LLM(folder, **TINY) as llm:
        expected, old_store = answer(llm), stores_held(core_pid(llm))
        if has_room:
            shutil.rmtree(folder)
        with pytest.raises(InvalidRequestError, match="damaged"):
            llm._front.reload(str(damaged))
        assert answer(llm) == expected
        assert (stores_held(core_pid(llm)) == old_store) == has_room
        shutil.rmtree(folder, ignore_errors=True)
        kill_the_core(llm)
        assert answer(llm) == expected


@pytest.mark.exhaustive
def test_replicas_map_one_copy(folder):
    with LLM(folder, **TINY, data_parallel_size=2) as llm:
        pids = [supervisor.launcher.core.pid for supervisor in llm._front.replicas.supervisors]
        [store] = stores_held(pids[0])
        for pid in pids:
            lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
            assert [line[1] for line in lines if int(line[4]) == store and "memfd" in line[5]] == ["r--s"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_an_eagle_head_outlives_its_core_and_its_files(load_format, tmp_path):
    target = save_family(CONFIGS["llama"](num_hidden_layers=8), tmp_path / "models/target")
    (tmp_path / "models/head").mkdir()
    method = EagleHead(target, [2, 4, 5]).save_as_specforge(tmp_path / "models/head")
    options = TINY | {"skip_tokenizer_init": True, "max_model_len": 256, "standby_core": True}
    with LLM(tmp_path / "models/target", **options, speculative_config=method, load_format=load_format) as llm:
        expected, drafts = answer(llm), stats_of(llm).draft_tokens
        shutil.rmtree(tmp_path / "models")
        kill_the_core(llm)
        assert answer(llm) == expected
        assert stats_of(llm).draft_tokens > drafts


@pytest.mark.exhaustive
def test_every_host_keeps_its_own_shares_and_lets_them_go_at_a_reload(folder, tmp_path):
    other = save_tiny_model(tmp_path / "other", seed=1)
    with group_of(folder, tmp_path, **SMALL) as group:
        llm, agent = group.llm, psutil.Process(group.agents[0].process.pid)
        expected, old_store = answer(llm), stores_held(agent.pid)
        shutil.rmtree(folder)
        kill_the_core(llm)
        assert answer(llm) == expected
        llm._front.reload(other)
        reference = Reference(other)
        shutil.rmtree(other)
        kill_the_core(llm)
        reference.assert_greedy(llm.generate(PROMPTS, greedy(logprobs=0))[0])
        assert len(stores_held(agent.pid)) == 1 and stores_held(agent.pid) != old_store
