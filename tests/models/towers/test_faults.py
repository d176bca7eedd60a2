"""Pictures through real faults, in a real core."""

import asyncio

import pytest
from PIL import Image

from jaxserve import LLM, AsyncLLMEngine, EngineArgs, RequestFailedError
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE
from tests.engines import TINY, greedy, stats_of
from tests.pictures import noise, part, user
from tests.runtime.multihost.groups import group_of
from tests.tiny_vision import save_tiny_vision

CHATS = [
    [user("Look: ", part(noise(45, 61)), " and ", part(noise(70, 20, seed=1)))],
    [user(part(noise(33, 33, seed=2)), "What is it?")],
    [user("No picture.")],
]
PARAMS = greedy(24, logprobs=0)


def results(outputs):
    return [(output.outputs[0].token_ids, output.outputs[0].cumulative_logprob) for output in outputs]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder, faults = tmp_path_factory.mktemp("model"), FaultFolder(tmp_path_factory.mktemp("faults"))
    save_tiny_vision("qwen3-vl", folder)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (faults.environment | {CORE_MODULE_VARIABLE: "tests.models.towers.faulty_tower"}).items():
            patch.setenv(name, value)
        # Without prefix caching or a page store, every run and every replay has to read its pictures.
        with LLM(str(folder), **TINY, enable_prefix_caching=False, swap_space=0) as llm:
            (folder / "model.safetensors").unlink()  # Later cores have only the weights that were kept.
            yield llm, faults, results(llm.chat(CHATS, PARAMS))
            assert stats_of(llm).compiles_while_serving == 0


def test_a_stream_with_pictures_carries_on_through_a_killed_core(rig):
    llm, faults, expected = rig
    stats = stats_of(llm)
    restarts, encoded = stats.restarts.total(), stats.pictures_encoded
    faults.add(Fault("kill", after_tokens=3, after_prompt_tokens=90))
    assert results(llm.chat(CHATS, PARAMS)) == expected
    assert stats.restarts.total() == restarts + 1
    assert stats.pictures_encoded >= encoded + 2


def test_a_picture_that_makes_nan_fails_alone_and_spoils_no_later_one(rig):
    llm, _, expected = rig
    restarts = stats_of(llm).restarts.total()
    fresh = [user(part(noise(20, 20, seed=5)))]
    spoilt, after, *others = llm.chat([[user(part(Image.new("RGB", (70, 70))))], fresh, *CHATS], PARAMS)
    assert isinstance(spoilt.error, RequestFailedError)
    assert "NaN" in str(spoilt.error)
    assert after.error is None
    assert results(others) == expected
    assert stats_of(llm).restarts.total() == restarts


def test_a_picture_that_crashes_the_tower_is_blamed_alone(rig):
    llm, _, expected = rig
    *others, culprit = llm.chat([*CHATS, [user(part(Image.new("RGB", (70, 70), "white")))]], PARAMS)
    assert isinstance(culprit.error, RequestFailedError)
    assert results(others) == expected
    assert stats_of(llm).blamed_requests == 1


@pytest.mark.exhaustive
def test_two_hosts_see_what_one_does(rig, tmp_path):
    *_, expected = rig
    save_tiny_vision("qwen3-vl", tmp_path / "model")
    with group_of(str(tmp_path / "model"), tmp_path, **TINY | {"max_num_batched_tokens": 2}) as group:
        for (tokens, logprob), (expected_tokens, expected_logprob) in zip(
            results(group.llm.chat(CHATS, PARAMS)), expected, strict=True
        ):
            assert tokens == expected_tokens
            assert logprob == pytest.approx(expected_logprob, abs=1e-3)


@pytest.mark.exhaustive
def test_a_killed_cores_pictures_come_back_as_pages_and_no_incident_holds_their_pixels(tmp_path, monkeypatch):
    save_tiny_vision("qwen3-vl", tmp_path / "model")
    faults = FaultFolder(tmp_path)
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    incidents = tmp_path / "incidents"
    engine = AsyncLLMEngine(EngineArgs(str(tmp_path / "model"), **TINY, incident_dir=incidents, incident_prompts=True))
    text = "<|vision_start|><|image_pad|><|vision_end|>" + "What is it? " * 4

    async def answer(salt):
        prompt = {"prompt": text, "multi_modal_data": {"image": noise(45, 61)}, "cache_salt": salt}
        return [output async for output in engine.generate(prompt, greedy(60, logprobs=0), salt)][-1:]

    try:
        expected = results(asyncio.run(answer("calm")))
        faults.add(Fault("kill", after_tokens=40))
        assert results(asyncio.run(answer("killed"))) == expected
    finally:
        engine.shutdown()
    assert (stats_of(engine).restarts.total(), stats_of(engine).pictures_encoded) == (1, 1)
    [report] = incidents.iterdir()
    assert "What is it?" in report.read_text() and report.stat().st_size < 3 * 45 * 61
