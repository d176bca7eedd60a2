"""Host 0's runner, which has every other host make each call too."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from jaxserve.protocol.host_messages import Order, ReleaseCaches, ResetCaches
from jaxserve.protocol.messages import Cause, Start, ToFront
from jaxserve.runtime.core import Copies, Device, describe_step_fault
from jaxserve.runtime.multihost import orders
from jaxserve.runtime.multihost.adapters import SentAdapters
from jaxserve.runtime.multihost.group import Exit, Group
from jaxserve.runtime.scheduling.plan import Drafts, Fetch, Forward, Masks, Plan, StepResult, Transfers


def lead(
    start: Callable[[Start, Callable[[ToFront], None]], Device],
    message: Start,
    send: Callable[[ToFront], None],
    exit: Exit,
) -> Device:
    group = Group(message, send, exit)
    device = start(group.form(), group.report)
    group.wait_until_ready()
    runner = GroupRunner(device, group)
    copier = GroupCopier(device.copier, group) if device.copier else None
    return replace(device, runner=runner, copier=copier, take_compiles=runner.take_compiles)


class GroupRunner:
    """A call that fails may leave the hosts at different collectives, so it ends the group, and is never reset."""

    def __init__(self, device: Device, group: Group) -> None:
        self.own = device.runner
        self._take_own_compiles = device.take_compiles
        self._group = group
        self._adapters = SentAdapters()
        self._numbers = itertools.count()  # Of the calls that are answered: all but `forward`.
        self._compiles: list[int] = []

    def forward(self, plan: Plan) -> Forward:
        with _fatal(self._group):
            for message in self._adapters.provide(plan.adapters.values()):
                self._group.send(message)
            self._group.send(orders.forward_order(plan))
            forward = self.own.forward(plan)
        forward = Forward(forward.sample, partial(self._drafts, forward.drafts))
        return Forward(partial(self._sample, forward), forward.drafts)

    def reset(self) -> None:
        self._on_every_host(ResetCaches(), self.own.reset)

    def release(self) -> None:
        self._on_every_host(ReleaseCaches(), self.own.release)

    def take_compiles(self) -> int:
        return self._take_own_compiles() + sum(self._compiles.pop() for _ in range(len(self._compiles)))

    def _drafts(self, wait: Callable[[], Drafts]) -> Drafts:
        with _fatal(self._group):
            return wait()

    def _sample(self, forward: Forward, masks: Masks | None) -> Fetch:
        with _fatal(self._group):
            self._group.send(orders.sampler_order(masks))
            return partial(self._fetch, forward.drafts, forward.sample(masks), next(self._numbers))

    def _fetch(self, drafts: Callable[[], Drafts], fetch: Fetch, number: int) -> StepResult:
        with _fatal(self._group):
            result = fetch()
        for rank, reply in self._group.replies(number).items():
            self._compiles.append(reply.compiles)
            if reply.tokens != orders.choices(drafts(), result):
                self._group.fail(Cause.HOST_LOST, f"Host {rank} sampled other tokens than host 0 did.")
        return result

    def _on_every_host(self, order: Order, own_call: Callable[[], None]) -> None:
        number = next(self._numbers)
        with _fatal(self._group):
            self._group.send(order)
            own_call()
        self._group.replies(number)


class GroupCopier:
    """Host 0's store decides what is there. A host that lacks an entry restores NaN, and it is computed again."""

    def __init__(self, own: Copies, group: Group) -> None:
        self.store = own.store
        self._own = own
        self._group = group

    def run(self, transfers: Transfers, on_progress: Callable[[], None]) -> None:
        with _fatal(self._group):
            self._group.send(orders.transfers_order(transfers))
            self._own.run(transfers, on_progress)


@contextlib.contextmanager
def _fatal(group: Group) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        fault = describe_step_fault(error)
        group.fail(fault.cause, fault.traceback)
