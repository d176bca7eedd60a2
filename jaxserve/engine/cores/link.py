"""What the front asks of a core, wherever it runs: messages over a socket pair, which nobody else can connect to."""

import asyncio
import socket
from abc import ABC, abstractmethod

import msgspec
from msgspec.structs import replace

from jaxserve.protocol.messages import Cause, Start, ToCore, ToFront, frame, read_message


class CoreLink(ABC):
    pid: int

    def __init__(self, channel: socket.socket) -> None:
        self._socket, self._decoder = channel, msgspec.msgpack.Decoder(ToFront)
        self._writer: asyncio.StreamWriter | None = None
        self._outbox: list[bytes] = []
        self._condemned_for: Cause | None = None
        self._connecting: asyncio.Task[None] | None = None
        self.prepared_for: Start | None = None

    @property
    def has_exited(self) -> bool:
        return False

    @property
    def is_stopped(self) -> bool:
        return False

    @property
    def likely_cause(self) -> Cause:
        """What `bury` will probably find."""
        return self._condemned_for or Cause.CRASH

    def prepare(self, start: Start) -> None:
        """Have a standby go as far as it can. What it says meanwhile is received once it takes over."""
        self.prepared_for = start
        self._outbox.append(frame(replace(start, is_standby=True)))
        self._connecting = asyncio.create_task(self._open())

    async def connect(self) -> None:
        await (asyncio.shield(self._connecting) if self._connecting else self._open())

    def send(self, message: ToCore) -> None:
        """Messages sent together arrive together, so that a replay or a burst is planned as a whole."""
        self._outbox.append(frame(message))
        if len(self._outbox) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    async def receive(self) -> ToFront | None:
        """The next message, or None once the core is dead or condemned."""
        return await read_message(self._reader, self._decoder)

    def condemn(self, cause: Cause) -> None:
        """End the wait in `receive`, even if the core is stuck where nothing reaches it."""
        self._condemned_for = self._condemned_for or cause
        if self._writer:
            self._writer.transport.abort()

    @abstractmethod
    async def bury(self, *, grace: float = 0.0) -> tuple[Cause, str]:
        """End the core and wait until it, and so its device memory, is gone. Returns the cause and details."""

    async def _open(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._flush()

    def _hang_up(self) -> None:
        (self._writer.transport.abort if self._writer else self._socket.close)()

    def _flush(self) -> None:
        frames, self._outbox = self._outbox, []
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(frames))
