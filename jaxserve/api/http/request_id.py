"""The id of the HTTP call being served, which ties a client's logs to the reply, the server's log and the spans."""

import re
import uuid
from contextvars import ContextVar

from starlette.types import Scope

_USABLE = re.compile(rb"[!-~]{1,256}")
_current: ContextVar[str] = ContextVar("request_id")


def assign(scope: Scope) -> str:
    """Take the client's X-Request-Id if it is fit for a header and a log line, and otherwise make one up."""
    given = dict(scope["headers"]).get(b"x-request-id", b"")
    _current.set(given.decode() if _USABLE.fullmatch(given) else uuid.uuid4().hex)
    return _current.get()


def current() -> str:
    return _current.get(None) or uuid.uuid4().hex
