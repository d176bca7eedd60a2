"""Wraps every route: sends the call's id back, checks its key or origin, and turns any exception into an error."""

import hashlib
import hmac
from collections.abc import Awaitable
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.api.errors import ApiError, is_anthropic
from jaxserve.api.http import request_id
from jaxserve.api.http.call_record import CallRecord
from jaxserve.api.http.origins import OriginCheck

_OPEN_PATHS = {"/", "/health", "/ping"}
tenant: ContextVar[str] = ContextVar("tenant", default="")
"""A digest of the API key of the call being served."""


def error_response(scope: Scope, error: Exception) -> Response:
    api_error = ApiError.of(error)
    CallRecord.of(scope).fail(api_error)
    return api_error.response(scope["path"])


class Guard:
    """Plain ASGI middleware, since Starlette's BaseHTTPMiddleware hides a client's disconnect."""

    def __init__(self, app: ASGIApp, api_keys: list[str], check_origin: OriginCheck, sends_request_id: bool) -> None:
        self._app, self._check_origin, self._sends_request_id = app, check_origin, sends_request_id
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started, path, call_id = False, scope["path"], request_id.current().encode()

        def tracking_send(message: Message) -> Awaitable[None]:
            nonlocal has_started
            if not has_started and self._sends_request_id:
                names = [b"x-request-id", b"request-id"] if is_anthropic(path) else [b"x-request-id"]
                message = {**message, "headers": [*message["headers"], *((name, call_id) for name in names)]}
            has_started = True
            return send(message)

        try:
            if path not in _OPEN_PATHS:
                if self._digests:
                    digest = self._check_key(scope)
                    tenant.set(digest.hex())
                    CallRecord.of(scope).key_number = self._digests.index(digest) + 1
                else:
                    self._check_origin(scope["method"], Headers(scope=scope))
            await self._app(scope, receive, tracking_send)
        except Exception as error:
            if has_started:
                raise
            await error_response(scope, error)(scope, receive, tracking_send)

    def _check_key(self, scope: Scope) -> bytes:
        """Returns the digest of the key."""
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        # Digests are all one length, so the time taken tells nothing of a key, not even its size.
        offered = [hashlib.sha256(key.strip()).digest() for key in keys if key.strip()]
        matches = [digest for one in offered for digest in self._digests if hmac.compare_digest(one, digest)]
        if not matches:
            problem = "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise ApiError(401, problem, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return matches[0]
