"""Host 0's view of the others: it admits them, hears from them, and ends this process when one of them fails."""

import contextlib
import json
import logging
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec import structs

from jaxserve.config import EngineArgs
from jaxserve.config.engine import MAY_GIVE_WAY
from jaxserve.config.vllm import as_flag
from jaxserve.errors import StartupError
from jaxserve.files.heartbeat import beating
from jaxserve.protocol.channel import Channel, ChannelError
from jaxserve.protocol.host_identity import OF_THE_MODEL, differences, identify
from jaxserve.protocol.host_messages import (
    BEAT_SECONDS,
    EXIT_CAUSES,
    Beat,
    Ended,
    FromAgent,
    Join,
    Rejected,
    ToAgent,
    Welcome,
)
from jaxserve.protocol.messages import Alive, Cause, CheckingKernel, Fault, Ready, Refused, Start, StepFinished, ToFront
from jaxserve.protocol.secret import read_secret

logger = logging.getLogger(__name__)

type Exit = Callable[[int, str], NoReturn]
"""Ends the process with a status, and leaves the details for the front."""

_SILENCE_SECONDS = 5.0
_REJOIN_SECONDS, _REMINDER_SECONDS = 100.0, 30.0
_MOST_HANDSHAKES = 64
_STATUSES = {cause: status for status, cause in EXIT_CAUSES.items()}
_KERNELS = "attention_backend", "matmul_backend", "cpu_kernels", "enforce_eager"
_PINNED = (
    *_KERNELS,
    "load_format",
    "num_gpu_blocks_override",
    "kv_cache_memory_bytes",
    "max_model_len",
    "max_num_seqs",
)
"""The front sets these to what the first group chose, or to what a reload needs."""


@dataclass
class _Host:
    channel: Channel[FromAgent, ToAgent]
    heard_at: float = field(default_factory=time.monotonic)
    is_ready: bool = False
    replies: deque[StepFinished] = field(default_factory=deque)


