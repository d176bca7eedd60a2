"""Runs a part in a process of its own, and turns a crash or a hang into a finding."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import BinaryIO, Self

import msgspec

from jaxserve.bench.gpu_check.cases import Finding
from jaxserve.bench.gpu_check.driver import worker
from jaxserve.bench.gpu_check.driver.messages import TAIL_LETTERS, Began, Ended, Event, Found, Task
from jaxserve.engine.cores.process import import_path

BETWEEN_CASES = Began("between cases", seconds=120)
_RELEASE_SECONDS = 10


def run_part(task: Task, *, deadline: float, log: BinaryIO, on_finding: Callable[[str, Finding], None]) -> bool:
    """Returns whether the part is finished. A case that the deadline cuts short has no finding, and is run again."""
    case = BETWEEN_CASES
    with _Process(task, log) as process:
        while event := process.receive(until=min(deadline, time.monotonic() + case.seconds)):
            match event:
                case Began():
                    case = event
                case Found():
                    case = BETWEEN_CASES
                    on_finding(event.name, event.finding)
                case Ended():
                    return not event.has_more
        has_hung = process.is_connected
        if has_hung and time.monotonic() >= deadline:
            return False
    tail = process.tail.decode(errors="replace")
    problem = f"it was stopped after {case.seconds:g} s"
    if not has_hung:
        last_line = tail.strip().rpartition("\n")[2]
        problem = f"its process ended with {process.ending}. {last_line[:200]}".strip()
    on_finding(case.name, {"problem": problem, "error_tail": tail})
    return case is BETWEEN_CASES  # Another process would fail at the same place.


class _Process:
    def __init__(self, task: Task, log: BinaryIO) -> None:
        self.tail = b""
        self._log = log
        self._unread = b""
        self._events, theirs = os.pipe()
        environment = os.environ | {"PYTHONPATH": import_path(), "PYTHONUNBUFFERED": "1"}
        if task.context.is_rehearsal:
            environment["JAX_PLATFORMS"] = "cpu"
        with tempfile.TemporaryFile() as task_file:
            task_file.write(msgspec.json.encode(task))
            task_file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__, str(theirs)],
                stdin=task_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs],
                env=environment,
                process_group=0,
            )
        os.close(theirs)
        assert self._process.stdout
        self._output = self._process.stdout
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._events, selectors.EVENT_READ)
        self._selector.register(self._output, selectors.EVENT_READ)

    @property
    def is_connected(self) -> bool:
        return self._events in self._selector.get_map()

    @property
    def ending(self) -> str:
        status = self._process.returncode or 0
        return f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"

    def receive(self, *, until: float) -> Event | None:
        """None if the process has gone, or the time has passed."""
        while b"\n" not in self._unread:
            if not self.is_connected or time.monotonic() >= until:
                return None
            self._read(until)
        line, _, self._unread = self._unread.partition(b"\n")
        return msgspec.json.decode(line, type=Event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Its cores die with it. They hold its output open until then, so the next part finds the card free."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self.is_connected else 1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        until = time.monotonic() + _RELEASE_SECONDS
        while self._selector.get_map() and time.monotonic() < until:
            self._read(until)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._selector.close()
        self._output.close()
        os.close(self._events)

    def _read(self, until: float) -> None:
        for key, _ in self._selector.select(until - time.monotonic()):
            data = os.read(key.fd, 1 << 16)
            if not data:
                self._selector.unregister(key.fd)
            elif key.fd == self._events:
                self._unread += data
            else:
                self._log.write(data)
                self.tail = (self.tail + data)[-TAIL_LETTERS:]
