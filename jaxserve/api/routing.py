"""The life of a POST: its body is received and read, its price is paid, and it is answered.

receive ──▶ take a place ──▶ a reader process ──▶ pay ──▶ generate ──▶ write
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from jaxserve.api import operators
from jaxserve.api.errors import ApiError
from jaxserve.api.generation import Generation
from jaxserve.api.http import request_id
from jaxserve.api.http.guard import tenant
from jaxserve.api.http.writing import SLICE_BYTES, json_pieces
from jaxserve.api.intake.body import MAX_BODY_BYTES
from jaxserve.api.intake.budget import Claim
from jaxserve.api.intake.upload import Body, receive_body
from jaxserve.api.openai.schema import parse
from jaxserve.api.post_routes import POST_ROUTES
from jaxserve.api.service import Service

_MAX_OPERATORS_BYTES = 1 << 20

type _Answer = Callable[[Body, Claim, Scope, Send], Awaitable[None]]


def build_router(service: Service) -> APIRouter:
    router = APIRouter()
    for path, route in POST_ROUTES.items():
        _add(router, path, route.summary, route.body, partial(_Post, service, partial(_read_and_run, service, path)))
    add = partial(_add_operators_post, router, service)
    if service.context.args.enable_lora_loading:
        add("/v1/load_lora_adapter", "Serve an adapter", operators.LoadBody, operators.load_adapter)
        add("/v1/unload_lora_adapter", "Stop serving an adapter", operators.UnloadBody, operators.unload_adapter)
    if service.context.args.enable_weight_reloading:
        add("/reload_weights", "Serve another checkpoint's weights", operators.ReloadBody, operators.reload_weights)
    return router


def _add_operators_post(
    router: APIRouter, service: Service, path: str, summary: str, kind: Any, act: Callable[[Service, Any], Any]
) -> None:
    """`act` runs in a thread of the front."""

    async def answer(body: Body, claim: Claim, scope: Scope, send: Send) -> None:
        outcome = await asyncio.to_thread(lambda: act(service, parse(b"".join(body.parts), kind, service.say_once)))
        await service.pacer.respond(json_pieces(outcome), send)

    _add(router, path, summary, kind, partial(_Post, service, answer, _MAX_OPERATORS_BYTES))


def _add(router: APIRouter, path: str, summary: str, kind: Any, respond: Callable[[], Response]) -> None:
    @router.post(path, summary=summary, openapi_extra=_inline_schema(kind))
    async def handle() -> Response:
        return respond()


class _Post(Response):
    def __init__(self, service: Service, answer: _Answer, max_bytes: int = MAX_BODY_BYTES) -> None:
        super().__init__()
        self._service, self._answer, self._max_bytes = service, answer, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with Claim(service.budget, tenant.get()) as claim:
            self._check_open()
            service.budget.check_places(claim.tenant, 1)
            body = await receive_body(scope, receive, claim, service.pacer, limit=self._max_bytes)
            self._check_open()
            claim.hold_places(1)
            service.num_calls += 1
            try:
                async with _until_the_client_leaves(receive):
                    await self._answer(body, claim, scope, send)
            finally:
                service.num_calls -= 1

    def _check_open(self) -> None:
        if self._service.is_draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down", headers={"Connection": "close"})


async def _read_and_run(service: Service, path: str, body: Body, claim: Claim, scope: Scope, send: Send) -> None:
    seed = service.front.admission.next_seed()  # Now, since readers may finish in any order.
    reply = await service.readers.read(path, body, claim, request_id.current())
    if isinstance(reply, bytes):
        slices = (reply[start : start + SLICE_BYTES] for start in range(0, len(reply), SLICE_BYTES))
        await service.pacer.respond(slices, send)
    else:
        await Generation(service, reply, claim, scope, seed=seed).run(send)


@contextlib.asynccontextmanager
async def _until_the_client_leaves(receive: Receive) -> AsyncIterator[None]:
    """Cancels the block at whatever it is waiting for."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        block.reschedule(0)

    try:
        async with asyncio.timeout(None) as block:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not block.expired():
            raise


def _inline_schema(kind: type) -> dict[str, Any]:
    """The body's schema for /openapi.json, with each reference replaced by what it names."""
    schema = msgspec.json.schema(kind)

    def expand(node: Any) -> Any:
        if not isinstance(node, dict):
            return [expand(item) for item in node] if isinstance(node, list) else node
        if "$ref" in node:
            return expand(schema["$defs"][node["$ref"].rpartition("/")[2]])
        return {key: expand(value) for key, value in node.items()}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": expand(schema)}}}}
