"""The servers of a sweep: those that are running, and those that are started for their turn."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

import psutil

from jaxserve.bench.client import Address, wait_until_ready
from jaxserve.errors import StartupError

_PORT = "{port}"
_START_SECONDS = 3600  # It may have a model to download.
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Server:
    """Either a `url` at which it is running, or a `command` that starts it on the port written as {port}."""

    name: str
    _: KW_ONLY
    url: str | None = field(default=None, repr=False)
    command: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)
    model: str | None = None
    """The name to ask for. Default: the first that it lists."""
    engine: tuple[str, Sequence[str]] | None = field(default=None, repr=False)
    """The model and flags of a jaxserve that is started here."""

    def __post_init__(self) -> None:
        if (self.url is None) == (self.command is None):
            raise StartupError(f"{self.name} needs either a url or a command.")
        if self.command is not None and _PORT not in self.command:
            raise StartupError(f"The command of {self.name} must say where its port goes, as in --port {_PORT}.")

    @classmethod
    def jaxserve(cls, model: str, flags: Sequence[str] = (), *, name: str = "jaxserve") -> Self:
        command = shlex.join([sys.executable, "-m", "jaxserve", "serve", model, *flags, "--port", _PORT])
        return cls(name, command=command, engine=(model, flags))

    @contextlib.asynccontextmanager
    async def up(self) -> AsyncIterator[Address]:
        """A server that this starts has let go of the device by the time that it ends."""
        if self.command is None:
            yield Address(self.url or "", self.key)
            return
        port = _free_port()
        address = Address(f"http://127.0.0.1:{port}", self.key)
        with tempfile.TemporaryFile() as log:
            process = self._start(self.command.replace(_PORT, str(port)), log.fileno())

            def check() -> None:
                if process.poll() is not None:
                    log.seek(0)
                    ending = address.hide(log.read().decode(errors="replace"))[-2000:]
                    raise StartupError(f"It ended with status {process.returncode} before it was ready:\n{ending}")

            try:
                await wait_until_ready(address, _START_SECONDS, check=check)
                yield address
            finally:
                _stop(process)

    def _start(self, command: str, log: int) -> subprocess.Popen[bytes]:
        unwanted = () if self.key else ("JAXSERVE_API_KEY", "VLLM_API_KEY")  # They would make it ask for a key.
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        return subprocess.Popen(command, shell=True, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def check_servers(servers: Sequence[Server]) -> None:
    if not servers or len({server.name for server in servers}) < len(servers):
        raise StartupError("List at least one server, and give each a name of its own.")
    local = [server.name for server in servers if server.url is not None and Address(server.url).is_local]
    started = [server.name for server in servers if server.command]
    if local and started:
        raise StartupError(
            f"{local[0]} is running on this machine, and may hold the device that {started[0]} would be started on. "
            f"Stop {local[0]} and give its command, so that they take turns. "
            f"Or start {started[0]} yourself on a device of its own, and give its url."
        )


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Its children too, since they are usually the ones that hold the device."""
    if process.poll() is not None:
        return
    parent = psutil.Process(process.pid)
    family = [parent, *parent.children(recursive=True)]
    for end in psutil.Process.terminate, psutil.Process.kill:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(member)
        deadline = time.monotonic() + _STOP_SECONDS
        while (family := list(filter(_is_alive, family))) and time.monotonic() < deadline:
            time.sleep(0.02)
    process.wait()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
