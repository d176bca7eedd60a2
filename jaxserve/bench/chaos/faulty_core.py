"""The real core, plus the faults that a FaultFolder asks for."""

import ctypes
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.bench.chaos import store_faults
from jaxserve.bench.chaos.faults import FOLDER_VARIABLE, STORE_ACTIONS, Action, Fault, FaultFolder
from jaxserve.errors import StartupError
from jaxserve.pallas_kernels.attention.pool_types import to_pool
from jaxserve.protocol.messages import Add, CheckingKernel, StandingBy, Start, ToFront
from jaxserve.protocol.prompt_parts import token_ids_of
from jaxserve.runtime.core import Core, Device
from jaxserve.runtime.drafting.proposer import TargetRunner
from jaxserve.runtime.multihost.leader import GroupRunner
from jaxserve.runtime.scheduling.plan import Fetch, Forward, StepResult
from jaxserve.runtime.scheduling.step import Chunk, Step
from jaxserve.runtime.startup import startup

_IN_A_STEP: tuple[Action, ...] = "kill", "segfault", "hang", "slow", "step_error", "device_error", "out_of_memory"


def _due(actions: tuple[Action, ...], applies: Callable[[Fault], Any]) -> Iterator[Fault]:
    for path, fault in FaultFolder(os.environ[FOLDER_VARIABLE]).read().items():
        if fault.action in actions and applies(fault):
            if fault.once:
                try:
                    path.unlink()
                except FileNotFoundError:  # Another replica has taken it.
                    continue
            yield fault


def _victims(fault: Fault, step: Step) -> list[Chunk]:
    return [
        chunk
        for chunk in step.chunks
        if chunk.sequence.tokens[: len(fault.prompt)] == fault.prompt
        and chunk.end - chunk.sequence.prompt_length >= (fault.after_tokens or -chunk.sequence.prompt_length)
        and chunk.end >= fault.after_prompt_tokens
        and len(step.plan.token_ids) >= fault.step_tokens
        and (chunk.draft or not fault.with_drafts)
    ]


class FaultyCore(Core):
    def __init__(self, channel: socket.socket, device: Device) -> None:
        super().__init__(channel, device)
        own = device.runner.own if isinstance(device.runner, GroupRunner) else device.runner
        self._runner = cast(TargetRunner, own).target
        pool = self._runner.cache.pool
        shardings = tuple(array.sharding for array in pool)
        spoil = jax.jit(_spoil_page, donate_argnums=0, out_shardings=shardings)
        self._spoil_page = spoil.lower(pool, np.int32(0)).compile()
        device.take_compiles()

    def add(self, request: Add) -> None:
        for _ in _due(("add_error",), lambda fault: token_ids_of(request.prompt)[: len(fault.prompt)] == fault.prompt):
            raise KeyError("injected while adding a request")
        super().add(request)

    def plan(self) -> Step | None:
        step = super().plan()
        for _ in _due(("scheduler_error",), lambda fault: step and _victims(fault, step)):
            raise AssertionError("injected in the scheduler")
        return step

    def dispatch(self, step: Step) -> Forward:
        sample, drafts = super().dispatch(step)
        for fault in _due(("nan",), lambda fault: _victims(fault, step)):
            chunk = _victims(fault, step)[0]  # The page that it has just written is its own, and is read next.
            page = chunk.sequence.tables[0][(chunk.end - 1) // self.device.limits.page_size]
            cache = self._runner.cache
            self._runner.cache = cache._replace(pool=self._spoil_page(cache.pool, np.int32(page)))
        for fault in _due(STORE_ACTIONS, lambda fault: _victims(fault, step)):
            assert self._store
            store_faults.strike(fault.action, self._store)
        faults = list(_due(_IN_A_STEP, lambda fault: _victims(fault, step)))

        def fetch_with_faults(fetch: Fetch) -> StepResult:
            for fault in faults:
                _strike(fault)
            return fetch()

        return Forward(lambda masks: partial(fetch_with_faults, sample(masks)), drafts)


def _spoil_page(pool: tuple[jax.Array, ...], page: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(array.at[:, page].set(to_pool(jnp.float32(jnp.nan), array.dtype)) for array in pool)


def _strike(fault: Fault) -> None:
    match fault.action:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.memset(0, 0, 1)
        case "hang":
            threading.Event().wait()
        case "slow":
            time.sleep(fault.seconds)
        case "out_of_memory":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while allocating (injected)")
        case "device_error":
            raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS (injected)")
        case _:
            raise IndexError("injected in a step")


def _strike_at_start() -> None:
    for _ in _due(("no_device",), lambda _: True):
        raise StartupError("JAX found no device (injected).")
    for _ in _due(("hang_at_start",), lambda _: True):
        _strike(Fault("hang"))


def start(message: Start, send: Callable[[ToFront], None]) -> Device:
    if not message.is_standby:
        _strike_at_start()

    def send_and_strike(news: ToFront) -> None:
        send(news)
        for _ in _due(("kernel_check",), lambda _: isinstance(news, CheckingKernel)):
            _strike(Fault("segfault"))

    device = startup.start(message, send_and_strike)
    if message.is_standby:  # They are meant for the core that takes over.
        send(StandingBy())
        _strike_at_start()
    return device
