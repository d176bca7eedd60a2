"""Runs one HTTP call's requests, and sends the reply whole or as server-sent events, in any wire format."""

import asyncio
from typing import Any, Protocol, cast

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxserve.api.errors import ApiError, json_response
from jaxserve.api.spans import Spans
from jaxserve.engine.front import Front
from jaxserve.engine.mailbox import Mailbox
from jaxserve.engine.request import Request
from jaxserve.outputs import RequestOutput

KEEP_ALIVE_SECONDS = 1.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """One call's answer in a wire format. `place` is a request's index in `requests`."""

    requests: list[Request]
    is_stream: bool
    """If so, it is a StreamingReply."""

    def whole(self, outputs: list[RequestOutput]) -> Any: ...


class StreamingReply(Reply, Protocol):
    names_events: bool
    """Whether each event is sent under the name of its `type`. Otherwise a stream ends with [DONE]."""

    def first_events(self) -> list[Any]: ...
    def events(self, place: int, output: RequestOutput) -> list[Any]: ...
    def last_events(self) -> list[Any]: ...
    def failure_events(self, error: ApiError) -> list[Any]: ...


class Generation(Response):
    """Making one starts its requests. They are aborted when it ends, however it ends."""

    def __init__(self, front: Front, reply: Reply, spans: Spans | None = None) -> None:
        super().__init__()
        self._front, self._reply, self._spans = front, cast(StreamingReply, reply), spans
        self._running = {request: place for place, request in enumerate(reply.requests)}
        self._mailbox: Mailbox[Request] = Mailbox()
        self._is_disconnected = False
        front.submit(reply.requests, self._mailbox)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            if self._reply.is_stream:
                await self._stream(send)
            else:
                await (await self._collect())(scope, receive, send)
        finally:
            watcher.cancel()
            self._abort()
            if self._spans:
                self._spans.record(scope, self._reply.requests)

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_disconnected = True
        self._abort()  # Which ends the wait for news.

    def _abort(self) -> None:
        for request in self._reply.requests:
            self._front.abort(request)

    async def _collect(self) -> Response:
        while self._running:
            for request in await self._mailbox.wait():
                if request.error:
                    raise request.error
                self._running.pop(request, None)
        if self._is_disconnected:
            return Response(status_code=499)

        def build() -> Response:
            return json_response(self._reply.whole([output for r in self._reply.requests if (output := r.take())]))

        params = self._reply.requests[0].params
        is_quick = params.logprobs is None and params.prompt_logprobs is None
        return build() if is_quick else await asyncio.to_thread(build)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        is_quiet = False

        async def tick() -> None:
            nonlocal is_quiet
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
                if is_quiet:
                    self._mailbox.nudge()
                is_quiet = True

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ticker = asyncio.create_task(tick())
        data = self._encode(self._reply.first_events())
        try:
            while self._running and not self._is_disconnected:
                if data:
                    await write(data)
                    is_quiet = False
                news = await self._mailbox.wait()
                data = b"" if news else b": keep-alive\n\n"
                for request in news:
                    if request.params.prompt_logprobs is None or request.prompt_logprobs:
                        data += self._take_events(request)
                    else:
                        data += await asyncio.to_thread(self._take_events, request)
                    if request.is_closed and request.error:
                        raise request.error
            data += self._encode(self._reply.last_events())
        except Exception as error:  # A stream that merely closed would raise nothing in the client.
            data += self._encode(self._reply.failure_events(ApiError.of(error)))
        finally:
            ticker.cancel()
        await write(data if self._reply.names_events else data + b"data: [DONE]\n\n", more=False)

    def _take_events(self, request: Request) -> bytes:
        if not (output := request.take()):
            return b""
        place = self._running.pop(request) if output.finished else self._running[request]
        return self._encode(self._reply.events(place, output))

    def _encode(self, events: list[Any]) -> bytes:
        if self._reply.names_events:
            return b"".join([b"event: %b\ndata: %b\n\n" % (e["type"].encode(), msgspec.json.encode(e)) for e in events])
        return b"".join([b"data: %b\n\n" % msgspec.json.encode(event) for event in events])
