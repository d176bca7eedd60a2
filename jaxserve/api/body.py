"""Parses a request's JSON body."""

import json
from typing import Any

import msgspec

from jaxserve.api.errors import ApiError
from jaxserve.text.tokenizer import well_formed

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 128


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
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
