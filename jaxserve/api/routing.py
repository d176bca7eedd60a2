"""How a POST route is declared: its body's type, and the function that answers it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from jaxserve.api.generation import Generation, Reply
from jaxserve.api.openai.schema import parse
from jaxserve.api.service import Service


def add_post(
    router: APIRouter,
    service: Service,
    path: str,
    summary: str,
    kind: Any,
    answer: Callable[[Service, Any], Reply | Response],
    *,
    is_slow: Callable[[Any], bool],
) -> None:
    """`answer` runs in a thread for a body that is large or `is_slow`."""

    def read(data: bytes) -> Any:
        return parse(data, kind, service.unknown_fields)

    @router.post(path, summary=summary, openapi_extra=_inline_schema(kind))
    async def handle(request: Request) -> Response:
        async with service.preparing(request, read, partial(answer, service), is_slow) as prepared:
            return prepared if isinstance(prepared, Response) else Generation(service.front, prepared, service.spans)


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
