"""Has all but trivial bodies read in another process, which is killed if its caller leaves or it passes a limit.

There are three lanes, with rising limits. A body starts in the first that takes its size, and moves on if it passes a
limit there. So nothing waits for long behind a body that costs far more. Within a lane, API keys take turns.

A body that turns out to have pictures is read again in a fourth lane, once the front has fetched their URLs. So no
reader waits for the network, and no text waits for a picture.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cached_property
from typing import BinaryIO

from jaxserve.api.call import Reply
from jaxserve.api.context import Context, HasPicturesError
from jaxserve.api.errors import ApiError
from jaxserve.api.intake import reading
from jaxserve.api.intake.body import MAX_BODY_BYTES
from jaxserve.api.intake.budget import MIB, Claim
from jaxserve.api.intake.price import BYTES_PER_CALL
from jaxserve.api.intake.reader_process import Limits
from jaxserve.api.intake.upload import Body
from jaxserve.config.machine import host_memory, usable_processors
from jaxserve.engine.admission.pictures import limits as picture_limits
from jaxserve.engine.cores.process import import_path, scratch_file
from jaxserve.errors import EngineUnavailableError
from jaxserve.protocol.framing import HEADER_BYTES, frame, header, size_in
from jaxserve.text.content import PicturePart

logger = logging.getLogger(__name__)

_TRIVIAL_BYTES = 4096
_MOST_GROWTH = 64
"""What is kept of a trivial body is not measured, and is at most this many times its size."""
_MOST_READERS = 8
_MOST_FETCHING = 64
"""Calls. Each has a few sockets open, and a new core must still find descriptors."""
_PATIENCE_SECONDS = 300
"""For a reader that uses no processor time, and so meets no limit: one that was stopped, say."""
_MOST_GRAMMARS_KNOWN = 128
_IDLE_SECONDS = 2
_SMALL_REPLY_BYTES = 64 * 1024
_SLICE_BYTES = MIB
_CHILD_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
"""A process with threads is not safe to fork."""


def limits_by_lane(max_model_len: int) -> list[Limits]:
    """Tokenising takes up to 300 bytes a token, and a text that is too long is tried to well beyond the context."""
    return [
        Limits(body_bytes=32 * 1024, cpu_seconds=0.05, memory_bytes=32 * MIB, gives_way=False),
        Limits(body_bytes=MIB, cpu_seconds=1, memory_bytes=96 * MIB, gives_way=True),
        Limits(
            body_bytes=MAX_BODY_BYTES, cpu_seconds=20, memory_bytes=320 * MIB + 1024 * max_model_len, gives_way=True
        ),
    ]


def _picture_limits(for_text: Limits) -> Limits:
    """It does not give way, since a photograph would then take many seconds beside a busy core."""
    memory = for_text.memory_bytes + picture_limits.MEMORY_BYTES
    return replace(for_text, cpu_seconds=picture_limits.CPU_SECONDS, memory_bytes=memory, gives_way=False)


class _ReaderDiedError(Exception):
    def __init__(self, status: int | None) -> None:
        self.status = status
        """None if that is not known, because the fork server died too."""


class _Reader:
    def __init__(self, fork_server: "_ForkServer", limits: Limits) -> None:
        self.fork_server = fork_server
        self.idle_since = 0.0
        self._channel, channel = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        self._channel.setblocking(False)
        self._lifeline.setblocking(False)
        with channel, lifeline:
            fork_server.order(limits, channel, lifeline)

    async def ask(self, task: reading.Task, body: Body) -> tuple[reading.Outcome, int]:
        """Also returns the size of the packed reply, which `receive` must take next."""
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):  # The wait for its answer finds out why.
            await loop.sock_sendall(self._channel, frame(pickle.dumps(task)) + header(body.size))
            for part in body.parts:
                await loop.sock_sendall(self._channel, part)
            for pieces in (body.fetched or {}).values():
                for piece in header(sum(map(len, pieces))), *pieces:
                    await loop.sock_sendall(self._channel, piece)
        outcome = pickle.loads(await self.receive(size_in(await self.receive(HEADER_BYTES))))
        return outcome, size_in(await self.receive(HEADER_BYTES))

    async def receive(self, size: int) -> bytearray:
        loop, data = asyncio.get_running_loop(), bytearray(size)
        rest = memoryview(data)
        while rest:
            count = 0
            with contextlib.suppress(ConnectionError):
                try:  # uvloop would wait for a turn of the loop even if the bytes were there.
                    count = self._channel.recv_into(rest)
                except BlockingIOError:
                    count = await loop.sock_recv_into(self._channel, rest)
            if not count:
                raise _ReaderDiedError(await self._exit_status())
            rest = rest[count:]
        return data

    async def receive_in_a_file(self, size: int) -> BinaryIO:
        """A slice at a time. Unlike a buffer, a file can then be unpacked without holding the GIL."""
        file = scratch_file("reply")
        try:
            for start in range(0, size, _SLICE_BYTES):
                file.write(await self.receive(min(_SLICE_BYTES, size - start)))
                await asyncio.sleep(0)
        except BaseException:
            file.close()
            raise
        file.seek(0)
        return file

    @property
    def has_ended(self) -> bool:
        try:
            self._lifeline.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        return True

    def kill(self) -> None:
        self._lifeline.close()
        self._channel.close()

    async def _exit_status(self) -> int | None:
        with contextlib.suppress(ConnectionError, ValueError):
            return int(await asyncio.get_running_loop().sock_recv(self._lifeline, 16))
        self.fork_server.process.kill()  # It is dying, and the next try must not find it still there.
        self.fork_server.process.wait()
        return None


class _ForkServer:
    def __init__(self, stored_context: int) -> None:
        self._orders, theirs = socket.socketpair()
        self._orders.setblocking(False)
        descriptors = theirs.fileno(), stored_context
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jaxserve.api.intake.fork_server", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env=os.environ | _CHILD_ENVIRONMENT | {"PYTHONPATH": import_path()},
                start_new_session=True,  # Ctrl-C in a terminal is for the front alone.
            )

    def order(self, limits: Limits, channel: socket.socket, lifeline: socket.socket) -> None:
        with contextlib.suppress(ConnectionError, BlockingIOError):  # Then the reader is found dead.
            socket.send_fds(self._orders, [frame(pickle.dumps(limits))], [channel.fileno(), lifeline.fileno()])

    def close(self) -> None:
        """It kills its readers, and exits."""
        self._orders.close()


class _Turns:
    def __init__(self, size: int) -> None:
        self._num_free = size
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """By tenant, in the order of their next turns."""

    @contextlib.asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        if self._num_free:
            self._num_free -= 1
        else:
            await self._wait(tenant)
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, tenant: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        while self._waiting:
            tenant = next(iter(self._waiting))
            line = self._waiting.pop(tenant)
            while line and line[0].cancelled():
                line.popleft()
            if line:
                line.popleft().set_result(None)
                self._waiting[tenant] = line
                return
        self._num_free += 1


class _Lane(_Turns):
    def __init__(self, limits: Limits, size: int) -> None:
        super().__init__(size)
        self.limits = limits
        self.idle: list[_Reader] = []


class Readers:
    def __init__(self, context: Context, say_once: Callable[[str], None]) -> None:
        self._context, self._say_once = context, say_once
        small, *larger = limits_by_lane(context.info.max_model_len)
        affordable = host_memory() // 8 // larger[-1].memory_bytes
        size = max(min(usable_processors() // 2, affordable, _MOST_READERS), 1)
        self._lanes = [_Lane(small, max(2 * size, 4)), *(_Lane(limits, size) for limits in larger)]
        for_pictures = _picture_limits(larger[-1])
        affordable = host_memory() // 4 // for_pictures.memory_bytes
        self._picture_lane = _Lane(for_pictures, max(min(size, affordable), 1))
        self._fetching = _Turns(_MOST_FETCHING)
        self._grammar_problems: dict[bytes, str] = {}
        self._fork_server: _ForkServer | None = None
        self._is_closed = False

    def start(self) -> None:
        """Ahead of the first call, which otherwise waits for it."""
        self._living_fork_server()

    async def read(self, path: str, body: Body, claim: Claim, request_id: str) -> Reply | bytes:
        """A reply that `claim` has paid for, or the whole answer as JSON. The body is emptied."""
        task = reading.Task(
            path=path,
            tenant=claim.tenant,
            request_id=request_id,
            adapters=self._context.adapters.copy(),
            grammar_problems=self._grammar_problems,
        )
        try:
            return await self._read_text(task, body, claim)
        except HasPicturesError as found:
            return await self._read_pictures(task, body, claim, found.urls)
        finally:
            body.parts.clear()
            body.fetched = None

    async def _read_text(self, task: reading.Task, body: Body, claim: Claim) -> Reply | bytes:
        data = b"".join(body.parts) if body.size <= _TRIVIAL_BYTES else None
        if data is not None and reading.is_trivial(self._context, data):
            return self._read_here(task, data, claim)
        lanes = [lane for lane in self._lanes if body.size <= lane.limits.body_bytes]
        return await self._try_lanes(lanes, task, body, claim)

    async def _read_pictures(
        self, task: reading.Task, body: Body, claim: Claim, urls: dict[str, PicturePart]
    ) -> Reply | bytes:
        def pay(size: int) -> None:
            claim.hold_memory(BYTES_PER_CALL + body.size + size, "its pictures")

        assert self._context.admission.pictures
        body.fetched = {}
        if urls:
            async with self._fetching.turn(claim.tenant):
                body.fetched = await self._context.admission.pictures.fetch(urls, pay)
        return await self._try_lanes([self._picture_lane], replace(task, urls=list(body.fetched)), body, claim)

    async def _try_lanes(self, lanes: list[_Lane], task: reading.Task, body: Body, claim: Claim) -> Reply | bytes:
        status = None
        for lane in *lanes, lanes[-1]:  # Twice, for a death that was not the body's doing, such as a kill from outside.
            read_in = self._read_pictures_in if lane is self._picture_lane else self._read_in
            try:
                async with lane.turn(claim.tenant):
                    return await read_in(lane, task, body, claim)
            except _ReaderDiedError as death:
                status = death.status
            if lane is self._picture_lane and status in picture_limits.CRASHES:
                raise ApiError(400, "One of these pictures crashed the decoder.", code="invalid_image")
            if lane.limits.is_last_resort:
                _raise_if_over_a_limit(status, lane.limits, "pictures" if lane is self._picture_lane else "values")
        raise EngineUnavailableError(f"The process that reads requests does not work. Its exit status was {status}.")

    def end_idle_readers(self) -> None:
        """One stays for the next small call."""
        for lane in *self._lanes, self._picture_lane:
            num_kept = 1 if lane is self._lanes[0] else 0
            while len(lane.idle) > num_kept and lane.idle[0].idle_since < time.monotonic() - _IDLE_SECONDS:
                lane.idle.pop(0).kill()

    def close(self) -> None:
        """Calls that are being read get an error."""
        self._is_closed = True
        if self._fork_server:
            self._fork_server.close()
        for lane in *self._lanes, self._picture_lane:
            while lane.idle:
                lane.idle.pop().kill()

    def _read_here(self, task: reading.Task, body: bytes, claim: Claim) -> Reply | bytes:
        outcome, reply = reading.read(self._context, task, body, lambda reply: (reply, _MOST_GROWTH * len(body)))
        self._accept(outcome, claim)
        assert reply is not None
        return reply

    async def _read_pictures_in(self, lane: _Lane, task: reading.Task, body: Body, claim: Claim) -> Reply | bytes:
        assert self._context.admission.pictures
        cache = self._context.admission.pictures.cache
        cached = cache.snapshot()
        reply = await self._read_in(lane, replace(task, cached_pictures=frozenset(cached)), body, claim)
        if not isinstance(reply, bytes):
            cache.exchange(reply.call.pictures, cached)
        return reply

    async def _read_in(self, lane: _Lane, task: reading.Task, body: Body, claim: Claim) -> Reply | bytes:
        reader, is_reusable = self._idle_reader(lane), False
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                outcome, size = await reader.ask(task, body)
                if size > _SMALL_REPLY_BYTES:  # It is paid for before it is taken. A refusal costs the reader.
                    self._accept(outcome, claim)
                packed = await (reader.receive_in_a_file if size > _SLICE_BYTES else reader.receive)(size)
            is_reusable = not (outcome.is_last or self._is_closed)
        except TimeoutError:
            raise _ReaderDiedError(None) from None
        finally:
            if is_reusable:
                reader.idle_since = time.monotonic()
                lane.idle.append(reader)
            else:
                reader.kill()
        self._accept(outcome, claim)
        if size > _SLICE_BYTES:
            return await asyncio.to_thread(reading.unpack, self._context, packed)
        return reading.unpack(self._context, packed)

    def _accept(self, outcome: reading.Outcome, claim: Claim) -> None:
        """Raises if the body was refused, has pictures, or cannot be paid for. Doing it again changes nothing."""
        for notice in outcome.notices:
            self._say_once(notice)
        self._grammar_problems |= outcome.grammar_problems
        while len(self._grammar_problems) > _MOST_GRAMMARS_KNOWN:
            oldest = next(iter(self._grammar_problems))
            del self._grammar_problems[oldest]
        if outcome.traceback:
            logger.error("A request failed in the server.\n%s", outcome.traceback)
        if outcome.error:
            raise outcome.error
        if outcome.urls is not None:
            raise HasPicturesError(outcome.urls)
        assert outcome.price
        claim.pay(outcome.price)

    def _idle_reader(self, lane: _Lane) -> _Reader:
        fork_server = self._living_fork_server()
        while lane.idle:
            reader = lane.idle.pop()
            if reader.fork_server is fork_server and not reader.has_ended:
                return reader
            reader.kill()
        return _Reader(fork_server, lane.limits)

    @cached_property
    def _stored_context(self) -> BinaryIO:
        """Kept for any later fork server, since storing a tokenizer holds the GIL."""
        file = scratch_file("context")
        weakref.finalize(self, file.close)
        pickle.dump(self._context, file)
        file.flush()
        return file

    def _living_fork_server(self) -> _ForkServer:
        if self._is_closed:
            raise EngineUnavailableError("The engine was shut down.")
        if self._fork_server and self._fork_server.process.poll() is not None:
            logger.warning(
                "The process that starts readers ended with status %d.", self._fork_server.process.returncode
            )
            self._fork_server.close()
            self._fork_server = None
        self._fork_server = self._fork_server or _ForkServer(self._stored_context.fileno())
        return self._fork_server


def _raise_if_over_a_limit(status: int | None, limits: Limits, things: str) -> None:
    if status == -signal.SIGPROF:
        cost = f"{limits.cpu_seconds:.0f} s of processor time"
    elif status == -signal.SIGABRT:
        cost = f"{limits.memory_bytes // MIB:,} MiB of memory"
    else:
        return
    problem = f"Reading this body takes more than the limit of {cost}. Send less text, or fewer {things}, at a time."
    raise ApiError(400, problem, code="call_too_large")
