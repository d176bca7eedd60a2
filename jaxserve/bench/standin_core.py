"""The real loop, scheduler and runner, over a device that only takes time. It shows what the host can keep up with.

JAXSERVE_CORE_MODULE=jaxserve.bench.standin_core JAXSERVE_STANDIN_STEP_MS=5 jaxserve serve MODEL

With speculative_config, its text is nearly all one token, so that most drafts are kept. A drafting model takes no time.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh

from jaxserve.config import EngineArgs
from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE
from jaxserve.models.backend import GPU, Backend
from jaxserve.models.caches import Cache
from jaxserve.models.sharding import TENSOR
from jaxserve.protocol.messages import CoreInfo, Ready, Start, ToFront
from jaxserve.runtime import process
from jaxserve.runtime.core import Device, StepCost
from jaxserve.runtime.drafting.proposer import TargetRunner, proposer_for
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.execution.sampler import Sampled
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.startup import sizing
from jaxserve.runtime.startup.blueprint import Blueprint

STEP_VARIABLE = "JAXSERVE_STANDIN_STEP_MS"
_NUM_PAGES = 30_000  # About what an 8B model leaves on an 80 GB card.
_USUAL_TOKEN = 100
_USUAL_SHARE = 0.9


def environment(step_ms: float) -> dict[str, str]:
    return {CORE_MODULE_VARIABLE: __spec__.name, STEP_VARIABLE: str(step_ms)}


class _Pending:
    """An array that exists from a given moment on."""

    def __init__(self, value: np.ndarray, ready_at: float) -> None:
        self._value, self._ready_at = value, ready_at

    def copy_to_host_async(self) -> None:
        pass

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if (remaining := self._ready_at - time.monotonic()) > 0:
            time.sleep(remaining)
        return self._value


@dataclass
class _Chip:
    """What the programs of a model and of its drafting model share. They run one after another."""

    free_at: float = 0.0
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))


class _Programs(dict[str, Callable[..., Any]]):
    """Stands in for the executables. Its tokens are random, within any mask."""

    def __init__(self, chip: _Chip, step_seconds: float, vocab_size: int, limits: Limits) -> None:
        self._chip = chip
        self._step_seconds = step_seconds
        self._vocab_size = vocab_size
        self._repeats_itself = bool(limits.speculation)
        self._finite = np.ones(limits.token_buckets.sizes[-1], bool)
        self._random = chip.random
        self["new_state"] = lambda: (Cache((), ()), None, None, None, defaultdict(lambda: None))

    def __missing__(self, name: str) -> Callable[..., Any]:
        return {"forward": self._forward, "sample": self._sample, "load": lambda *_: None}[name.partition("_")[0]]

    def _forward(self, weights: Any, cache: Cache, *_: Any) -> tuple[Any, ...]:
        self._chip.free_at = max(self._chip.free_at, time.monotonic()) + self._step_seconds
        return cache, None, None, _Pending(self._finite, self._chip.free_at)

    def _sample(self, *arguments: Any) -> tuple[Any, ...]:
        masks, rows = arguments[-2], len(arguments[-1])
        chosen = self._random.integers(self._vocab_size, size=rows)
        if self._repeats_itself:
            chosen[self._random.random(rows) < _USUAL_SHARE] = _USUAL_TOKEN
        if masks is not None:
            preferences = self._random.integers(1, 256, masks.shape[1], np.uint8)
            words = ((masks != 0) * preferences).argmax(-1)
            bits = masks.view(np.uint32)[np.arange(rows), words]
            highest_bits = np.frexp(bits)[1] - 1
            chosen = np.where(bits, 32 * words + highest_bits, chosen)
        tokens: Any = _Pending(chosen, self._chip.free_at)
        scores: Any = np.zeros((rows, 1), np.int32)
        return None, None, Sampled(tokens, scores, scores)


def _runner(blueprint: Blueprint, shapes: Shapes) -> TargetRunner:
    chip = _Chip()
    vocab_size = blueprint.config.vocab_size

    def runner_of(shapes: Shapes, step_seconds: float) -> Runner:
        return Runner(_Programs(chip, step_seconds, vocab_size, shapes.limits), [], [], shapes, vocab_size)

    target = runner_of(shapes, float(os.environ[STEP_VARIABLE]) / 1000)
    proposer = proposer_for(blueprint.args)
    if not proposer:
        return TargetRunner(target)
    return proposer(target, runner_of(proposer.draft_shapes(shapes), 0), shapes, vocab_size)


def _start(message: Start, send: Callable[[ToFront], None]) -> Device:
    blueprint = Blueprint.read(EngineArgs(**message.args), message.files)
    model, config = blueprint.build(AbstractMesh((1,), (TENSOR,)), Backend.of(GPU)), blueprint.config
    shapes = sizing.initial_shapes(blueprint.args, model)
    if blueprint.draft and (proposer := proposer_for(blueprint.args)):
        shapes = proposer.target_shapes(shapes, blueprint.draft.build(model.layout.mesh, model.layout.backend))
    limits = replace(shapes.limits, num_pages=blueprint.args.num_gpu_blocks_override or _NUM_PAGES, num_snapshots=0)
    budget = limits.token_buckets.sizes[-1]
    info = CoreInfo(
        vocab_size=config.vocab_size,
        max_model_len=shapes.max_model_len,
        max_num_seqs=limits.num_slots,
        max_num_batched_tokens=budget,
        num_pages=limits.num_pages,
        page_size=limits.page_size,
        dtype="bfloat16",
        device="1 x stand-in",
        attention_backend="xla",
        matmul_backend="xla",
        weight_bytes=0,
        pool_bytes=0,
        flops_per_token=0,
        flops_per_row=0,
        flops_per_pair=0,
    )
    return Device(
        runner=_runner(blueprint, replace(shapes, limits=limits)),
        limits=limits,
        cost=StepCost(token=1, row=0, pair=0),
        ready=Ready(info=info, seconds_per_work=0.0),
        take_compiles=lambda: 0,
    )


if __name__ == "__main__":
    process.main(lambda: _start)
