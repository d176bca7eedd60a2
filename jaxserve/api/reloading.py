"""The route that swaps the served weights. It reads the server's disk, so the operator has to enable it."""

from fastapi import APIRouter
from msgspec import Struct

from jaxserve.api.call import Json
from jaxserve.api.routing import add_operators_post
from jaxserve.api.service import Service


class ReloadBody(Struct, kw_only=True):
    path: str


def _reload(service: Service, body: ReloadBody) -> Json:
    service.front.reload(body.path)
    return {"reloaded": body.path}


def build_router(service: Service) -> APIRouter:
    router, summary = APIRouter(), "Serve the weights of another checkpoint"
    add_operators_post(router, service, "/reload_weights", summary, ReloadBody, _reload)
    return router
