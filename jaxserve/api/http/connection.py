"""Limits on a connection before any route sees it. uvicorn's own protocol has none."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024
HEAD_SECONDS = 75
"""As long as an idle connection is kept, since a client may open one ahead of its need."""


class LimitedProtocol(HttpToolsProtocol):
    def __init__(self, on_unreadable: Callable[[tuple[str, int] | None], None], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._on_unreadable = on_unreadable

    def send_400_response(self, msg: str) -> None:
        self._on_unreadable(self.client)
        super().send_400_response(msg)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._bytes_outside_a_body = 0
        self._is_pipelining = False
        self._head_deadline = self.loop.call_later(HEAD_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_pipelining:
            return
        self._bytes_outside_a_body += len(data)
        super().data_received(data)
        if self._bytes_outside_a_body > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and the headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        """uvicorn would queue pipelined requests without limit, and no longer tell the first that its client left.

        So the connection ends with the reply under way, and the client sends the others again (RFC 9112, 9.3.2).
        """
        if self.cycle and not self.cycle.response_complete:
            self._is_pipelining = True
            self.cycle.keep_alive = False
        else:
            super().on_message_begin()
            self._head_deadline.cancel()
            self._head_deadline = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def on_url(self, url: bytes) -> None:
        if not self._is_pipelining:
            super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_pipelining:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._bytes_outside_a_body = 0
        if not self._is_pipelining:
            self._head_deadline.cancel()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_outside_a_body = 0
        if not self._is_pipelining:
            super().on_body(body)
