"""Parses a request's JSON body."""

import json
import re
from typing import Any

from jaxserve.api.errors import ApiError
from jaxserve.sampling_params import depth_of

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 128

_HALF_AN_EMOJI = re.compile(r"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
"""The group matches. Clients that cut text by UTF-16 units send these, and no text can hold one."""


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
    too_deep = ApiError(400, f"The body nests more than {MAX_DEPTH} levels deep.")
    try:
        text = body.decode("utf-8-sig")
        content = json.loads(_HALF_AN_EMOJI.sub(lambda match: "\ufffd" if match[1] else match[0], text))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if depth_of(content) > MAX_DEPTH:
        raise too_deep
    return content
