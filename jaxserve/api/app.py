"""The ASGI application."""

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import jaxserve
from jaxserve.api import page, routing
from jaxserve.api.errors import ApiError, json_response
from jaxserve.api.http.guard import Guard
from jaxserve.api.http.origins import OriginCheck
from jaxserve.api.metrics import build_registry
from jaxserve.api.openai.routes import build_router
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs


def build_app(service: Service, args: ServerArgs) -> FastAPI:
    app = FastAPI(title="jaxserve", version=jaxserve.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(
        Guard,
        api_keys=service.api_keys,
        check_origin=OriginCheck(args),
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
    app.include_router(routing.build_router(service))
    app.include_router(build_router(service))
    app.include_router(page.build_router())
    registry = build_registry(service.front, service.model_names[0], service)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return ApiError.of(error).response(request.scope["path"])

    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping", include_in_schema=False)
    async def health() -> Response:
        """200 while the engine is serving, or recovering in good time; otherwise 503."""
        if service.is_draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if not service.front.is_healthy:
            raise ApiError(503, "The engine's core is not making progress.", code="engine_unavailable")
        return json_response({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": jaxserve.__version__})

    @app.get("/server_info")
    async def server_info() -> Response:
        """Where SGLang's router learns the model's name."""
        return json_response({"served_model_name": service.model_names[0]})

    @app.get("/metrics")
    async def metrics() -> Response:
        # This version of the format keeps the colons in the names.
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    return app
