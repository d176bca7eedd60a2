"""The front's part in structured output: it refuses any grammar that the core could not start on."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from queue import LifoQueue
from typing import Any

import msgspec

from jaxserve.engine.admission import grammar_worker
from jaxserve.engine.cores.process import import_path
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, brief
from jaxserve.protocol.framing import frame, receive
from jaxserve.protocol.messages import Vocabulary
from jaxserve.sampling_params import MAX_GRAMMAR_LENGTH
from jaxserve.text.formats.schemas import property_schema
from jaxserve.text.grammars.compiler import SPECIAL_MARK
from jaxserve.text.grammars.constraints import json_rule, refusal
from jaxserve.text.grammars.json_schemas import Schema, enforceable
from jaxserve.text.tokenizer import well_formed

_LONGEST_LARK = 2 * MAX_GRAMMAR_LENGTH
"""A constraint grows when it is written as Lark, and again in a frame."""
_WORKERS = 2
_MOST_FIELDS_TRIED = 256
_PATIENCE_SECONDS = 60


class UnusableSchemaError(InvalidRequestError):
    """A JSON Schema within a grammar does not compile."""


def vocabulary_of(spellings: list[bytes], vocab_size: int, eos_ids: frozenset[int]) -> Vocabulary:
    """A model's vocabulary may be longer or shorter than its tokenizer's."""
    tokens = (spellings + [b""] * (vocab_size - len(spellings)))[:vocab_size]
    tokens = [spelling or SPECIAL_MARK + b"<[%d]>" % token for token, spelling in enumerate(tokens)]
    return Vocabulary(spellings=tokens, eos_ids=eos_ids)


class GrammarChecker:
    """Safe to use from many threads. A worker starts when it is first needed, and is replaced if it dies."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._workers = [_Worker(vocabulary) for _ in range(_WORKERS)]
        self._free: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._free.put(worker)
        self.problem_with: Callable[[str], str] = lru_cache(64)(self._ask_a_worker)
        """Empty for a grammar that compiles. A process that can afford to die may put its own trial here."""

    def __reduce__(self) -> tuple[Any, ...]:
        return GrammarChecker, (self.vocabulary,)

    def check(self, lark: str) -> None:
        if len(lark) > _LONGEST_LARK:
            raise refusal(f"This grammar comes to {len(lark):,} characters, and the limit is {_LONGEST_LARK:,}.")
        if problem := "it holds a lone surrogate" if well_formed(lark) != lark else self.problem_with(lark):
            kind = UnusableSchemaError if "JSON schema" in problem else InvalidRequestError
            raise kind(f"This constraint on the output cannot be enforced: {problem}", "structured_outputs")

    def check_schema(self, schema: Schema, *, is_strict: bool) -> None:
        schema = enforceable(schema, is_strict=is_strict)
        try:
            self.check(f"start: {json_rule(schema)}\n")
        except UnusableSchemaError as error:
            properties = schema.get("properties")
            for name in list(properties)[:_MOST_FIELDS_TRIED] if isinstance(properties, dict) else ():
                alone = property_schema(schema, name)
                if isinstance(alone, dict) and (problem := self.problem_with(f"start: {json_rule(alone)}\n")):
                    raise refusal(f"The field {brief(name)} cannot be enforced: {problem}") from error
            raise

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _ask_a_worker(self, lark: str) -> str:
        worker = self._free.get()
        try:
            return worker.problem_with(lark)
        finally:
            self._free.put(worker)


class _Worker:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._pid = vocabulary, os.getpid()
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def problem_with(self, lark: str) -> str:
        if os.getpid() != self._pid:
            raise EngineUnavailableError("An engine cannot be used from a forked process.")
        for _ in range(2):  # A death that is not the grammar's doing, such as a kill from outside, gets another try.
            try:
                if not self._process:
                    self._start()
                self._channel.sendall(frame(lark.encode()))
                return receive(self._channel).decode()
            except (EOFError, OSError) as error:
                status = self._bury()
                if status and status in grammar_worker.DEATHS and isinstance(error, EOFError):
                    return grammar_worker.DEATHS[status]
                cause = f"{error!r}, status {status}"
            except BaseException:  # After Ctrl-C, its answer would be taken for that of the next grammar.
                self._bury()
                raise
        raise EngineUnavailableError(f"The process that checks grammars does not work ({cause}).")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._bury()

    def _start(self) -> None:
        with self._lock:
            if self._is_closed:
                raise EngineUnavailableError("The engine was shut down.")
            self._channel, theirs = socket.socketpair()
            self._channel.settimeout(_PATIENCE_SECONDS)
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", grammar_worker.__name__],
                    stdin=theirs.fileno(),
                    env=os.environ | {"PYTHONPATH": import_path()},
                    start_new_session=True,  # Ctrl-C in a terminal is for the front alone.
                )
        self._channel.sendall(frame(msgspec.msgpack.encode(self._vocabulary)))

    def _bury(self) -> int | None:
        """End the process, if there is one, and return its exit status."""
        with self._lock:
            process, self._process = self._process, None
            if not process:
                return None
            process.kill()
            status = process.wait()
            self._channel.close()
            return status
