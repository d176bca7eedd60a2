"""Wraps the whole application: names each call, and gives it a line in the log and a count in the metrics."""

import logging
import time
from collections.abc import Awaitable, Iterable
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.api.http import request_id
from jaxserve.api.http.call_record import CallRecord
from jaxserve.config import ServerArgs
from jaxserve.telemetry.logs import log_fields

logger = logging.getLogger("jaxserve.access")

CLIENT_LEFT = 499
"""nginx's status for a call whose client did not wait for one."""
_PROBES = {"/health", "/ping", "/metrics"}
_NOT_TRAFFIC = _PROBES | {"/version", "/server_info"}
"""vLLM leaves these out of its HTTP metrics."""
_LONGEST_TEXT = 200


class Access:
    """No label comes from a client's own text, so the number of series is bounded."""

    def __init__(self, args: ServerArgs, routes: Iterable[str], registry: CollectorRegistry) -> None:
        self._routes = {route: compile_path(route)[0] for route in routes}
        self._unlogged_paths = args.unlogged_paths
        self._logs_probes = args.uvicorn_log_level in ("debug", "trace")
        self._logs_calls = args.uvicorn_log_level == "info" or self._logs_probes
        self._logs_calls &= not args.disable_uvicorn_access_log
        self._by_class = Counter(
            "http_requests", "Calls, by class of status.", ["handler", "method", "status"], registry=registry
        )
        self._by_status = Counter(
            "jaxserve:http_responses", "Calls and probes, by exact status.", ["handler", "status"], registry=registry
        )
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "A call's arrival to the end of its reply.",
            ["handler", "method"],
            buckets=(0.1, 0.5, 1),
            registry=registry,
        )

    def report(self, scope: Scope, call_id: str | None = None) -> None:
        """Call it as a call ends."""
        record, now = CallRecord.of(scope), time.monotonic()
        status = record.status or 500
        path, method = scope.get("path", ""), scope.get("method", "")
        route = next((route for route, pattern in self._routes.items() if pattern.fullmatch(path)), "none")
        self._by_status.labels(route, status).inc()
        if route not in _NOT_TRAFFIC:
            known_method = method if method in HTTPMethod.__members__ else "other"
            self._by_class.labels(route, known_method, f"{status // 100}xx").inc()
            self._seconds.labels(route, known_method).observe(now - record.arrived_at)

        client = scope.get("client")  # A line of a batch job has none.
        is_routine = route in _PROBES and status == 200 and not self._logs_probes
        if self._logs_calls and client and not is_routine and path not in self._unlogged_paths:
            fields = {
                "id": call_id,
                "client": client[0][:_LONGEST_TEXT],
                "method": method,
                "path": path[:_LONGEST_TEXT],
            }
            log_fields(logger, logging.INFO, "HTTP", fields | record.fields(now) | {"status": status})

    def report_unreadable(self, client: tuple[str, int] | None) -> None:
        """For bytes that never became a call."""
        scope: Scope = {"client": client}
        record = CallRecord.of(scope)
        record.status = 400
        record.error = "invalid_http"
        self.report(scope)


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record, call_id = CallRecord.of(scope), request_id.assign(scope)

        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect":
                record.status = record.status or CLIENT_LEFT
            return message

        def watched_send(message: Message) -> Awaitable[None]:
            record.status = record.status or message["status"]
            return send(message)

        try:
            await self._app(scope, watched_receive, watched_send)
        finally:
            self._access.report(scope, call_id)
