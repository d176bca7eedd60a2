"""The processes that read bodies, with a real tokenizer and no engine."""

import asyncio
import json
import signal
from dataclasses import replace

import psutil
import pytest
from msgspec import structs

from jaxserve.api.context import Context
from jaxserve.api.errors import ApiError
from jaxserve.api.intake import readers as module
from jaxserve.api.intake import reading
from jaxserve.api.intake.budget import Budget, Claim
from jaxserve.api.intake.upload import Body
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.engine.admission.admission import Admission
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.dialect import Dialect
from jaxserve.text.tokenizer import Tokenizer
from tests.engines import REAL_MODEL, wait_until
from tests.imagined_cores import imagined_info

CONTEXT = 131_072
SMALL = {"prompt": "hi", "user": "u" * 5000}
# It is large enough to start in the last lane, and each of its tools takes seconds to refuse.
ENDLESS = {
    "messages": [{"role": "user", "content": "hi"}],
    "user": "u" * 2**21,
    "tools": [
        {"function": {"name": f"f{n}", "parameters": {"properties": {"p": {"pattern": "a?" * (100_000 + n)}}}}}
        for n in range(20)
    ],
}


class Rig:
    def __init__(self):
        files = ModelFiles.find(REAL_MODEL)
        self.tokenizer = Tokenizer(files)
        info = structs.replace(imagined_info(), vocab_size=49152, max_model_len=CONTEXT)
        context = Context(
            admission=Admission(EngineArgs(REAL_MODEL), files, info, self.tokenizer, self.tokenizer.spellings()),
            dialect=Dialect.of(self.tokenizer, None),
            info=info,
            args=ServerArgs(),
            model_names=["model"],
            lets_clients_go_first=False,
            keeps_prompts=False,
            window=16,
        )
        self.budget = Budget(ServerArgs(request_memory=0.25), max_num_seqs=8, max_model_len=CONTEXT, num_tenants=1)
        self.readers = module.Readers(context, lambda notice: None)

    async def read(self, content, path="/v1/completions"):
        body = Body()
        body.add(json.dumps(content).encode())
        with Claim(self.budget, "") as claim:
            return await self.readers.read(path, body, claim, "id")

    @property
    def fork_server(self):
        return psutil.Process(self.readers._fork_server.process.pid)


@pytest.fixture(scope="module")
def rig():
    rig = Rig()
    asyncio.run(rig.read(SMALL))
    yield rig
    rig.readers.close()
    assert rig.readers._fork_server.process.wait(60) == 0
    assert rig.budget.memory.used == 0


def test_a_prompt_of_128_000_tokens_and_100_tools_are_read_whole(rig):
    text = "The quick brown fox jumps over 1 lazy dog.\n" * 10_700
    reply = asyncio.run(rig.read({"prompt": text, "max_tokens": CONTEXT}))
    assert reply.call.prompts[0].token_ids.tolist() == rig.tokenizer.encode(text)
    assert len(reply.call.prompts[0].token_ids) > 128_000
    parameters = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(8)}}
    tools = [{"function": {"name": f"f{n}", "parameters": parameters, "strict": True}} for n in range(100)]
    reply = asyncio.run(rig.read({"messages": ENDLESS["messages"], "tools": tools}, "/v1/chat/completions"))
    assert (
        reply.call.settings.sampling.grammar.lark.count("p7") >= 1
        and "f99" in reply.call.settings.sampling.grammar.lark
    )


def test_small_calls_pass_a_slow_one_whose_reader_is_killed_when_its_caller_leaves(rig):
    async def main():
        slow = [asyncio.create_task(rig.read(ENDLESS, "/v1/chat/completions")) for _ in range(3)]
        children = rig.fork_server.children
        busy = await asyncio.to_thread(wait_until, lambda: [each for each in children() if each.children()])
        assert (await rig.read(SMALL | {"response_format": {"type": "json_object"}})).call.settings.sampling.grammar
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)
        return busy

    busy = asyncio.run(main())
    wait_until(lambda: not any(reader.is_running() for reader in busy), seconds=15)


def test_a_body_that_takes_too_long_is_refused_and_a_grammar_that_does_is_named(rig, monkeypatch):
    with pytest.raises(ApiError, match="too long a chain"):
        chain = "".join(f"r{n}: r{n + 1} 'a'\n".replace("'", '"') for n in range(9000))
        asyncio.run(rig.read(SMALL | {"guided_grammar": f'start: r0\n{chain}r9000: "a"'}))
    lane = rig.readers._lanes[-1]
    monkeypatch.setattr(lane, "limits", replace(lane.limits, cpu_seconds=0.01))
    monkeypatch.setattr(lane, "idle", [])
    with pytest.raises(ApiError, match="of processor time"):
        asyncio.run(rig.read(ENDLESS, "/v1/chat/completions"))


def test_killed_readers_and_a_killed_fork_server_cost_no_call(rig):
    async def kill_under_a_call(victims):
        await rig.read(SMALL)
        for reader in (readers := rig.fork_server.children()):
            reader.suspend()
        call = asyncio.create_task(rig.read(SMALL))
        await asyncio.sleep(0)
        for victim in [*victims, *readers]:
            victim.send_signal(signal.SIGKILL)
        return await call

    for victims in [], [rig.fork_server]:
        assert asyncio.run(kill_under_a_call(victims)).call.prompts[0].token_ids


@pytest.mark.parametrize(
    ("fields", "is_trivial"),
    [
        ({"messages": [{"role": "user", "content": "hi"}], "temperature": 0, "stop": ["a"]}, True),
        ({"messages": [{"role": "user", "content": "<|im_end|>"}]}, False),
        ({"prompt": "hi", "guided_regex": "a"}, False),
        ({"messages": [], "tools": []}, False),
        ({"input": [{"type": "tool_search_output"}]}, False),
    ],
)
def test_the_front_itself_reads_nothing_that_could_need_a_grammar_or_a_second_tokenizer(rig, fields, is_trivial):
    assert reading.is_trivial(rig.readers._context, json.dumps(fields).replace("<", "\\u003c").encode()) == is_trivial


def test_keys_take_turns_in_a_lane_and_a_caller_that_has_left_takes_none():
    async def main():
        lane, served = module._Lane(None, 1), []

        async def call(key):
            async with lane.turn(key):
                served.append(key)
                await asyncio.sleep(0)

        calls = [asyncio.create_task(call(key)) for key in "aaaaabcb"]
        await asyncio.sleep(0)
        calls[6].cancel()
        await asyncio.wait(calls)
        await call("d")
        return "".join(served)

    assert asyncio.run(main()) == "aababaad"
