"""Receives a body, within limits of size and time, and pays for each part as it comes."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from jaxserve.api.errors import ApiError
from jaxserve.api.http.writing import Pacer
from jaxserve.api.intake.budget import Claim
from jaxserve.api.intake.price import BYTES_PER_CALL

BODY_SECONDS = 120
GRACE_SECONDS = 10
SLOWEST_BYTES_PER_SECOND = 16 * 1024
"""Each part that arrives buys its time at this rate, up to GRACE_SECONDS ahead."""
_PART_BYTES = 64 * 1024
_UNPACED_BYTES = 1 << 20
_SECONDS_PER_BYTE = 4e-9
"""What it takes to receive one, most of which uvicorn has spent before we see it."""


class Body:
    """In parts, since growing one buffer would copy it again and again."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.size = 0
        self.fetched: dict[str, list[bytes]] | None = None
        """Once it is known to have pictures: the files at their URLs."""

    def add(self, part: bytes) -> None:
        self.size += len(part)
        if self.parts and len(self.parts[-1]) + len(part) < _PART_BYTES:
            self.parts[-1] += part
        else:
            self.parts.append(part)


async def receive_body(scope: Scope, receive: Receive, claim: Claim, pacer: Pacer, *, limit: int) -> Body:
    """A declared length reserves nothing, since it costs its sender nothing."""
    declared = int(Headers(scope=scope).get("content-length", 0))
    _check_size(declared, limit)
    claim.check_memory(BYTES_PER_CALL + declared, "its body")
    claim.hold_memory(BYTES_PER_CALL, "its body")
    loop = asyncio.get_running_loop()
    last_moment = loop.time() + BODY_SECONDS
    due = loop.time() + GRACE_SECONDS
    body = Body()
    try:
        async with asyncio.timeout_at(due) as deadline:
            while (message := await receive())["type"] == "http.request":
                part = message.get("body", b"")
                _check_size(body.size + len(part), limit)
                claim.hold_memory(BYTES_PER_CALL + body.size + len(part), "its body")
                body.add(part)
                if not message.get("more_body"):
                    return body
                due = min(due + len(part) / SLOWEST_BYTES_PER_SECOND, loop.time() + GRACE_SECONDS, last_moment)
                deadline.reschedule(due)
                if body.size > _UNPACED_BYTES:
                    await pacer.rest(len(part) * _SECONDS_PER_BYTE)
    except TimeoutError:
        pass
    problem = (
        f"The body came too slowly, and {body.size:,} bytes had arrived. It must keep up "
        f"{SLOWEST_BYTES_PER_SECOND >> 10} KiB/s, pause for under {GRACE_SECONDS} s, and end in {BODY_SECONDS} s."
    )
    raise ApiError(408, problem, headers={"Connection": "close"})


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The body is over the limit of {limit >> 20} MiB. Send less at a time.")