class Group:
    """Each host has a thread that reads from it."""

    def __init__(self, start: Start, send: Callable[[ToFront], None], exit: Exit) -> None:
        self._start, self._args, self._send, self._exit = start, EngineArgs(**start.args), send, exit
        if self._args.node_rank:
            raise StartupError(f"Host {self._args.node_rank} takes no requests. Start it with `jaxserve serve`.")
        self._secret = read_secret()
        with beating(partial(send, Alive())):
            self._identity = identify(self._args, start.files, start.stores)
        files, named = start.files, str(Path(self._args.model).expanduser().resolve())
        self._checkpoint = None if start.is_first or files.repository or files.folder == named else files.folder
        # A loss has to be noticed before the front's watchdog takes it for a step that hangs.
        self._silence = min(max((self._args.step_timeout or math.inf) / 2, 1), _SILENCE_SECONDS)
        self._changed = threading.Condition()
        self._hosts: dict[int, _Host] = {}
        self._is_formed = self._is_serving = False
        self._checking: dict[int, CheckingKernel] = {}
        self._failures: list[tuple[int, str]] = []

    def form(self) -> Start:
        """Wait for every host, and have it start. What this one is to start with names jax.distributed's address."""
        handshakes, began, reminders = threading.Semaphore(_MOST_HANDSHAKES), time.monotonic(), 0
        with self._listen() as listener:
            while missing := self._close_ranks():
                waited, names = time.monotonic() - began, f"host {', '.join(map(str, missing))}"
                if waited > _REJOIN_SECONDS and not self._start.is_first:
                    raise StartupError(f"The group still lacks {names} after {_REJOIN_SECONDS:g} s.")
                if waited >= reminders * _REMINDER_SECONDS:
                    logger.info("Waiting for %s at %s:%d.", names, self._args.master_addr, self._args.master_port)
                    reminders += 1
                self.report(Alive())
                if handshakes.acquire(timeout=BEAT_SECONDS):
                    try:
                        connection, peer = listener.accept()
                    except OSError:
                        handshakes.release()
                        continue
                    threading.Thread(target=self._attend, args=(connection, peer[0], handshakes), daemon=True).start()
        address = self._hosts[1].channel.own_address
        with socket.create_server((address, 0), family=_family(address)) as probe:
            options = self._start.args | {"master_addr": address, "master_port": probe.getsockname()[1]}
        self.send(start := structs.replace(self._start, args=options))
        return start

    def report(self, message: ToFront, rank: int = 0) -> None:
        """Any host's progress is the group's, and the group is checking a kernel for as long as any host is."""
        with self._changed:
            self._checking.pop(rank, None)
            if isinstance(message, CheckingKernel):
                self._checking[rank] = message
            if not (self._is_serving or self._failures):
                self._send(next(iter(self._checking.values()), message))

    def wait_until_ready(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: all(host.is_ready for host in self._hosts.values()))
            self._is_serving = True

    def send(self, message: ToAgent) -> None:
        for host in self._hosts.values():
            host.channel.send(message)

    def replies(self, number: int) -> dict[int, StepFinished]:
        """What each host made of the call with this number. Replies to earlier calls are dropped."""

        def have_come() -> bool:
            for host in self._hosts.values():
                while host.replies and host.replies[0].ids[0] < number:
                    host.replies.popleft()
            return all(host.replies for host in self._hosts.values())

        with self._changed:
            self._changed.wait_for(have_come)
            return {rank: host.replies.popleft() for rank, host in self._hosts.items()}

    def fail(self, cause: Cause, details: str, rank: int = 0) -> NoReturn:
        """A host that dies breaks the others' collectives, so all are heard out before the cause is settled."""
        with self._changed:
            self._failures.append((_STATUSES[cause], details))
            if rank:
                self._hosts[rank].heard_at = math.inf
            since = time.monotonic() + 2 * BEAT_SECONDS
            self._changed.notify_all()
            if cause is not Cause.HOST_LOST:
                self._changed.wait_for(lambda: all(host.heard_at > since for host in self._hosts.values()))
            self._exit(*min(self._failures))

    def _refuse(self, reason: str) -> NoReturn:
        with self._changed:
            self._send(Refused(reason=reason))
            self._exit(0, "")

    def _listen(self) -> socket.socket:
        address, port = self._args.master_addr, self._args.master_port
        try:
            listener = socket.create_server((address, port), family=_family(address))
        except OSError as error:
            raise StartupError(
                f"Cannot listen for the other hosts on {address}:{port}: {error.strerror}. "
                "Pass an address of this host as --master-addr, or another --master-port."
            ) from error
        listener.settimeout(BEAT_SECONDS / 4)
        return listener

    def _close_ranks(self) -> list[int]:
        """Returns the hosts that are missing. Once there are none, a host that leaves is a loss."""
        with self._changed:
            missing = [rank for rank in range(1, self._args.nnodes) if rank not in self._hosts]
            self._is_formed = not missing
            return missing

    def _attend(self, connection: socket.socket, peer: str, handshakes: threading.Semaphore) -> None:
        try:
            channel: Channel[FromAgent, ToAgent] = Channel(connection, self._secret, FromAgent, is_first_host=True)
        except ChannelError as error:
            logger.warning("A connection from %s is refused: %s.", peer, error)
            return
        finally:
            handshakes.release()
        with contextlib.closing(channel), contextlib.suppress(ChannelError):
            load_format = None if self._start.is_first else self._args.load_format
            channel.send(Welcome(checkpoint=self._checkpoint, load_format=load_format, identity=self._identity))
            channel.bear_silence(_REJOIN_SECONDS)  # It now reads its model.
            if not isinstance(join := channel.receive(), Join):
                return
            if not (rejection := self._admit(join, channel)):
                self._hear(join.rank)
                return
            logger.warning("A connection from %s is refused. %s", peer, rejection.reason)
            channel.send(rejection)
            while True:  # Closing first could discard the reason on its way.
                channel.receive()

    def _admit(self, join: Join, channel: Channel[FromAgent, ToAgent]) -> Rejected | None:
        may_give_way = [json.dumps(value) for value in MAY_GIVE_WAY]
        fallen_back = [name for name in _KERNELS if join.identity.get(as_flag(name)) in may_give_way]
        fallen_back = [name for name in fallen_back if getattr(self._args, name) in ("xla", "pallas-mma", True)]
        settled = [as_flag(name) for name in (fallen_back if self._start.is_first else _PINNED)]
        if found := differences(self._identity, join.identity, join.rank, apart_from=settled):
            # A host whose files lag behind a reload stays, since the front may go back to the weights that it had.
            is_final = self._start.is_first or bool(
                differences(self._identity, join.identity, join.rank, apart_from=[*settled, *OF_THE_MODEL])
            )
            if self._checkpoint and not is_final:
                self._refuse(f"Host {join.rank} lacks the checkpoint, which must be in the same folder on every host.")
            return Rejected(reason=f"Host {join.rank} differs from host 0: {found}.", is_final=is_final)
        with self._changed:
            if join.rank in self._hosts:
                return Rejected(reason=f"Another host already has --node-rank {join.rank}.", is_final=False)
            self._hosts[join.rank] = _Host(channel)
        channel.bear_silence(self._silence)
        return None

    def _hear(self, rank: int) -> None:
        cause, details = self._read_until_it_fails(rank)
        with self._changed:
            if self._is_formed:
                self.fail(cause, details, rank)
            del self._hosts[rank]
        logger.warning("%s", details)

    def _read_until_it_fails(self, rank: int) -> tuple[Cause, str]:
        host = self._hosts[rank]
        while True:
            try:
                message = host.channel.receive()
            except ChannelError as error:
                return Cause.HOST_LOST, f"Host {rank} was lost: {error}."
            if isinstance(message, Beat):
                host.channel.send(message)
            with self._changed:
                match message:
                    case Alive() | CheckingKernel():
                        self.report(message, rank)
                    case Ready():
                        host.is_ready = True
                    case StepFinished():
                        host.replies.append(message)
                    case Refused():
                        self._refuse(f"Host {rank} cannot start. {message.reason}")
                    case Fault():
                        return message.cause, _on_host(rank, message.traceback)
                    case Ended():
                        cause = message.cause if message.cause in _STATUSES else Cause.HOST_LOST
                        return cause, _on_host(rank, message.details)
                host.heard_at = time.monotonic()
                self._changed.notify_all()


def _on_host(rank: int, details: str) -> str:
    """The last line is the incident's summary."""
    earlier, _, last = details.strip().rpartition("\n")
    return f"{earlier}\nOn host {rank}: {last}".strip()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
