"""The process that readers are forked from. It has loaded the tokenizer, so a new reader takes milliseconds.

The front asks for one by sending its limits and two sockets. The reader gets the first. The second stays here: when
the front closes it the reader is killed, and when the reader ends its exit status is written to it.
"""

import contextlib
import gc
import os
import pickle
import resource
import selectors
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from jaxserve.api.context import Context
from jaxserve.api.intake.reader_process import Limits, Reader
from jaxserve.protocol.framing import HEADER_BYTES, receive_exactly, size_in
from jaxserve.text.grammars.compiler import GrammarCompiler

_NICENESS = 15


class _ForkServer:
    def __init__(self, orders: socket.socket, context: Context) -> None:
        self._orders, self._context = orders, context
        self._compiler = None
        if grammars := context.admission.grammars:
            self._compiler = GrammarCompiler(grammars.vocabulary.spellings, grammars.vocabulary.eos_ids)
        if context.dialect:
            context.dialect.warm_up()
        if context.admission.pooling.template:
            context.admission.pooling.template.warm_up()
        self._lifelines: dict[int, socket.socket] = {}
        """By the reader's process id."""
        self._selector = selectors.PollSelector()
        self._deaths, self._announcer = socket.socketpair()

    def serve(self) -> None:
        """Until the front is gone."""
        # Linux may share the processors among sessions first. Readers that give way to the core stay in this one.
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
        self._announcer.setblocking(False)
        signal.set_wakeup_fd(self._announcer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector.register(self._orders, selectors.EVENT_READ)
        self._selector.register(self._deaths, selectors.EVENT_READ)
        gc.freeze()  # A collection in a reader would copy every page that holds an object.
        while True:
            key, _ = self._selector.select()[0]
            if key.fileobj is self._deaths:
                self._deaths.recv(4096)
                self._report_deaths()
            elif key.fileobj is not self._orders:
                self._selector.unregister(key.fileobj)
                _kill(key.data)
            elif not self._take_order():
                break
        for reader in self._lifelines:
            _kill(reader)

    def _take_order(self) -> bool:
        header, descriptors, _, _ = socket.recv_fds(self._orders, HEADER_BYTES, 2)
        if not header:
            return False
        limits = pickle.loads(receive_exactly(self._orders, size_in(header)))
        channel, lifeline = (socket.socket(fileno=descriptor) for descriptor in descriptors)
        with channel:
            reader = os.fork()
            if not reader:
                lifeline.close()
                self._become_reader(channel, limits)
        self._lifelines[reader] = lifeline
        self._selector.register(lifeline, selectors.EVENT_READ, reader)
        return True

    def _become_reader(self, channel: socket.socket, limits: Limits) -> NoReturn:
        try:
            if limits.gives_way:
                os.setpgid(0, 0)
                os.nice(_NICENESS)
            else:
                os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in self._orders, self._deaths, self._announcer, *self._lifelines.values():
                inherited.close()
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust announces each death by a limit.
            Reader(self._context, self._compiler, limits).serve(channel)
        except MemoryError:
            os.abort()
        finally:
            os._exit(1)

    def _report_deaths(self) -> None:
        for reader in list(self._lifelines):
            has_ended, status = os.waitpid(reader, os.WNOHANG)
            if has_ended:
                with self._lifelines.pop(reader) as lifeline:
                    with contextlib.suppress(KeyError):
                        self._selector.unregister(lifeline)
                    with contextlib.suppress(OSError):
                        lifeline.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def _kill(reader: int) -> None:
    """With its children, which are in its process group."""
    os.kill(reader, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(reader, signal.SIGKILL)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(int(sys.argv[2]), "rb") as stored:
        stored.seek(0)
        copy = pickle.load(stored)
    with contextlib.suppress(ConnectionError):
        _ForkServer(socket.socket(fileno=int(sys.argv[1])), copy).serve()
    os._exit(0)
