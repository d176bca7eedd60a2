"""A light client that streams from any OpenAI-compatible server, and times each chunk."""

import asyncio
import contextlib
import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from jaxserve.bench.routes import COMPLETIONS, STREAMED, Json, Route
from jaxserve.bench.stream import Stream
from jaxserve.errors import StartupError, brief

FAILURES = aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError
"""What a server can cause, by its absence or by a reply of another shape."""
_QUEUE_SECONDS = 3600
"""A request at the back of a benchmark's queue may hear nothing for this long."""


def allow_many_connections() -> None:
    """Each request in flight holds a descriptor, and the usual limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def open_session(
    api_key: str | None = None,
    *,
    headers: Mapping[str, str] | None = None,
    verifies_tls: bool = True,
    silence_seconds: float = 600,
    traces: list[aiohttp.TraceConfig] | None = None,
) -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2, ssl=verifies_tls),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=silence_seconds),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        trace_configs=traces,
    )
    session.headers.update(headers or {})
    return session


@dataclass(frozen=True, repr=False)
class Address:
    """A server, and what lets us in. Anything but the host may be secret, so messages go through `hide`."""

    url: str
    api_key: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    verifies_tls: bool = True

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
        except ValueError:
            is_usable = False
        if not is_usable:
            shown = self.url.rpartition("@")[2].partition("?")[0]
            raise StartupError(f"{brief(shown)} is not a server's address, such as http://127.0.0.1:8000, alone.")

    def __str__(self) -> str:
        parts = urlsplit(self.base)
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    @property
    def base(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")

    @property
    def is_local(self) -> bool:
        return urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1", "0.0.0.0")

    def open(self) -> aiohttp.ClientSession:
        key = self.api_key and self.api_key.strip()
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(_note_reuse)
        return open_session(
            key, headers=self.headers, verifies_tls=self.verifies_tls, silence_seconds=_QUEUE_SECONDS, traces=[trace]
        )

    def hide(self, text: str) -> str:
        """A server may quote the key that it refuses."""
        # A header's last word is its credential, if it has one. A short value, such as a version, is not one.
        words = [word for value in self.headers.values() for word in value.split()[-1:] if len(word) >= 8]
        for secret in filter(None, [(self.api_key or "").strip(), urlsplit(self.url).password, *words]):
            text = text.replace(secret, "***")
        return text

    def explain(self, error: Exception) -> str:
        if isinstance(error, LookupError | TypeError | AttributeError):
            return f"The reply is not in OpenAI's form ({type(error).__name__}: {self.hide(str(error))[:100]})."
        return self.hide(str(error) or type(error).__name__)[:400]


async def _note_reuse(_: aiohttp.ClientSession, context: SimpleNamespace, __: Any) -> None:
    if attempt := context.trace_request_ctx:
        attempt.is_on_used_connection = True


async def request(session: aiohttp.ClientSession, method: str, url: str, **options: Any) -> aiohttp.ClientResponse:
    """A server may close a connection between requests, as llama.cpp does after each stream, and that is no failure.

    So a session from `Address.open` sends a request again if a used connection drops it unanswered.
    """
    while True:
        attempt: Any = SimpleNamespace(is_on_used_connection=False)
        try:
            return await session.request(method, url, trace_request_ctx=attempt, **options)
        except (aiohttp.ServerDisconnectedError, OSError) as error:
            if isinstance(error, TimeoutError) or not attempt.is_on_used_connection:
                raise


async def model_card(session: aiohttp.ClientSession, address: Address, model: str | None) -> Json:
    """The first entry of /v1/models. If `model` is named, the server need only answer."""
    try:
        async with session.get(f"{address.base}/v1/models", timeout=aiohttp.ClientTimeout(total=60)) as response:
            if model:
                return {"id": model}
            card = (await read_json(response))["data"][0]
            return {"id": str(card["id"]), "root": card.get("root")}
    except FAILURES as error:
        advice = "Check that the server is running, and check its address and key."
        problem = address.explain(error).rstrip(".")
        raise StartupError(f"{address}/v1/models did not list a model: {problem}. {advice}") from None


async def wait_until_ready(address: Address, seconds: float, *, check: Callable[[], None] = lambda: None) -> None:
    """Until /health gives anything but a server's error. `check` may raise, to end the wait."""
    deadline = time.monotonic() + seconds
    async with address.open() as session:
        while time.monotonic() < deadline:
            check()
            try:
                async with session.get(f"{address.base}/health", timeout=aiohttp.ClientTimeout(total=5)) as response:
                    if response.status < 500:
                        return
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(0.1)
    raise StartupError(f"{address} was not ready after {seconds:g} s.")


async def read_json(response: aiohttp.ClientResponse) -> Any:
    await _check_status(response)
    return await response.json(content_type=None)


async def stream_completion(
    session: aiohttp.ClientSession,
    url: str,
    body: Json,
    *,
    keep_choices: bool = False,
    should_hang_up: Callable[[Stream], Any] = lambda _: False,
) -> Stream:
    url += COMPLETIONS.path
    return await send(
        session, url, body | STREAMED, COMPLETIONS, keep_choices=keep_choices, should_hang_up=should_hang_up
    )


async def send(
    session: aiohttp.ClientSession,
    url: str,
    body: Json,
    route: Route,
    *,
    headers: Mapping[str, str] | None = None,
    keep_choices: bool = False,
    should_hang_up: Callable[[Stream], Any] = lambda _: False,
    explain: Callable[[Exception], str] = lambda error: str(error)[:400] or type(error).__name__,
) -> Stream:
    """Never raises for the server's sake: a failure is in the result's `error`."""
    stream = Stream()

    def take(payload: bytes) -> bool:
        if payload == b"[DONE]":
            return True
        event = msgspec.json.decode(payload)
        if error := event.get("error"):
            raise ValueError(error.get("message") if isinstance(error, dict) else error)
        if keep_choices:
            stream.choices += event.get("choices") or []
        return route.take(stream, event)

    try:
        async with await request(session, "POST", url, json=body, headers=headers) as response:
            stream.status = response.status
            await _check_status(response)
            if route.generates:
                await _read_events(response, take, lambda: should_hang_up(stream))
            else:
                take(await response.read())
    except FAILURES as error:
        stream.error = explain(error)
    stream.ended_at = time.monotonic()
    return stream


async def _read_events(
    response: aiohttp.ClientResponse, take: Callable[[bytes], bool], should_hang_up: Callable[[], Any]
) -> None:
    pending, is_done = b"", False
    async for data in response.content.iter_any():
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                is_done = take(line[5:].strip())
        if should_hang_up():
            response.close()
            return
    if not is_done:
        raise ValueError("The stream ended without [DONE].")


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(f"HTTP {response.status}: {await response.text(errors='replace')}")
