"""Shows a watchdog that a download goes on. The hub's client has its own time limits, and reports no progress."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS = 5


@contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Calls `beat` from another thread, so nothing within may use the same channel."""
    is_done = threading.Event()

    def beat_until_done() -> None:
        while not is_done.wait(_SECONDS):
            beat()

    thread = threading.Thread(target=beat_until_done, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
