"""The loop of every host but the first. It has no scheduler, and makes the calls that host 0 makes."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from jaxserve.protocol.host_messages import Order, ReleaseCaches, ResetCaches, RunForward, RunSampler, RunTransfers
from jaxserve.protocol.messages import StepFinished, ToFront
from jaxserve.runtime.core import Device, describe_step_fault
from jaxserve.runtime.multihost import orders
from jaxserve.runtime.multihost.adapters import ReceivedAdapters
from jaxserve.runtime.scheduling.plan import Forward


class Follower:
    def __init__(self, device: Device, send: Callable[[ToFront], None], scratch: str) -> None:
        self._device = device
        self._send = send
        self._adapters = ReceivedAdapters(scratch)
        self._fetcher = ThreadPoolExecutor(1, thread_name_prefix="fetch")
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._forward: Forward

    def follow(self, receive: Callable[[], Order | None]) -> None:
        """Run until the agent goes away. After a fault, host 0 ends the group."""
        self._report(self._device.ready)
        while order := receive():
            try:
                self._obey(order)
            except Exception as error:
                self._report(describe_step_fault(error))

    def _obey(self, order: Order) -> None:
        runner = self._device.runner
        match order:
            case RunForward():
                plan = orders.plan_of(order)
                adapters = {slot: self._adapters.copy_of(adapter) for slot, adapter in plan.adapters.items()}
                self._forward = runner.forward(replace(plan, adapters=adapters))
            case RunSampler():
                sample, drafts = self._forward
                fetch = sample(orders.masks_of(order))
                self._fetcher.submit(self._answer, lambda: orders.choices(drafts(), fetch()))
            case RunTransfers():
                assert self._device.copier
                self._device.copier.run(orders.transfers_of(order), lambda: None)
            case ResetCaches():  # As on host 0, this and a release come after the steps in flight.
                self._fetcher.submit(self._answer, runner.reset).result()
            case ReleaseCaches():
                self._fetcher.submit(self._answer, runner.release).result()
            case _:
                self._adapters.take(order)

    def _answer(self, wait: Callable[[], list[int] | None]) -> None:
        try:
            tokens = wait() or []
        except Exception as error:
            self._report(describe_step_fault(error))
            return
        self._report(StepFinished(ids=[next(self._numbers)], tokens=tokens, compiles=self._device.take_compiles()))

    def _report(self, message: ToFront) -> None:
        with self._sending:
            self._send(message)
