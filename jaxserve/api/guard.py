"""The outermost layer: checks the API key, and turns any exception into an error response."""

import hashlib
import hmac
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.api.errors import ApiError

_OPEN = {("GET", "/"), ("GET", "/health")}


class Guard:
    """Plain ASGI middleware, since Starlette's BaseHTTPMiddleware hides a client's disconnect."""

    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        def tracking_send(message: Message) -> Awaitable[None]:
            nonlocal has_started
            has_started = True
            return send(message)

        try:
            if self._digests and (scope["method"], scope["path"]) not in _OPEN and not self._has_key(scope):
                problem = "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY'."
                raise ApiError(401, problem, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
            await self._app(scope, receive, tracking_send)
        except Exception as error:
            if has_started:
                raise
            await ApiError.of(error).response()(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests are all one length, so the time taken tells nothing of a key, not even its size.
        offered = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return scheme.lower() == b"bearer" and any(matches)
