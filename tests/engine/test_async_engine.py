import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import AsyncEngineArgs, AsyncLLMEngine, EngineUnavailableError, RequestOutputKind, SamplingParams
from tests.engines import TINY, greedy, random_prompts, stats_of, wait_until


@pytest.fixture(scope="module")
def engine(tiny_model):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny_model, **TINY))
    yield engine
    assert stats_of(engine).restarts.total() == 0
    engine.shutdown()
    with pytest.raises(EngineUnavailableError, match="shut down"):
        asyncio.run(collect(engine.generate("the", greedy(), "late")))


async def collect(stream):
    return [output async for output in stream]


@pytest.mark.parametrize("seed", range(8))
def test_streamed_text_tokens_and_logprobs_equal_unstreamed(engine, seed):
    def run(kind):
        options = {"n": 2, "max_tokens": 60, "stop": ["e", "th", "ab"], "logprobs": 1, "prompt_logprobs": 0}
        return asyncio.run(
            collect(engine.generate("the fox", SamplingParams(seed=seed, output_kind=kind, **options), "r"))
        )

    [final], deltas, growing = map(
        run, (RequestOutputKind.FINAL_ONLY, RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE)
    )
    assert [output.finished for output in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [bool(output.prompt_logprobs) for output in deltas] == [True] + [False] * (len(deltas) - 1)
    for whole in final.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text == growing[-1].outputs[whole.index].text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [next(iter(entry)) for part in parts for entry in part.logprobs] == whole.token_ids
        assert parts[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-3)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [whole.finish_reason]
        assert all(whole.text.startswith(output.outputs[whole.index].text) for output in growing)


def test_abort_ends_a_stream_in_any_state_and_frees_its_id(engine):
    async def scenario():
        for delay in None, 0, 0.002, 0.02:
            stream = engine.generate("the", greedy(500, n=50), "same id")
            task = asyncio.create_task(collect(stream))
            await asyncio.sleep(delay or 0)
            await engine.abort("same id")
            await engine.abort(["same id", "never seen"])
            assert (await task)[-1].outputs[-1].finish_reason == "abort"

    asyncio.run(scenario())
    wait_until(lambda: stats_of(engine).pages_in_use == 0)


def test_a_running_id_is_refused_and_closing_the_stream_aborts_it(engine):
    async def scenario():
        first = engine.generate("the", greedy(500, n=50), "taken")
        await anext(first)
        with pytest.raises(ValueError, match="already running"):
            await anext(engine.generate("the", greedy(), "taken"))
        assert not (await anext(first)).finished
        await first.aclose()

    asyncio.run(scenario())
    wait_until(lambda: engine._front.load == (0, 0), seconds=5)


def test_an_urgent_request_overtakes_a_full_queue(engine):
    async def scenario():
        crowd = engine.generate("the", greedy(400, n=64), "crowd")
        await anext(crowd)
        assert (await collect(engine.generate("fox", greedy(), "urgent", None, -1)))[-1].finished
        assert not (await anext(crowd)).finished
        await crowd.aclose()

    asyncio.run(scenario())


def test_an_adapter_is_refused_and_not_ignored(engine):
    with pytest.raises(ValueError, match="LoRA"):
        asyncio.run(collect(engine.generate("the", greedy(), "r", object())))


def test_scenario_many_threads_call_the_async_engine_for_hundreds_of_requests(engine, tiny_reference):
    prompts = random_prompts(3, 20, 41)
    expected = [tiny_reference.generate(prompt, 6) for prompt in prompts]

    async def one(number):
        stream = engine.generate(prompts[number % 3], greedy(6), f"r{number}")
        if number % 7 == 0:  # Walks away, and its loop is closed under the stream.
            return (await anext(stream)).outputs[0].token_ids[0] == expected[number % 3][0]
        return (await collect(stream))[-1].outputs[0].token_ids == expected[number % 3]

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda number: asyncio.run(one(number)), range(800)))
    wait_until(lambda: engine._front.load == (0, 0) and stats_of(engine).pages_in_use == 0)
