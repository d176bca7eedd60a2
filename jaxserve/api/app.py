"""The ASGI application."""

import os

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

import jaxserve
from jaxserve.api import page
from jaxserve.api.errors import ApiError, json_response
from jaxserve.api.guard import Guard
from jaxserve.api.metrics import build_registry
from jaxserve.api.openai.routes import build_router
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs


def build_app(service: Service, args: ServerArgs) -> FastAPI:
    app = FastAPI(title="jaxserve", version=jaxserve.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    from_environment = os.environ.get("JAXSERVE_API_KEY") or os.environ.get("VLLM_API_KEY")
    app.add_middleware(Guard, api_keys=args.api_key or ([from_environment] if from_environment else []))
    app.include_router(build_router(service))
    app.include_router(page.build_router(service))
    registry = build_registry(service.front, service.model_names[0])

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return ApiError.of(error).response()

    @app.get("/health")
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

    @app.get("/metrics")
    async def metrics() -> Response:
        # This version of the format keeps the colons in the names.
        return Response(generate_latest(registry), media_type="text/plain; version=0.0.4; charset=utf-8")

    return app
