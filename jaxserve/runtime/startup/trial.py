"""Steps that prove the device before any request does, so that its failure is never laid on one."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from jaxserve.protocol.messages import Add, Sampling, SequenceState
from jaxserve.protocol.prompt_parts import Picture, Tokens
from jaxserve.runtime.core import PlanRunner, StepCost
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import Encoding, Plan
from jaxserve.runtime.scheduling.scheduler import Scheduler

GPU_RUNS = 3
"""XLA runs a program kernel by kernel the first time, records its CUDA graph the second, and then reuses that."""

_PLAIN = Sampling(max_tokens=1)
_ONE_FOR_EACH_SAMPLER = _PLAIN, Sampling(max_tokens=1, top_k=2), Sampling(max_tokens=1, logprobs=0)


def time_a_step(runner: PlanRunner, limits: Limits, cost: StepCost, *, runs: int) -> float:
    """Seconds for a unit of work, in the last run. A GPU's first also loads kernels, and connects NCCL."""
    plan = _plan(limits, [1], _PLAIN)
    for _ in range(runs):
        started = time.monotonic()
        _run(runner, plan)
    return (time.monotonic() - started) / cost.of(plan, limits.token_buckets.fit(1))


def try_every_bucket(runner: PlanRunner, shapes: Shapes, before_each: Callable[[], None]) -> None:
    """As far as the options let a step fill them. A graph takes memory outside XLA's share, and may not fit."""
    for lengths, sampling in _steps(shapes):
        before_each()
        plan = _plan(shapes.limits, lengths, sampling)
        for _ in range(GPU_RUNS):
            _run(runner, plan)


def try_the_tower(runner: PlanRunner, limits: Limits, before_each: Callable[[], None]) -> None:
    """With each size of slice."""
    tower = limits.tower
    for size in tower.slices.sizes if tower else ():
        before_each()
        side = tower and tower.side
        _run(runner, blank_picture(limits, side or 1, side or size))


def blank_picture(limits: Limits, rows: int, columns: int) -> Plan:
    """A step in which the tower encodes all of a picture of so many tokens."""
    tower = limits.tower
    assert tower
    pixels = np.zeros((rows * tower.token_pixels, columns * tower.token_pixels, 3), np.uint8)
    picture = Picture.of(pixels, [0] * rows * columns, scale=[1, 1, 1], shift=[-1, -1, -1])
    units = tower.num_units(rows * columns)
    encoding = Encoding(first_unit=0, end_unit=units, picture=picture, pages=[*range(tower.num_pages)])
    return Plan(encodings=[encoding], token_pages=[[] for _ in limits.windows])


def _steps(shapes: Shapes) -> Iterator[tuple[list[int], Sampling]]:
    longest = shapes.max_model_len
    for bucket in shapes.limits.token_buckets.sizes:
        yield [min(longest, bucket - start) for start in range(0, bucket, longest)], _PLAIN
    if shapes.limits.whole_input_tokens:
        return
    for rows in shapes.limits.row_buckets.sizes:
        for sampling in _ONE_FOR_EACH_SAMPLER:
            yield [1] * rows, sampling


def _plan(limits: Limits, lengths: list[int], sampling: Sampling) -> Plan:
    scheduler = Scheduler(replace(limits, prefix_caching=False))
    if limits.whole_input_tokens:
        sampling = Sampling(max_tokens=0, embeds=True)
    for number, length in enumerate(lengths):
        scheduler.add(Add([Tokens([0] * length)], sampling, [SequenceState(id=number, noise_key=0)]))
    step = scheduler.plan()
    assert step is not None
    return step.plan


def _run(runner: PlanRunner, plan: Plan) -> None:
    fetch = runner.forward(plan).sample(None)
    fetch()
