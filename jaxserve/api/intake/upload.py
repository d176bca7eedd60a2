"""Receives a body, within limits of size and time, and pays for each part as it comes."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from jaxserve.api.body import MAX_BODY_BYTES
from jaxserve.api.errors import ApiError
from jaxserve.api.intake.budget import Claim
from jaxserve.api.intake.price import BYTES_PER_CALL

BODY_SECONDS = 120
GRACE_SECONDS = 10
SLOWEST_BYTES_PER_SECOND = 16 * 1024
"""Each part that arrives buys its time at this rate, up to GRACE_SECONDS ahead."""


async def receive_body(scope: Scope, receive: Receive, claim: Claim, *, limit: int = MAX_BODY_BYTES) -> bytearray:
    """A declared length reserves nothing, since it costs its sender nothing."""
    declared = int(Headers(scope=scope).get("content-length", 0))
    _check_size(declared, limit)
    claim.check_memory(BYTES_PER_CALL + declared, "its body")
    claim.hold_memory(BYTES_PER_CALL, "its body")
    loop = asyncio.get_running_loop()
    last_moment = loop.time() + BODY_SECONDS
    due = loop.time() + GRACE_SECONDS
    body = bytearray()
    try:
        async with asyncio.timeout_at(due) as deadline:
            while (message := await receive())["type"] == "http.request":
                part = message.get("body", b"")
                _check_size(len(body) + len(part), limit)
                claim.hold_memory(BYTES_PER_CALL + len(body) + len(part), "its body")
                body += part
                if not message.get("more_body"):
                    return body
                due = min(due + len(part) / SLOWEST_BYTES_PER_SECOND, loop.time() + GRACE_SECONDS, last_moment)
                deadline.reschedule(due)
    except TimeoutError:
        pass
    problem = (
        f"The body came too slowly, and {len(body):,} bytes had arrived. It must keep up "
        f"{SLOWEST_BYTES_PER_SECOND >> 10} KiB/s, pause for under {GRACE_SECONDS} s, and end in {BODY_SECONDS} s."
    )
    raise ApiError(408, problem, headers={"Connection": "close"})


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The body is over the limit of {limit >> 20} MiB. Send less at a time.")
