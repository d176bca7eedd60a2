"""Reads a request's JSON body, within stated limits."""

import asyncio
import json
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request

from jaxserve.api.errors import ApiError
from jaxserve.text.tokenizer import well_formed

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 128
BODY_SECONDS = 120


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(408, f"The whole body did not arrive within {BODY_SECONDS} s.") from error
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, f"The body nests more than {MAX_DEPTH} levels deep.")
    try:
        try:
            content = msgspec.json.decode(body)
        except ValueError:  # Rare, and so allowed to be slow: a byte-order mark, half an emoji, or no JSON at all.
            content = json.loads(well_formed(json.dumps(json.loads(body), ensure_ascii=False)))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ApiError(400, "The body must be a JSON object.")
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        children = (parent.values() if isinstance(parent, dict) else parent for parent in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return content
    raise too_deep
