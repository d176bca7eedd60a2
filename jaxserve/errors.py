"""What can go wrong, by who has to act on it."""

import difflib
import errno
import os
import reprlib
from collections.abc import Iterable
from typing import Any


class InvalidRequestError(ValueError):
    """The caller must change the request. `param` names the field."""

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    @classmethod
    def expected(cls, param: str, what: str, value: Any) -> "InvalidRequestError":
        return cls(f"{param} must be {what}, and is {brief(value)}.", param)


class RequestFailedError(RuntimeError):
    """A fault was traced to this request. Other requests carry on, and sending it again will not help."""


class EngineUnavailableError(RuntimeError):
    """No core can run, or the engine was shut down. The request was not at fault."""


class StartupError(ValueError):
    """The model, the options or the machine must change before the engine can start."""


def brief(value: Any) -> str:
    """Quote somebody's value for a message or a log line: short, escaped and on one line."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "an enormous number"
    return reprlib.Repr(maxstring=80, maxother=80).repr(value)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to add to a message, with a space before it, or nothing if no known word is close."""
    by_plain = {name.lstrip("-").lower(): name for name in known}
    close = difflib.get_close_matches(word.lstrip("-").lower()[:200], by_plain, n=1, cutoff=0.75)
    return f" Did you mean {by_plain[close[0]]}?" if close else ""


def is_disk_full(error: BaseException) -> bool:
    """Libraries that are not written in Python give the cause only in words."""
    codes = errno.ENOSPC, errno.EDQUOT
    return getattr(error, "errno", None) in codes or any(os.strerror(code) in str(error) for code in codes)
