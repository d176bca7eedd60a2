"""The real core in a thread of the test's process, which spares an engine the seconds of importing JAX."""

import asyncio
import socket
import threading
import traceback
from types import SimpleNamespace

import jax
import msgspec

from jaxserve.engine import launcher
from jaxserve.engine.core_process import CoreProcess
from jaxserve.errors import StartupError
from jaxserve.messages import Refused, ToFront, frame
from jaxserve.runtime import process, startup
from jaxserve.runtime.buckets import Ladder
from jaxserve.runtime.core import Core


def install(monkeypatch):
    monkeypatch.setattr(launcher, "CoreProcess", _CoreThread)
    monkeypatch.setattr(startup, "open_devices", lambda args: jax.devices()[: args.tensor_parallel_size])
    monkeypatch.setattr(Ladder, "up_to", lambda largest, **_: Ladder((largest,)))


class _CoreThread(CoreProcess):
    likely_cause = "crash"

    def __init__(self, placement=None):
        self._socket, theirs = socket.socketpair()
        self._decoder, self._writer, self._outbox = msgspec.msgpack.Decoder(ToFront), None, []
        self._condemned_for, self._log = None, ""
        self._thread = threading.Thread(target=self._serve, args=[theirs], daemon=True)
        self._thread.start()
        is_alive = self._thread.is_alive
        self._process = SimpleNamespace(pid=0, poll=lambda: None if is_alive() else 1, send_signal=lambda _: None)

    def _serve(self, channel):
        with channel:
            try:
                if message := process._receive_start(channel):
                    device = startup.start(message, lambda message: channel.sendall(frame(message)))
                    asyncio.run(Core(channel, device).serve())
            except StartupError as error:
                channel.sendall(frame(Refused(reason=str(error))))
            except Exception:
                self._log = traceback.format_exc()

    async def bury(self, *, grace=0.0):
        (self._writer.transport.abort if self._writer else self._socket.close)()
        await self._wait(60)
        return "crash", self._log
