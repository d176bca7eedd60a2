"""What can go wrong, by who has to act on it."""

import reprlib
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
