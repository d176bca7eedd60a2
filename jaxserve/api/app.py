"""The ASGI application. A call passes through the access log, the metrics port, CORS and the guard, to its route."""

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

import jaxserve
from jaxserve.api import routing
from jaxserve.api.errors import ApiError, json_response
from jaxserve.api.http.access import Access, AccessMiddleware
from jaxserve.api.http.guard import Guard, error_response
from jaxserve.api.http.metrics_port import MetricsPort
from jaxserve.api.http.origins import OriginCheck
from jaxserve.api.metrics import MEDIA_TYPE, build_registry
from jaxserve.api.openai.routes import build_router
from jaxserve.api.page import route as page
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs


def build_app(service: Service, args: ServerArgs, metrics_address: tuple[str, int] | None = None) -> FastAPI:
    app = FastAPI(title="jaxserve", version=jaxserve.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    registry = build_registry(service.front, service.model_names[0], service)

    def render_metrics() -> Response:
        return Response(generate_latest(registry), media_type=MEDIA_TYPE)

    status = _status_router(service)

    @status.get("/metrics")
    async def metrics() -> Response:
        return render_metrics()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return error_response(request.scope, error)

    routers = routing.build_router(service), build_router(service), page.build_router(), status
    paths = [route.path for router in (app, *routers) for route in router.routes if isinstance(route, Route)]
    for router in routers:
        app.include_router(router)

    # Each of these wraps the ones before it.
    app.add_middleware(
        Guard,
        api_keys=service.api_keys,
        check_origin=OriginCheck(args.host, args.allowed_origins or ()),
        sends_request_id=args.enable_request_id_headers,
    )
    if args.allowed_origins:  # Outside the guard: a preflight has no key, and a page must be able to read an error.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=args.allowed_origins,
            allow_methods=["*"] if args.allowed_methods is None else args.allowed_methods,
            allow_headers=["*"] if args.allowed_headers is None else args.allowed_headers,
            allow_credentials=args.allow_credentials,
            expose_headers=["x-request-id", "request-id", "retry-after", "x-should-retry"],
        )
    if metrics_address:
        app.add_middleware(MetricsPort, address=metrics_address, metrics=render_metrics)
    app.state.access = Access(args, paths, registry)
    app.add_middleware(AccessMiddleware, access=app.state.access)
    return app


def _status_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/ping")
    @router.post("/ping", include_in_schema=False)
    async def health() -> Response:
        """200 while the engine is serving, or recovering in good time; otherwise 503."""
        if service.is_draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if not service.front.is_healthy:
            raise ApiError(503, "The engine's core is not making progress.", code="engine_unavailable")
        return json_response({"status": "ok"})

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": jaxserve.__version__})

    @router.get("/server_info")
    async def server_info() -> Response:
        """Where SGLang's router learns the model's name."""
        return json_response({"served_model_name": service.model_names[0]})

    return router
