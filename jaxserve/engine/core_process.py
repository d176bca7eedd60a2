"""A core in a child process, over a socket pair that no other process can connect to."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from jaxserve.engine.placement import Placement
from jaxserve.hosts.protocol import EXIT_CAUSES
from jaxserve.messages import ToCore, ToFront, frame, read_message

CORE_MODULE_VARIABLE = "JAXSERVE_CORE_MODULE"
"""Names the module to run instead of jaxserve.runtime. The chaos run and the benchmarks bring their own."""

_RELEASE_SECONDS = 60
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class CoreProcess:
    """Make it on the engine's thread: on Linux, the child is killed when the thread that started it ends."""

    def __init__(self, placement: Placement | None = None) -> None:
        placement = placement or Placement()
        self._socket, theirs = socket.socketpair()
        self._crash_log = tempfile.TemporaryFile()  # noqa: SIM115
        self._decoder = msgspec.msgpack.Decoder(ToFront)
        self._writer: asyncio.StreamWriter | None = None
        self._outbox: list[bytes] = []
        self._condemned_for: str | None = None
        self._oom_kills = _count_oom_kills()
        descriptors = theirs.fileno(), self._crash_log.fileno()
        module = os.environ.get(CORE_MODULE_VARIABLE, "jaxserve.runtime")
        with theirs, placement.pinned():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors), str(os.getpid())],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env=os.environ | placement.environment | {"PYTHONPATH": import_path()},
                start_new_session=True,  # Ctrl-C in a terminal is for the front alone.
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
        return False

    @property
    def likely_cause(self) -> str:
        """What `bury` will probably find. A dead core can take seconds to give up its devices, and its status."""
        if self._condemned_for:
            return self._condemned_for
        if os.fstat(self._crash_log.fileno()).st_size or (self._process.poll() or -1) > 0:
            return "crash"
        return "out_of_memory" if _count_oom_kills() > self._oom_kills else "killed"

    async def connect(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        self._oom_kills = _count_oom_kills()
        self._reader, self._writer = await asyncio.open_connection(sock=self._socket)

    def send(self, message: ToCore) -> None:
        """Messages sent together arrive together, so that a replay or a burst is planned as a whole."""
        self._outbox.append(frame(message))
        if len(self._outbox) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    async def receive(self) -> ToFront | None:
        """The next message, or None once the core is dead or condemned."""
        return await read_message(self._reader, self._decoder)

    def condemn(self, cause: str) -> None:
        """End the wait in `receive`, even if the process is stuck where no signal reaches it."""
        self._condemned_for = self._condemned_for or cause
        if cause == "hang":
            self._process.send_signal(signal.SIGABRT)  # It writes its threads' stacks to the crash log.
        if self._writer:
            self._writer.transport.abort()

    async def bury(self, *, grace: float = 0.0) -> tuple[str, str]:
        """Kill the process and wait until it, and so its device memory, is gone. Returns the cause and details."""
        await self._wait(grace)
        self._process.kill()
        await self._wait(_RELEASE_SECONDS)
        self._crash_log.seek(0)
        log = self._crash_log.read().decode(errors="replace").partition("\nExtension modules")[0]
        self._crash_log.close()
        (self._writer.transport.abort if self._writer else self._socket.close)()
        status = self._process.returncode
        if self._condemned_for:
            return self._condemned_for, f"{log}\nThe core made no progress, and was killed.".strip()
        if status in EXIT_CAUSES:
            return EXIT_CAUSES[status], log
        if status is None or status >= 0:
            return "crash", f"The core exited with status {status}.\n{log}".strip()
        cause = "killed" if -status in _OUTSIDE_SIGNALS else "crash"
        if -status == signal.SIGKILL and _count_oom_kills() > self._oom_kills:
            cause = "out_of_memory"
        return cause, f"{log}\nThe core died of signal {-status} ({signal.strsignal(-status)}).".strip()

    def _flush(self) -> None:
        frames, self._outbox = self._outbox, []
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(frames))

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.has_exited and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def import_path() -> str:
    """Lets the child find the very packages that this process did, without searching the working directory."""
    package_root = str(Path(__file__).parents[2])
    return os.pathsep.join([*(entry for entry in sys.path[1:] if os.path.isabs(entry)), package_root])


def _count_oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
