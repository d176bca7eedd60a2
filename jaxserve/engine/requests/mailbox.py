"""How the engine's thread tells a caller, on any thread or event loop, which of its requests have news."""

import asyncio
import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable


class Mailbox[T]:
    """A set of items with one reader. Posting an item twice leaves one notice, so it cannot grow."""

    __slots__ = ("_items", "_lock", "_waiter")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: dict[T, None] = {}
        self._waiter: asyncio.Future[None] | threading.Event | None = None

    async def wait(self) -> list[T]:
        """The items with news. After `nudge`, there may be none."""
        waiter = asyncio.get_running_loop().create_future()
        if self._register(waiter):
            await waiter
        return self._drain()

    def wait_blocking(self) -> list[T]:
        waiter = threading.Event()
        if self._register(waiter):
            waiter.wait()
        return self._drain()

    def nudge(self) -> None:
        """End the reader's `wait` at once. Call this from the reader's own event loop."""
        if isinstance(waiter := self._waiter, asyncio.Future):
            _wake([waiter])

    def _register(self, waiter: asyncio.Future[None] | threading.Event) -> bool:
        with self._lock:
            self._waiter = None if self._items else waiter
            return not self._items

    def _drain(self) -> list[T]:
        with self._lock:
            items, self._items = self._items, {}
        return list(items)

    @staticmethod
    def post_all(notices: Iterable[tuple["Mailbox[T]", T]]) -> None:
        """Deliver a step's notices, with one wake-up for each event loop however many readers it has."""
        futures: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        for mailbox, item in notices:
            with mailbox._lock:
                mailbox._items[item] = None
                waiter, mailbox._waiter = mailbox._waiter, None
            if isinstance(waiter, threading.Event):
                waiter.set()
            elif waiter is not None:
                futures[waiter.get_loop()].append(waiter)
        for loop, waiters in futures.items():
            with contextlib.suppress(RuntimeError):  # The caller has closed its loop.
                loop.call_soon_threadsafe(_wake, waiters)


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
