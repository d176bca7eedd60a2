"""What runs on every host but the first: it keeps a follower process in host 0's group, and starts another after it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
import time
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from jaxserve.config import EngineArgs
from jaxserve.engine.cores.process import CoreProcess
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.channel import HANDSHAKE_SECONDS, Channel, ChannelError, StrangerError
from jaxserve.protocol.host_identity import OWN_OPTIONS, identify
from jaxserve.protocol.host_messages import (
    BEAT_SECONDS,
    Beat,
    Ended,
    Follow,
    FromAgent,
    Join,
    Rejected,
    ToAgent,
    Welcome,
)
from jaxserve.protocol.messages import Ready, Refused, Start
from jaxserve.protocol.secret import read_secret
from jaxserve.protocol.stores import Stores
from jaxserve.protocol.weights_manifest import is_sealed, read_manifest

logger = logging.getLogger(__name__)

_SILENCE_SECONDS = 30.0
_RETRY_SECONDS, _REMINDER_SECONDS = 0.1, 30.0


def run_agent(args: EngineArgs, *, drain_seconds: float) -> None:
    """Runs until a signal. Raises StartupError if this host cannot be of the group."""
    secret, files = read_secret(), ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)
    identify(args, files)  # The weights are downloaded before host 0 is kept waiting.
    asyncio.run(_Agent(args, files, secret, drain_seconds).run())


@dataclass
class _Turn:
    """One follower process, in one group."""

    channel: Channel[ToAgent, FromAgent]
    process: CoreProcess
    scratch: str
    files: ModelFiles
    has_joined: asyncio.Event = field(default_factory=asyncio.Event)
    start: Start | None = None
    refusal: str | None = None


class _Agent:
    def __init__(self, args: EngineArgs, files: ModelFiles, secret: bytes, drain_seconds: float) -> None:
        self._args, self._files, self._secret, self._drain_seconds = args, files, secret, drain_seconds
        self._where = f"{args.master_addr}:{args.master_port}"
        self._standby: CoreProcess | None = None
        self._stores = Stores.create()
        self._is_serving = self._is_draining = False

    async def run(self) -> None:
        work = asyncio.create_task(self._take_turns())
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, self._stop, work)
        await asyncio.wait([work])
        if self._standby:
            await self._standby.bury()
        if not work.cancelled():
            work.result()

    def _stop(self, work: asyncio.Task[None]) -> None:
        """All hosts usually get their signal together, and host 0 cannot drain alone."""
        if self._is_draining or not self._is_serving:
            work.cancel()
            return
        logger.info("Staying while host 0 drains, for up to %g s. Signal again to stop at once.", self._drain_seconds)
        self._is_draining = True
        asyncio.get_running_loop().call_later(self._drain_seconds, work.cancel)

    async def _take_turns(self) -> None:
        while not self._is_draining:
            self._prepare_standby()  # It does its imports while host 0 is sought.
            channel = await self._connect()
            process, self._standby = self._prepare_standby(), None
            with tempfile.TemporaryDirectory(prefix="jaxserve-") as scratch:
                await self._take_turn(_Turn(channel, process, scratch, self._files))

    def _prepare_standby(self) -> CoreProcess:
        self._standby = self._standby or CoreProcess(stores=self._stores)
        return self._standby

    async def _connect(self) -> Channel[ToAgent, FromAgent]:
        def connect() -> Channel[ToAgent, FromAgent]:
            connection = socket.create_connection((self._args.master_addr, self._args.master_port), HANDSHAKE_SECONDS)
            if connection.getsockname() == connection.getpeername():  # TCP does this to a port that nobody holds.
                connection.close()
                raise ChannelError("nothing listens there")
            channel: Channel[ToAgent, FromAgent] = Channel(connection, self._secret, ToAgent, is_first_host=False)
            channel.bear_silence(_SILENCE_SECONDS)
            return channel

        remind_at = 0.0
        while True:
            try:
                return await asyncio.to_thread(connect)
            except StrangerError as error:
                raise StartupError(f"What answers at {self._where} is not this group's host 0: {error}.") from error
            except (OSError, ChannelError) as error:
                if time.monotonic() > remind_at:
                    logger.info("Waiting for host 0 at %s: %s.", self._where, getattr(error, "strerror", None) or error)
                    remind_at = time.monotonic() + _REMINDER_SECONDS
            await asyncio.sleep(_RETRY_SECONDS)

    async def _take_turn(self, turn: _Turn) -> None:
        await turn.process.connect()
        helpers = [asyncio.create_task(self._beat(turn)), asyncio.create_task(self._relay_reports(turn))]
        try:
            await self._relay_orders(turn)
        except ChannelError as error:
            logger.warning("Host 0 has left the group: %s.", error)
        finally:
            self._is_serving = False
            for task in helpers:
                task.cancel()
            turn.channel.close()
            await asyncio.wait(helpers)
            if helpers[1].cancelled():
                await turn.process.bury()
        if turn.refusal and turn.start and turn.start.is_first:
            raise StartupError(turn.refusal)

    async def _relay_orders(self, turn: _Turn) -> None:
        process: Any = turn.process  # A follower takes other messages than a core does.
        while True:
            match message := await asyncio.to_thread(turn.channel.receive):
                case Beat():
                    pass
                case Welcome() if self._keeps_other_weights(message):
                    await self._forget_weights()
                    return  # The next turn's process inherits the new store.
                case Welcome():
                    turn.channel.send(await asyncio.to_thread(self._introduce, turn, message))
                    turn.has_joined.set()
                case Rejected(is_final=True):
                    raise StartupError(message.reason)
                case Rejected():
                    logger.warning("%s Trying again.", message.reason)
                    await asyncio.sleep(HANDSHAKE_SECONDS)
                    return
                case Start():
                    options = message.args | {name: getattr(self._args, name) for name in OWN_OPTIONS}
                    # Host 0 has compared the files. It may know them by another name, such as a commit.
                    own = {"files": turn.files, "draft_files": None, "identity": None, "stores": self._stores}
                    turn.start = structs.replace(message, args=options, trace_file=None, **own)
                    process.send(Follow(start=turn.start, scratch=turn.scratch))
                case _:
                    process.send(message)

    def _keeps_other_weights(self, welcome: Welcome) -> bool:
        manifest = read_manifest(self._stores)
        return is_sealed(self._stores) and not (manifest and manifest.digests.items() <= welcome.identity.items())

    async def _forget_weights(self) -> None:
        assert self._stores
        old, self._stores = self._stores, self._stores.with_empty_weights()
        await asyncio.to_thread(os.close, old.weights)

    def _introduce(self, turn: _Turn, welcome: Welcome) -> Join:
        """With the kept weights, or whatever is on the disk by now. If it is not what host 0 has, host 0 says so."""
        changes: dict[str, Any] = {"load_format": welcome.load_format or self._args.load_format}
        args = replace(self._args, **changes)
        if welcome.checkpoint:
            with contextlib.suppress(StartupError):
                identity, turn.files = identify(args, files := ModelFiles(welcome.checkpoint), self._stores), files
                return Join(rank=args.node_rank, identity=identity)
        return Join(rank=args.node_rank, identity=identify(args, turn.files, self._stores))

    async def _relay_reports(self, turn: _Turn) -> None:
        """Host 0 ends every turn, so that it has read why."""
        await turn.has_joined.wait()
        while message := await turn.process.receive():
            turn.channel.send(message)
            if isinstance(message, Refused):
                turn.refusal = message.reason
            elif isinstance(message, Ready):
                logger.info("Following host 0 at %s, as host %d.", self._where, self._args.node_rank)
                self._is_serving = True
                if self._args.standby_core:
                    self._prepare_standby()
        cause, details = await turn.process.bury(grace=0.5)
        logger.warning("The follower has ended (%s): %s", cause, details.rpartition("\n")[2])
        turn.channel.send(Ended(cause=cause, details=details[-8000:]))

    async def _beat(self, turn: _Turn) -> None:
        await turn.has_joined.wait()
        while True:
            if not (turn.process.has_exited or turn.process.is_stopped):
                turn.channel.send(Beat())
            await asyncio.sleep(BEAT_SECONDS)
