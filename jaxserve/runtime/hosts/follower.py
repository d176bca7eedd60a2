"""The loop of every host but the first. It has no scheduler, and makes the calls that host 0 makes."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from jaxserve.hosts.protocol import Call, Order
from jaxserve.messages import StepFinished, ToFront
from jaxserve.runtime.core import Device, describe_step_fault
from jaxserve.runtime.hosts import calls
from jaxserve.runtime.hosts.adapters import ReceivedAdapters
from jaxserve.runtime.plan import Plan, Sample


class Follower:
    def __init__(self, device: Device, send: Callable[[ToFront], None], scratch: str) -> None:
        self._device, self._send, self._adapters = device, send, ReceivedAdapters(scratch)
        self._fetcher, self._sending = ThreadPoolExecutor(1, thread_name_prefix="fetch"), threading.Lock()
        self._numbers = itertools.count()
        self._step: tuple[Plan, Sample]

    def follow(self, receive: Callable[[], Order | None]) -> None:
        """Run until the agent goes away. After a fault, host 0 ends the group."""
        self._report(self._device.ready)
        while order := receive():
            try:
                self._obey(order)
            except Exception as error:
                self._report(describe_step_fault(error))

    def _obey(self, order: Order) -> None:
        if not isinstance(order, Call):
            self._adapters.take(order)
            return
        arguments, runner = calls.unpack(order), self._device.runner
        if order.method == "forward":
            (plan,) = arguments
            plan.adapters = {slot: self._adapters.copy_of(adapter) for slot, adapter in plan.adapters.items()}
            self._step = plan, runner.forward(plan)
        elif order.method == calls.SAMPLE:
            plan, sample = self._step
            self._fetcher.submit(self._answer, sample(*arguments), plan)
        else:  # As on host 0, these come after the steps in flight.
            self._fetcher.submit(self._answer, partial(getattr(runner, order.method), *arguments)).result()

    def _answer(self, wait: Callable[[], Any], plan: Plan | None = None) -> None:
        try:
            result = wait()
        except Exception as error:
            self._report(describe_step_fault(error))
            return
        tokens = calls.choices(plan, result) if plan else []
        self._report(StepFinished(ids=[next(self._numbers)], tokens=tokens, compiles=self._device.take_compiles()))

    def _report(self, message: ToFront) -> None:
        with self._sending:
            self._send(message)
