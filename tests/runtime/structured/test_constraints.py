"""The order in which the core's loop does things when a step has masks. The device is a recorder."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from jaxserve.protocol.messages import (
    Abort,
    Add,
    Fault,
    Grammar,
    Ready,
    Sampling,
    SequenceFailed,
    SequenceState,
    StepFinished,
    ToFront,
    Vocabulary,
    frame,
    read_message,
)
from jaxserve.protocol.prompt_parts import Tokens
from jaxserve.runtime.core import Core, Device, StepCost
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Forward, StepResult
from jaxserve.runtime.structured import constraints
from jaxserve.runtime.structured.constraints import Constraints
from jaxserve.runtime.structured.matching import Matcher
from tests.imagined_cores import imagined_info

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
        ready = Ready(
            info=msgspec.structs.replace(imagined_info(), vocab_size=len(VOCABULARY.spellings)), seconds_per_work=0
        )
        cost = StepCost(token=1, row=0, pair=0)
        super().__init__(channel, Device(runner=self, limits=limits, cost=cost, ready=ready, take_compiles=int))
        self.events = []

    def forward(self, plan):
        self.events.append("forward")

        def sample(masks):
            self.events.append("masked" if masks else "sample")
            masked = {row: int(masks.bits[row, 0]).bit_length() - 1 for row in masks.rows} if masks else {}
            return lambda: StepResult(tokens=[masked.get(row, 1) for row in range(len(plan.row_tokens))])

        return Forward(sample, plan.drafts)

    def _send(self, message):
        if isinstance(message, StepFinished):
            self.events.append("report")
        super()._send(message)


@pytest.fixture(autouse=True)
def no_mask_is_late_by_chance(monkeypatch):
    monkeypatch.setattr(constraints, "DEADLINE_SECONDS", 60)


def add(number, max_tokens, grammar=None, output=()):
    sampling = Sampling(max_tokens=max_tokens, stop_ids=frozenset([0]), grammar=grammar)
    return Add(
        prompt=[Tokens([1])], sampling=sampling, sequences=[SequenceState(id=number, noise_key=0, output=list(output))]
    )


def run(script):
    """The script is given `send`, and `take`, which waits until a sequence has so many new tokens."""

    async def main():
        ours, theirs = socket.socketpair()
        core, tokens, decoder = Recorder(theirs), {}, msgspec.msgpack.Decoder(ToFront)
        failures = {}
        serving = asyncio.create_task(core.serve())
        reader, writer = await asyncio.open_connection(sock=ours)

        async def take(number, count):
            while len(tokens.get(number, ())) < count and number not in failures:
                message = await read_message(reader, decoder)
                assert not isinstance(message, Fault), message.traceback
                if isinstance(message, SequenceFailed):
                    failures[message.id] = message.reason
                elif isinstance(message, StepFinished):
                    for sequence_id, token in zip(message.ids, message.tokens, strict=True):
                        tokens.setdefault(sequence_id, []).append(token)

        await asyncio.wait_for(script(lambda *messages: writer.write(b"".join(map(frame, messages))), take), 60)
        writer.close()
        await serving
        return SimpleNamespace(events=" ".join(core.events), tokens=tokens, failures=failures)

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


@pytest.mark.parametrize("late_at", [0, 1, 2])
def test_a_sequence_whose_mask_is_late_sits_out_while_others_run_and_loses_no_token(monkeypatch, late_at):
    released, mask_after = threading.Event(), Matcher.mask_after

    def stuck(matcher, tokens, drafts):
        if matcher._sampling.grammar == ABC and matcher.num_seen + len(tokens) == late_at:
            released.wait(60)
        return mask_after(matcher, tokens, drafts)

    monkeypatch.setattr(Matcher, "mask_after", stuck)
    monkeypatch.setattr(constraints, "DEADLINE_SECONDS", 0.01)
    monkeypatch.setattr(constraints, "_THREADS", 2)  # Any mask may miss that deadline, and must find a thread free.

    async def script(send, take):
        send(VOCABULARY, add(0, 9, ABC))
        await take(0, late_at)
        send(add(1, 40), add(2, 9, Grammar(lark='start: "cba"')))
        await take(1, 40)
        await take(2, 4)
        released.set()
        await take(0, 4)

    assert run(script).tokens == {0: [1, 2, 3, 0], 1: [1] * 40, 2: [3, 2, 1, 0]}


@pytest.mark.parametrize(
    ("seconds", "count", "where"), [(0.001, 60, "mask"), (0.02, 60, "slow-mask"), (0.1, 13, "slow-mask")]
)
def test_slow_masks_leave_the_steps_and_very_slow_ones_fail_their_sequence_alone(monkeypatch, seconds, count, where):
    threads, mask_after = [], Matcher.mask_after

    def slow(*args):
        threads.append(threading.current_thread().name.partition("_")[0])
        return replace(mask_after(*args), seconds=seconds)

    monkeypatch.setattr(Matcher, "mask_after", slow)

    async def script(send, take):
        send(VOCABULARY, add(0, 60, Grammar(lark="start: /b+/")), add(1, 200))
        await take(0, 60)
        await take(1, 200)

    outcome = run(script)
    assert outcome.tokens == {0: [2] * count, 1: [1] * 200}
    assert threads[0] == "mask" and set(threads[4:]) == {where}
    assert ["too slow" in reason for reason in outcome.failures.values()] == [True] * (count < 60)


def test_the_time_that_drafts_masks_take_makes_a_sequence_slow_but_never_fails_it(monkeypatch):
    threads, mask_after = [], Matcher.mask_after

    def slow_after_drafts(*args):
        threads.append(threading.current_thread().name.partition("_")[0])
        return replace(mask_after(*args), seconds=2.0, draft_seconds=2.0)

    monkeypatch.setattr(Matcher, "mask_after", slow_after_drafts)

    async def script(send, take):
        send(VOCABULARY, add(0, 5, Grammar(lark="start: /b+/")))
        await take(0, 5)

    outcome = run(script)
    assert (outcome.tokens, outcome.failures, threads[-1]) == ({0: [2] * 5}, {}, "slow-mask")
