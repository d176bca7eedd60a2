"""Child processes that do risky work for the front: each reads requests from its standard input, which is a socket."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Container
from queue import LifoQueue

from jaxserve.engine.cores.process import import_path
from jaxserve.errors import EngineUnavailableError
from jaxserve.protocol.framing import frame, receive

_PATIENCE_SECONDS = 120


class WorkerDiedError(Exception):
    """The request ended the process."""

    def __init__(self, status: int) -> None:
        self.status = status


class Workers:
    """Safe to use from many threads. A worker starts when it is first needed, and is replaced if it dies."""

    def __init__(
        self, module: str, job: str, deaths: Container[int], *, count: int, greeting: Callable[[], bytes] | None = None
    ) -> None:
        """`deaths` are the exit statuses that a request can cause. `greeting` gives what a new worker reads first."""
        self._job, self._deaths, self._pid = job, deaths, os.getpid()
        self._workers = [_Worker(module, greeting) for _ in range(count)]
        self._free: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._free.put(worker)

    def ask(self, request: bytes) -> bytearray:
        if os.getpid() != self._pid:
            raise EngineUnavailableError("An engine cannot be used from a forked process.")
        worker = self._free.get()
        try:
            return self._ask(worker, request)
        finally:
            self._free.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _ask(self, worker: "_Worker", request: bytes) -> bytearray:
        for _ in range(2):  # A death that is not the request's doing, such as a kill from outside, gets another try.
            try:
                return worker.ask(request)
            except (EOFError, OSError) as error:
                status = worker.bury()
                if status and status in self._deaths and isinstance(error, EOFError):
                    raise WorkerDiedError(status) from None
                cause = f"{error!r}, status {status}"
            except BaseException:  # After Ctrl-C, its answer would be taken for that of the next request.
                worker.bury()
                raise
        raise EngineUnavailableError(f"The process that {self._job} does not work ({cause}).")


class _Worker:
    def __init__(self, module: str, greeting: Callable[[], bytes] | None) -> None:
        self._module, self._greeting = module, greeting
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def ask(self, request: bytes) -> bytearray:
        if not self._process:
            self._start()
        self._channel.sendall(frame(request))
        return receive(self._channel)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self.bury()

    def bury(self) -> int | None:
        """End the process, if there is one, and return its exit status."""
        with self._lock:
            process, self._process = self._process, None
            if not process:
                return None
            process.kill()
            status = process.wait()
            self._channel.close()
            return status

    def _start(self) -> None:
        with self._lock:
            if self._is_closed:
                raise EngineUnavailableError("The engine was shut down.")
            self._channel, theirs = socket.socketpair()
            self._channel.settimeout(_PATIENCE_SECONDS)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module],
                    stdin=theirs.fileno(),
                    env=os.environ | {"PYTHONPATH": import_path(), "OPENBLAS_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C in a terminal is for the front alone.
                )
        if self._greeting:
            self._channel.sendall(frame(self._greeting()))
