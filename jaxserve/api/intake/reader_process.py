"""A reader: a process that reads bodies one at a time, under limits that the kernel enforces by ending it."""

import contextlib
import hashlib
import logging
import os
import pickle
import resource
import signal
import socket
import sys
from dataclasses import dataclass, replace
from functools import partial
from logging.handlers import BufferingHandler

import psutil

from jaxserve.api.context import MOST_NOTICES, Context
from jaxserve.api.intake import reading
from jaxserve.api.intake.body import MAX_BODY_BYTES
from jaxserve.engine.admission import grammar_worker
from jaxserve.engine.admission.pictures.prompt import Supplies
from jaxserve.protocol.framing import frame, header, receive
from jaxserve.text.grammars.compiler import GrammarCompiler

_MOST_GROWTH = 12 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    body_bytes: int
    cpu_seconds: float
    """For each body."""
    memory_bytes: int
    """Beyond what it starts with."""
    gives_way: bool
    """Whether it gets little processor time while the core wants it."""

    @property
    def is_last_resort(self) -> bool:
        """Otherwise a body that ends this reader is given to one with higher limits."""
        return self.body_bytes == MAX_BODY_BYTES


class Reader:
    def __init__(self, context: Context, compiler: GrammarCompiler | None, limits: Limits) -> None:
        self._context, self._compiler, self._limits = context, compiler, limits
        self._known_problems: dict[bytes, str] = {}
        self._new_problems: dict[bytes, str] = {}
        if context.admission.grammars:
            context.admission.grammars.problem_with = self._problem_with

    def serve(self, channel: socket.socket) -> None:
        """Until the front hangs up. Each task is followed by its body, and each outcome by its packed reply."""
        process = psutil.Process()
        log = BufferingHandler(capacity=sys.maxsize)
        logging.getLogger("jaxserve").addHandler(log)  # The front logs for it, and says each thing once.
        first_size = _size_of(process)
        with contextlib.suppress(ValueError, OSError):  # It is lower already, or this system has none.
            most = first_size + self._limits.memory_bytes
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                task: reading.Task = pickle.loads(receive(channel))
                self._known_problems, self._new_problems = task.grammar_problems, {}
                signal.setitimer(signal.ITIMER_PROF, self._limits.cpu_seconds)
                outcome, packed = self._read(task, channel)
                signal.setitimer(signal.ITIMER_PROF, 0)
                outcome.notices += [record.getMessage() for record in log.buffer[:MOST_NOTICES]]
                log.flush()
                outcome.grammar_problems = self._new_problems
                outcome.is_last = _size_of(process) > first_size + _MOST_GROWTH
                channel.sendall(frame(pickle.dumps(outcome)) + header(len(packed)) + packed)

    def _read(self, task: reading.Task, channel: socket.socket) -> tuple[reading.Outcome, bytes]:
        context, body = self._context, receive(channel)
        if task.urls is not None:
            fetched = {url: bytes(receive(channel)) for url in task.urls}
            context = replace(context, supplies=Supplies(fetched=fetched, cached=task.cached_pictures))
        outcome, packed = reading.read(context, task, body, partial(reading.pack, context))
        return outcome, packed or b""

    def _problem_with(self, lark: str) -> str:
        assert self._compiler
        digest = hashlib.sha256(lark.encode()).digest()
        if digest not in self._known_problems:
            try_out = _try_out_in_a_child if self._limits.is_last_resort else grammar_worker.try_out
            self._known_problems[digest] = self._new_problems[digest] = try_out(self._compiler, lark)
        return self._known_problems[digest]


def _size_of(process: psutil.Process) -> int:
    """What RLIMIT_DATA counts, on a system that tells."""
    memory = process.memory_info()
    return getattr(memory, "data", memory.vms)


def _try_out_in_a_child(compiler: GrammarCompiler, lark: str) -> str:
    """So that the call outlives the grammar: its error names the cause, or its tools get a looser one."""
    ours, theirs = socket.socketpair()
    child = os.fork()
    if not child:
        try:
            theirs.sendall(frame(grammar_worker.try_out_in_time(compiler, lark).encode()))
        finally:
            os._exit(0)
    theirs.close()
    problem = None
    with ours, contextlib.suppress(EOFError):
        problem = receive(ours).decode()
    _, status, usage = os.wait4(child, 0)
    seconds_left = signal.getitimer(signal.ITIMER_PROF)[0] - usage.ru_utime - usage.ru_stime
    signal.setitimer(signal.ITIMER_PROF, max(seconds_left, 0.001))
    if problem is not None:
        return problem
    code = os.waitstatus_to_exitcode(status)
    if code not in grammar_worker.DEATHS:
        raise ChildProcessError(f"The process that tried a grammar out ended with status {code}.")
    return grammar_worker.DEATHS[code]
