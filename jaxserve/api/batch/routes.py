"""Calls the server's own application without a socket, so that a line gets just what a client would."""

import asyncio
import secrets
from dataclasses import dataclass, replace

import msgspec
from starlette.types import Message

from jaxserve.api.app import build_app
from jaxserve.api.errors import ApiError
from jaxserve.api.service import Service
from jaxserve.config import ServerArgs
from jaxserve.engine.front import Front
from jaxserve.errors import brief

_RETRY_SECONDS = 1


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes


class Routes:
    def __init__(self, front: Front, args: ServerArgs) -> None:
        # The job paces itself, so the queue needs no limit. A key of its own overrides the environment's.
        self._key = secrets.token_hex()
        args = replace(args, api_key=[self._key], max_queued_requests=1 << 40)
        self.service = Service(front, args)
        self.service.readers.start()
        self._app = build_app(self.service, args)
        self._paths: list[str] = []

    async def post(self, url: str, body: bytes, request_id: str) -> Answer:
        answer = await self._call("POST", url, body, request_id)
        while answer.status == 429:  # Other lines hold the memory.
            await asyncio.sleep(_RETRY_SECONDS)
            answer = await self._call("POST", url, body, request_id)
        if answer.status in (404, 405) and url.partition("?")[0] not in (paths := await self._post_paths()):
            problem = f"url must be one of {', '.join(paths)}, and is {brief(url)}."
            return Answer(404, msgspec.json.encode(ApiError(404, problem, param="url", code="invalid_url").body))
        return answer

    async def _post_paths(self) -> list[str]:
        if not self._paths:
            described = msgspec.json.decode((await self._call("GET", "/openapi.json", b"", "routes")).body)
            self._paths = [path for path, methods in described["paths"].items() if "post" in methods]
        return self._paths

    async def _call(self, method: str, url: str, body: bytes, request_id: str) -> Answer:
        path, _, query = url.partition("?")
        headers = {
            b"authorization": f"Bearer {self._key}".encode(),
            b"content-type": b"application/json",
            b"content-length": b"%d" % len(body),
            b"x-request-id": request_id.encode(),
        }
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": method,
            "scheme": "http",
            "path": path,
            "raw_path": path.encode(),
            "query_string": query.encode(),
            "headers": list(headers.items()),
        }
        incoming: asyncio.Queue[Message] = asyncio.Queue()  # It never holds a disconnect: this client waits.
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        await self._app(scope, incoming.get, send)
        return Answer(sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:]))
