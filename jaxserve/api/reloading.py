"""The route that swaps the served weights. It reads the server's disk, so the operator has to enable it."""

from fastapi import APIRouter, Response
from msgspec import Struct

from jaxserve.api.errors import json_response
from jaxserve.api.routing import add_post
from jaxserve.api.service import Service


class ReloadBody(Struct, kw_only=True):
    path: str


def _reload(service: Service, body: ReloadBody) -> Response:
    service.front.reload(body.path)
    return json_response({"reloaded": body.path})


def build_router(service: Service) -> APIRouter:
    router, summary = APIRouter(), "Serve the weights of another checkpoint"
    add_post(router, service, "/reload_weights", summary, ReloadBody, _reload, is_slow=lambda _: True)
    return router
