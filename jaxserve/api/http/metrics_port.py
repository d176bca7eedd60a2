"""A second port, which asks for no key, and so serves /metrics and nothing else."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxserve.api.errors import ApiError
from jaxserve.api.http.call_record import CallRecord
from jaxserve.api.http.origins import OriginCheck


class MetricsPort:
    """Middleware, outside CORS and the key. The socket says which port a call came to, and no header can."""

    def __init__(self, app: ASGIApp, address: tuple[str, int], metrics: Callable[[], Response]) -> None:
        host, self._port = address
        self._app = app
        self._metrics = metrics
        self._check_origin = OriginCheck(
            host, advice="The metrics port is for scrapers, by its address or a private name."
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["server"][1] != self._port:
            await self._app(scope, receive, send)
            return
        try:
            self._check_origin(scope["method"], Headers(scope=scope))
            if (scope["method"], scope["path"]) != ("GET", "/metrics"):
                raise ApiError(404, "This port serves only GET /metrics.")
            response = self._metrics()
        except ApiError as error:
            CallRecord.of(scope).fail(error)
            response = error.response()
        await response(scope, receive, send)
