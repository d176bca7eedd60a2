"""The real loop and scheduler with no process and no model, so that a test can afford to lose hundreds of cores."""

import asyncio
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import msgspec

from jaxserve.engine.cores import launcher, placement
from jaxserve.engine.cores.link import CoreLink
from jaxserve.protocol.messages import Cause, CoreInfo, Ready, Start
from jaxserve.runtime.core import Core, Device, StepCost
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Forward, StepResult


@dataclass
class Machine:
    """Eight GPUs, and what goes wrong on them."""

    poisons: dict = field(default_factory=dict)
    """By a prompt's first token: the cause of the failure, and the numbers of output tokens at which it strikes."""
    broken: set = field(default_factory=set)
    """The GPUs that a new core does not find."""
    slow_to_start: set = field(default_factory=set)
    """No core gets ready on one of these GPUs until it is taken out."""
    step_seconds: float = 0.0
    streams: dict = field(default_factory=dict)
    """The lengths of some outputs, by prompt. Their last step waits for `may_finish`."""
    may_finish: threading.Event = field(default_factory=threading.Event)
    cores: dict = field(default_factory=dict)
    failures: Counter = field(default_factory=Counter)
    """By GPU."""

    def install(self, monkeypatch):
        monkeypatch.setattr(placement, "_gpus", lambda *_, **__: list("01234567"))
        monkeypatch.setattr(launcher, "CoreProcess", lambda placement, stores: _Process(self, int(placement.gpus[0])))
        monkeypatch.setattr(launcher, "_RETRY_DELAYS", (0, 0.01, 0.01))
        return self

    def kill(self, gpu, cause="killed"):
        self.cores[gpu].loop.call_soon_threadsafe(self.cores[gpu].die, cause)


def expected_tokens(prompt, count):
    """Each depends on the prompt and on its position, so one that is lost or repeated shows."""
    return [_token(prompt, position) for position in range(len(prompt), len(prompt) + count)]


def _token(prompt, position):
    return 40 + hash((*prompt, position)) % 250


class _Process(CoreLink):
    def __init__(self, machine, gpu):
        self.machine, self.gpu, self.loop, self._cause = machine, gpu, asyncio.get_running_loop(), None
        ours, self._theirs = socket.socketpair()
        super().__init__(ours)
        self.pid, self._task, self._core = 1000 + gpu, self.loop.create_task(self._serve()), None

    @property
    def likely_cause(self):
        return self._condemned_for or self._cause

    def die(self, cause):
        self._cause = self._cause or Cause(cause)
        self._task.cancel()
        if not self._core:
            self._theirs.close()
        elif hasattr(self._core, "_writer"):  # Until then it is connecting, and the cancellation closes its socket.
            self._core._writer.transport.abort()

    async def bury(self, *, grace=0.0):
        self.die("killed")
        self._hang_up()
        await asyncio.sleep(0.001)
        return self.likely_cause, "An imagined death."

    async def _serve(self):
        self._theirs.setblocking(False)
        start = await self.loop.sock_recv(self._theirs, int.from_bytes(await self.loop.sock_recv(self._theirs, 4)))
        self.folder = msgspec.msgpack.decode(start, type=Start).files.folder
        while self.gpu in self.machine.slow_to_start:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self.machine.cores[self.gpu] = self
        self._core = _Core(self._theirs, _device("cpu" if self.gpu in self.machine.broken else "GPU"))
        self._core.process = self
        await self._core.serve()


class _Core(Core):
    async def _launch(self, step):
        forward = await super()._launch(step)
        machine = self.process.machine
        for chunk in step.chunks:
            cause, points = machine.poisons.get(chunk.sequence.tokens[0], (None, ()))
            if chunk.end - chunk.sequence.prompt_length in points:
                machine.failures[self.process.gpu] += 1
                if cause == "step_error":
                    return Forward(lambda masks: lambda: 1 / 0)
                if cause != "hang":
                    self.process.die(cause)
                await asyncio.Future()
        return forward

    def dispatch(self, step):
        tokens = [0] * len(step.plan.row_tokens)
        machine, ends_a_stream = self.process.machine, False
        for chunk in step.chunks:
            if chunk.sampling_row is not None:
                prompt = chunk.sequence.tokens[: chunk.sequence.prompt_length]
                tokens[chunk.sampling_row] = _token(prompt, chunk.end)
                ends_a_stream |= machine.streams.get(tuple(prompt)) == chunk.end + 1 - len(prompt)

        def fetch():
            time.sleep(machine.step_seconds)
            if ends_a_stream:
                machine.may_finish.wait()
            return StepResult(tokens=tokens)

        return Forward(lambda masks: fetch)


def imagined_info(kind="cpu"):
    return CoreInfo(
        vocab_size=301,
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=256,
        num_pages=128,
        page_size=16,
        dtype="float32",
        device=f"1 x {kind}",
        attention_backend="xla",
        matmul_backend="xla",
        **dict.fromkeys(("weight_bytes", "pool_bytes", "flops_per_token", "flops_per_row", "flops_per_pair"), 0),
    )


def _device(kind):
    ladder = Ladder((256,))
    limits = Limits(
        num_pages=128, page_size=16, num_slots=8, token_buckets=ladder, row_buckets=ladder, tolerated_padding=256
    )
    return Device(
        runner=SimpleNamespace(reset=lambda: None),
        limits=limits,
        cost=StepCost(token=1, row=0, pair=0),
        ready=Ready(info=imagined_info(kind), seconds_per_work=0.0),
        take_compiles=lambda: 0,
    )
