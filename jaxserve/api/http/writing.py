"""Writes JSON of any size without holding it, or the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import msgspec

SLICE_BYTES = 32 * 1024
_HOLE = b"\0"
"""JSON never holds this byte."""


def json_pieces(value: Any) -> Iterator[bytes]:
    """Any iterable in the value that is not a list is written as one, an item at a time."""
    iterables: list[Iterable[Any]] = []

    def leave_hole(iterable: Iterable[Any]) -> msgspec.Raw:
        iterables.append(iterable)
        return msgspec.Raw(_HOLE)

    data = msgspec.json.encode(value, enc_hook=leave_hole)
    if not iterables:
        yield data
        return
    *befores, end = data.split(_HOLE)
    for before, iterable in zip(befores, iterables, strict=True):
        yield before + b"["
        for place, item in enumerate(iterable):
            if place:
                yield b","
            yield from json_pieces(item)
        yield b"]"
    yield end


class Pacer:
    """Gives all large work together half of the event loop's time, in turns. Small work never comes here."""

    def __init__(self) -> None:
        self._free_at = 0.0

    async def rest(self, seconds_worked: float) -> None:
        now = time.monotonic()
        self._free_at = max(self._free_at, now - seconds_worked) + 2 * seconds_worked
        await asyncio.sleep(self._free_at - now)

    async def write_slices(self, pieces: Iterable[bytes], write: Callable[[bytes], Awaitable[None]]) -> bytes:
        """Write as many full slices as the pieces make, with a rest after each. Returns what is left."""
        pending = bytearray()
        started_at = time.monotonic()
        for piece in pieces:
            pending += piece
            while len(pending) >= SLICE_BYTES:
                data = bytes(pending[:SLICE_BYTES])
                del pending[:SLICE_BYTES]
                worked = time.monotonic() - started_at
                await write(data)
                await self.rest(worked)
                started_at = time.monotonic()
        return bytes(pending)

    async def respond(self, pieces: Iterable[bytes], send: Callable[[Any], Awaitable[None]]) -> None:
        """Send a 200 with this JSON. One that fits a slice has a length, and a longer one is chunked."""
        headers = [(b"content-type", b"application/json")]
        has_started = False

        async def write(data: bytes, *, more: bool = True) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                length = [] if more else [(b"content-length", b"%d" % len(data))]
                await send({"type": "http.response.start", "status": 200, "headers": headers + length})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        await write(await self.write_slices(pieces, write), more=False)
