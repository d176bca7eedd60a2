"""Wraps every route: names the call, checks the API key, and turns any exception into an error response."""

import hashlib
import hmac
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.api import request_id
from jaxserve.api.errors import ApiError, is_anthropic

_OPEN_PATHS = {"/", "/health", "/ping"}


class Guard:
    """Plain ASGI middleware, since Starlette's BaseHTTPMiddleware hides a client's disconnect."""

    def __init__(self, app: ASGIApp, api_keys: list[str], sends_request_id: bool = True) -> None:
        self._app, self._sends_request_id = app, sends_request_id
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_started, path, call_id = False, scope["path"], request_id.assign(scope).encode()

        def tracking_send(message: Message) -> Awaitable[None]:
            nonlocal has_started
            if not has_started and self._sends_request_id:
                names = [b"x-request-id", b"request-id"] if is_anthropic(path) else [b"x-request-id"]
                message = {**message, "headers": [*message["headers"], *((name, call_id) for name in names)]}
            has_started = True
            return send(message)

        try:
            if self._digests and path not in _OPEN_PATHS and not self._has_key(scope):
                problem = "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
                raise ApiError(401, problem, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await self._app(scope, receive, tracking_send)
        except Exception as error:
            if has_started:
                raise
            await ApiError.of(error).response(path)(scope, receive, tracking_send)

    def _has_key(self, scope: Scope) -> bool:
        headers = dict(scope["headers"])
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        keys = bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        # Digests are all one length, so the time taken tells nothing of a key, not even its size.
        offered = [hashlib.sha256(key.strip()).digest() for key in keys if key.strip()]
        matches = [hmac.compare_digest(one, digest) for one in offered for digest in self._digests]
        return any(matches)
