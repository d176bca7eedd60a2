"""The order in which the core's loop does things when a step has masks. The device is a recorder."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import msgspec
import pytest

from jaxserve.messages import (
    Abort,
    Add,
    Alive,
    Grammar,
    Sampling,
    SequenceState,
    StepFinished,
    ToFront,
    Vocabulary,
    frame,
    read_message,
)
from jaxserve.runtime.buckets import Ladder
from jaxserve.runtime.constraints import Constraints
from jaxserve.runtime.core import Core, Device, StepCost
from jaxserve.runtime.limits import Limits
from jaxserve.runtime.plan import StepResult

VOCABULARY = Vocabulary(spellings=[b"<end>", b"a", b"b", b"c"], eos_ids=frozenset([0]))
ABC = Grammar(lark='start: "abc"')


class Recorder(Core):
    """A row takes its mask's last token, or else token 1."""

    def __init__(self, channel):
        limits = Limits(
            num_slots=4,
            num_pages=64,
            page_size=16,
            token_buckets=Ladder((4,)),
            row_buckets=Ladder((4,)),
            tolerated_padding=4,
        )
        cost = StepCost(token=1, row=0, pair=0)
        super().__init__(channel, Device(runner=self, limits=limits, cost=cost, ready=Alive(), take_compiles=int))
        self.events = []

    def forward(self, plan):
        self.events.append("forward")

        def sample(masks):
            self.events.append("masked" if masks else "sample")
            masked = {row: int(masks.bits[row, 0]).bit_length() - 1 for row in masks.rows} if masks else {}
            return lambda: StepResult(tokens=[masked.get(row, 1) for row in range(len(plan.row_tokens))])

        return sample

    def _send(self, message):
        if isinstance(message, StepFinished):
            self.events.append("report")
        super()._send(message)


def add(number, max_tokens, grammar=None, output=()):
    sampling = Sampling(max_tokens=max_tokens, stop_ids=frozenset([0]), grammar=grammar)
    return Add(prompt=[1], sampling=sampling, sequences=[SequenceState(id=number, noise_key=0, output=list(output))])


def run(script):
    """The script is given `send`, and `take`, which waits until a sequence has so many new tokens."""

    async def main():
        ours, theirs = socket.socketpair()
        core, tokens, decoder = Recorder(theirs), {}, msgspec.msgpack.Decoder(ToFront)
        serving = asyncio.create_task(core.serve())
        reader, writer = await asyncio.open_connection(sock=ours)

        async def take(number, count):
            while len(tokens.get(number, ())) < count:
                if isinstance(message := await read_message(reader, decoder), StepFinished):
                    for sequence_id, token in zip(message.ids, message.tokens, strict=True):
                        tokens.setdefault(sequence_id, []).append(token)

        await asyncio.wait_for(script(lambda *messages: writer.write(b"".join(map(frame, messages))), take), 60)
        writer.close()
        await serving
        return SimpleNamespace(events=" ".join(core.events), tokens=tokens)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("grammar", "events"),
    [
        (None, "forward sample forward sample report forward sample report report"),
        (ABC, "forward masked forward report masked forward report masked report"),
    ],
)
def test_the_next_forward_pass_is_dispatched_before_a_step_is_waited_for(grammar, events):
    async def script(send, take):
        send(VOCABULARY, add(0, 3, grammar))
        await take(0, 3)

    assert run(script).events == events


def test_others_run_while_a_matcher_is_built_and_an_abort_meanwhile_holds(monkeypatch):
    built, compile_afresh = threading.Event(), Constraints._compile_afresh
    monkeypatch.setattr(Constraints, "_compile_afresh", lambda *args: built.wait(60) and compile_afresh(*args))

    async def script(send, take):
        send(VOCABULARY, add(0, 9, ABC), add(1, 9, ABC, output=[1]), add(2, 5), Abort(ids=[0]))
        await take(2, 5)
        built.set()
        await take(1, 3)

    assert run(script).tokens == {2: [1] * 5, 1: [2, 3, 0]}
