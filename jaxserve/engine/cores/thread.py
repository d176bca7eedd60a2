"""A core in a thread of the caller's process, where it can share device arrays with a trainer."""

import asyncio
import importlib
import os
import socket
import threading
import time
import traceback
from typing import Any

from jaxserve.engine.cores.link import CoreLink
from jaxserve.protocol.messages import Cause

_RELEASE_SECONDS = 10


class CoreThread(CoreLink):
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self.weights: Any = None
        """Takes new weights, once the core is ready."""
        self.pid, self._details = os.getpid(), ""
        self._thread = threading.Thread(target=self._serve, args=[theirs], name="jaxserve-core", daemon=True)
        self._thread.start()

    async def bury(self, *, grace: float = 0.0) -> tuple[Cause, str]:
        self._hang_up()
        self.weights = None
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        return self.likely_cause, self._details or "The core made no progress."

    def _serve(self, channel: socket.socket) -> None:
        with channel:
            try:
                # By name, since nothing else in the front may bring JAX in.
                serve = importlib.import_module("jaxserve.runtime.in_thread").serve
                serve(channel, lambda weights: setattr(self, "weights", weights))
            except Exception:
                self._details = traceback.format_exc()
