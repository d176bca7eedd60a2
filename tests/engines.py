"""Engine options that tests share, so that they share compiled programs, and ways to look inside an engine."""

import random
import time
from functools import partial

from jaxserve import SamplingParams

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Steps so short that prompts are chunked, and a pool so small that a full batch is preempted.
TINY = {
    "dtype": "float32",
    "max_num_batched_tokens": 16,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 32,
    "standby_core": False,
}


def flags(options):
    return [f"--{'' if v else 'no-'}{k}" if isinstance(v, bool) else f"--{k}={v}" for k, v in options.items()]


def stats_of(engine):
    return engine._front.supervisor.stats


def core_pid(engine):
    return wait_until(lambda: engine._front.supervisor.launcher.core).pid


def greedy(max_tokens=8, **options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | options)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(40, 300), k=length) for length in lengths]


def tokens_of(outputs):
    return [[choice.token_ids for choice in output.outputs] for output in outputs]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.01)
    return value


def read_here(monkeypatch):
    """Bodies are read in this process, where a test's patches apply, and are packed and unpacked as usual."""
    from jaxserve.api.intake import readers, reading

    async def read_in(self, lane, task, body, claim):
        outcome, packed = reading.read(self._context, task, b"".join(body.parts), partial(reading.pack, self._context))
        self._accept(outcome, claim)
        return reading.unpack(self._context, packed)

    monkeypatch.setattr(readers.Readers, "_read_in", read_in)
    monkeypatch.setattr(readers.Readers, "start", lambda _: None)
