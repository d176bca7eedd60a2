"""A child process that tries grammars out for the front, which must not risk it itself.

llguidance's own limits stop most excesses, but a long chain of references overflows its stack, and some grammars
take minutes and gigabytes. Here, either costs only this process. It reads a Vocabulary and then grammars from its
standard input, which is a socket, and answers each grammar with its problem, or with nothing.
"""

import contextlib
import resource
import signal
import socket
import threading

import msgspec

from jaxserve.messages import Vocabulary
from jaxserve.text.grammar_compiler import GrammarCompiler, GrammarError

CPU_SECONDS = 2
MEMORY_BYTES = 2 << 30
_STACK_BYTES = 3 << 19
"""Less than any thread of the core has, so that what compiles here compiles there."""


def send(channel: socket.socket, body: bytes) -> None:
    channel.sendall(len(body).to_bytes(4) + body)


def receive(channel: socket.socket) -> bytes:
    """Raises EOFError once the other process has gone."""

    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (part := channel.recv(size - len(data))):
                raise EOFError
            data += part
        return bytes(data)

    return exactly(int.from_bytes(exactly(4)))


def _serve(channel: socket.socket) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        vocabulary = msgspec.msgpack.decode(receive(channel), type=Vocabulary)
        compiler = GrammarCompiler(vocabulary.spellings, vocabulary.eos_ids)
        while True:
            lark, problem = receive(channel).decode(), ""
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Nothing handles its signal, so that ends the process.
            try:
                compiler.compile(lark)
            except GrammarError as error:
                problem = str(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            send(channel, problem.encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or this system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=[socket.socket(fileno=0)]).start()
