"""Host 0's runner, which has every other host make each call too."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jaxserve.messages import Start, ToFront
from jaxserve.runtime.core import Device, describe_step_fault
from jaxserve.runtime.hosts import calls
from jaxserve.runtime.hosts.adapters import SentAdapters
from jaxserve.runtime.hosts.group import Exit, Group
from jaxserve.runtime.plan import Fetch, Masks, Plan, Sample, StepResult


def lead(
    start: Callable[[Start, Callable[[ToFront], None]], Device],
    message: Start,
    send: Callable[[ToFront], None],
    exit: Exit,
) -> Device:
    group = Group(message, send, exit)
    device = start(group.form(), group.report)
    group.wait_until_ready()
    runner = _GroupRunner(device, group)
    return replace(device, runner=runner, take_compiles=runner.take_compiles)


class _GroupRunner:
    """A call that fails may leave the hosts at different collectives, so it ends the group, and is never reset."""

    def __init__(self, device: Device, group: Group) -> None:
        self._device, self._group, self._adapters = device, group, SentAdapters()
        self._numbers = itertools.count()  # Of the calls that are answered: all but `forward`.
        self._compiles: list[int] = []

    def forward(self, plan: Plan) -> Sample:
        with self._fatal():
            for message in self._adapters.provide(plan.adapters.values()):
                self._group.send(message)
            self._group.send(calls.pack("forward", plan))
            return partial(self._sample, plan, self._device.runner.forward(plan))

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if calls.is_method(name) else getattr(self._device.runner, name)

    def take_compiles(self) -> int:
        return self._device.take_compiles() + sum(self._compiles.pop() for _ in range(len(self._compiles)))

    def _sample(self, plan: Plan, sample: Sample, masks: Masks | None) -> Fetch:
        with self._fatal():
            self._group.send(calls.pack(calls.SAMPLE, masks))
            return partial(self._fetch, plan, sample(masks), next(self._numbers))

    def _fetch(self, plan: Plan, fetch: Fetch, number: int) -> StepResult:
        with self._fatal():
            result = fetch()
        for rank, reply in self._group.replies(number).items():
            self._compiles.append(reply.compiles)
            if reply.tokens != calls.choices(plan, result):
                self._group.fail("host_lost", f"Host {rank} sampled other tokens than host 0 did.")
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        with self._fatal():
            self._group.send(calls.pack(method, *arguments))
            result = getattr(self._device.runner, method)(*arguments)
        self._group.replies(number)
        return result

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fault = describe_step_fault(error)
            self._group.fail(fault.cause, fault.traceback)
