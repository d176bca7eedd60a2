"""Runs one HTTP call's requests, and sends the reply whole or as server-sent events, in any wire format."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import cast

from starlette.types import Scope, Send

from jaxserve.api import request_log
from jaxserve.api.call import Json, Reply, StreamingReply
from jaxserve.api.errors import ApiError
from jaxserve.api.http.call_record import CallRecord
from jaxserve.api.http.writing import json_pieces
from jaxserve.api.intake.budget import Claim
from jaxserve.api.service import Service
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Request

KEEP_ALIVE_SECONDS = 1.0
_SLICE_SECONDS = 0.005
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_call_numbers = count()


class Generation:
    """The engine has only a window of a call's requests at a time, so a call of any size costs it the same."""

    def __init__(self, service: Service, reply: Reply, claim: Claim, scope: Scope, *, seed: int) -> None:
        """`seed` is for a call that brought none."""
        self._service = service
        self._reply = cast(StreamingReply, reply)
        self._call = reply.call
        self._claim = claim
        self._scope = scope
        self._seed = seed
        self._number = next(_call_numbers)
        self._arrived_at = time.monotonic()
        self._running: dict[Request, int] = {}
        """Each with its place in the call."""
        self._mailbox: Mailbox[Request] = Mailbox()
        self._num_held_back = 0

    async def run(self, send: Send) -> None:
        """The requests are aborted when this ends, however it ends."""
        self._hold_back(self._call.num_sequences)
        try:
            await self._start_requests()
            if self._reply.is_stream:
                await self._stream(send)
            else:
                await self._wait_for_all()
                await self._service.pacer.respond(json_pieces(self._reply.whole()), send)
        finally:
            self._hold_back(-self._num_held_back)
            for request in list(self._running):
                self._service.front.abort(request)
                self._close(request)

    async def _start_requests(self) -> None:
        call, choices = self._call, self._call.settings.params.n
        started_at = time.monotonic()
        while self._num_held_back and len(self._running) < self._service.context.window:
            place = len(call.requests)
            request = self._request_for(place)
            self._service.front.submit([request], self._mailbox)
            if self._service.context.args.enable_log_requests:
                request_log.log_start(request, place)
            call.requests.append(request)
            self._running[request] = place
            self._hold_back(-choices)
            worked = time.monotonic() - started_at
            if worked > _SLICE_SECONDS and self._call.num_sequences > 1:
                await self._service.pacer.rest(worked)
                started_at = time.monotonic()

    def _request_for(self, place: int) -> Request:
        call = self._call
        request_id = f"{call.name}-{self._number}-{place}"  # A client may use one X-Request-Id for many calls.
        seed = self._seed + place if call.settings.params.seed is None else call.settings.params.seed
        request = self._service.front.admission.request(request_id, call.prompts[place], call.settings, seed)
        request.tenant = self._claim.tenant
        request.call = self._number
        request.arrived_at = self._arrived_at
        return request

    def _hold_back(self, num_sequences: int) -> None:
        self._num_held_back += num_sequences
        self._service.num_held_back += num_sequences

    def _close(self, request: Request) -> None:
        place = self._running.pop(request)
        request.mailbox = None  # Each refers to the other, and the call's memory must go when its claim does.
        self._claim.free_places(len(request.choices))
        CallRecord.of(self._scope).add(request)
        args = self._service.context.args
        if args.enable_log_outputs:
            request_log.log_outputs(request, place, args.max_log_len)
        if self._service.spans:
            self._service.spans.record(self._scope, request)

    async def _wait_for_all(self) -> None:
        while self._running:
            for request in await self._mailbox.wait():
                if request.error:
                    raise request.error
                self._close(request)
            await self._start_requests()

    async def _stream(self, send: Send) -> None:
        is_quiet = False

        async def write(data: bytes, *, more: bool = True) -> None:
            nonlocal is_quiet
            is_quiet = False
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def write_events(events: Iterable[Json]) -> bytes:
            """Returns their end, which is less than a slice, unwritten."""
            return await self._service.pacer.write_slices(self._encode(events), write)

        async def tick() -> None:
            nonlocal is_quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
                if is_quiet:
                    self._mailbox.nudge()
                is_quiet = True

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ticker = asyncio.create_task(tick())
        unwritten = b""
        try:
            unwritten = await write_events(self._reply.first_events())
            while self._running:
                if unwritten:
                    await write(unwritten)
                    unwritten = b""
                changed = await self._mailbox.wait()
                if not changed:
                    await write(b": keep-alive\n\n")
                changed = [request for request in changed if request in self._running]
                unwritten = await write_events(chain.from_iterable(map(self._events_of, changed)))
                for request in changed:
                    if request.is_closed:
                        self._close(request)
                        if request.error:
                            raise request.error
                await self._start_requests()
            ending = self._reply.last_events()
        except Exception as error:  # A stream that merely closed would raise nothing in the client.
            failure = ApiError.of(error)
            CallRecord.of(self._scope).fail(failure)
            ending = self._reply.failure_events(failure)
        finally:
            ticker.cancel()
        rest = await self._service.pacer.write_slices(chain([unwritten], self._encode(ending)), write)
        await write(rest if self._reply.names_events else rest + b"data: [DONE]\n\n", more=False)

    def _events_of(self, request: Request) -> Iterator[Json]:
        for news in request.news():
            yield from self._reply.events(self._running[request], news)

    def _encode(self, events: Iterable[Json]) -> Iterator[bytes]:
        for event in events:
            yield b"event: %b\ndata: " % event["type"].encode() if self._reply.names_events else b"data: "
            yield from json_pieces(event)
            yield b"\n\n"
