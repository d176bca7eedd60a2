"""A core in a child process."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from jaxserve.engine.cores.link import CoreLink
from jaxserve.engine.cores.oom_kills import OomKills
from jaxserve.engine.cores.placement import Placement
from jaxserve.protocol.host_messages import EXIT_CAUSES
from jaxserve.protocol.messages import Cause, ToFront
from jaxserve.protocol.stores import Stores

CORE_MODULE_VARIABLE = "JAXSERVE_CORE_MODULE"
"""Names the module to run instead of jaxserve.runtime. The chaos run and the benchmarks bring their own."""

_RELEASE_SECONDS = 60
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class CoreProcess(CoreLink):
    """Make it on the engine's thread: on Linux, the child is killed when the thread that started it ends."""

    def __init__(self, placement: Placement | None = None, stores: Stores | None = None) -> None:
        placement = placement or Placement()
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._crash_log = scratch_file("crash-log")
        self._oom_kills = OomKills()
        descriptors = theirs.fileno(), self._crash_log.fileno()
        module = os.environ.get(CORE_MODULE_VARIABLE, "jaxserve.runtime")
        with theirs, placement.pinned():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors), str(os.getpid())],
                pass_fds=descriptors + (stores.descriptors if stores else ()),
                stdin=subprocess.DEVNULL,
                env=os.environ | placement.environment | {"PYTHONPATH": import_path()},
                start_new_session=True,  # Ctrl-C in a terminal is for the front alone.
            )
        self.pid = self._process.pid

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
        return False

    @property
    def likely_cause(self) -> Cause:
        """What `bury` will probably find. A dead core can take seconds to give up its devices, and its status."""
        if self._condemned_for:
            return self._condemned_for
        if os.fstat(self._crash_log.fileno()).st_size or (self._process.poll() or -1) > 0:
            return Cause.CRASH
        return Cause.OUT_OF_MEMORY if self._oom_kills.has_struck else Cause.KILLED

    async def connect(self) -> None:
        self._process.send_signal(signal.SIGCONT)
        self._oom_kills = OomKills()
        await super().connect()

    async def receive(self) -> ToFront | None:
        if message := await super().receive():
            self._oom_kills.core_is_alive()
        return message

    def condemn(self, cause: Cause) -> None:
        if cause is Cause.HANG:
            self._process.send_signal(signal.SIGABRT)  # It writes its threads' stacks to the crash log.
        super().condemn(cause)

    async def bury(self, *, grace: float = 0.0) -> tuple[Cause, str]:
        if self._connecting:
            await asyncio.wait([self._connecting])
        await self._wait(grace)
        self._process.kill()
        await self._wait(_RELEASE_SECONDS)
        self._crash_log.seek(0)
        log = self._crash_log.read().decode(errors="replace").partition("\nExtension modules")[0]
        self._crash_log.close()
        self._hang_up()
        status = self._process.returncode
        if self._condemned_for:
            return self._condemned_for, f"{log}\nThe core made no progress, and was killed.".strip()
        if status in EXIT_CAUSES:
            return EXIT_CAUSES[status], log
        if status is None or status >= 0:
            return Cause.CRASH, f"The core exited with status {status}.\n{log}".strip()
        cause = Cause.KILLED if -status in _OUTSIDE_SIGNALS else Cause.CRASH
        if -status == signal.SIGKILL and self._oom_kills.has_struck:
            cause = Cause.OUT_OF_MEMORY
        return cause, f"{log}\nThe core died of signal {-status} ({signal.strsignal(-status)}).".strip()

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.has_exited and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def scratch_file(name: str) -> BinaryIO:
    """In memory if possible, so that a full disk neither keeps a core from starting nor hides why it died."""
    return open(os.memfd_create(name), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def import_path() -> str:
    """Lets the child find the very packages that this process did, without searching the working directory."""
    package_root = str(Path(__file__).parents[3])
    entries = sys.path if sys.flags.safe_path else sys.path[1:]  # Python puts the script's folder first, unless -P.
    return os.pathsep.join([*(entry for entry in entries if os.path.isabs(entry)), package_root])
