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
from concurrent.futures import ThreadPoolExecutor

import msgspec

from jaxserve.protocol.framing import frame, receive
from jaxserve.protocol.messages import Vocabulary
from jaxserve.text.grammars.compiler import GrammarCompiler, GrammarError

CPU_SECONDS = 2
MEMORY_BYTES = 2 << 30
_STACK_BYTES = 3 << 19
"""Less than any thread of the core has, so that what compiles here compiles there."""
_TOO_DEEP = "it has too long a chain of rules, references or optional properties"
DEATHS: dict[int, str] = {
    -signal.SIGPROF: f"compiling it takes more than {CPU_SECONDS} seconds",
    -signal.SIGABRT: "compiling it takes too much memory",
    -signal.SIGSEGV: _TOO_DEEP,
    -signal.SIGBUS: _TOO_DEEP,
}
"""By exit status."""


def try_out(compiler: GrammarCompiler, lark: str) -> str:
    """The grammar's problem, or nothing. It may end this process instead."""
    threading.stack_size(_STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(compiler.compile, lark).result()
    except GrammarError as error:
        return str(error)
    return ""


def try_out_in_time(compiler: GrammarCompiler, lark: str) -> str:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Nothing handles its signal, so that ends the process.
    problem = try_out(compiler, lark)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return problem


def _serve(channel: socket.socket) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        vocabulary = msgspec.msgpack.decode(receive(channel), type=Vocabulary)
        compiler = GrammarCompiler(vocabulary.spellings, vocabulary.eos_ids)
        while True:
            problem = try_out_in_time(compiler, receive(channel).decode())
            channel.sendall(frame(problem.encode()))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or this system has none.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    _serve(socket.socket(fileno=0))
