"""A light client that streams completions from any OpenAI-compatible server, and times each chunk."""

import time
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec

from jaxserve.bench.stream import Stream


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=600),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def stream_completion(
    session: aiohttp.ClientSession,
    url: str,
    body: dict[str, Any],
    *,
    keep_choices: bool = False,
    should_hang_up: Callable[[Stream], Any] = lambda _: False,
) -> Stream:
    """Never raises for the server's sake: a failure is in the result's `error`."""
    stream, body = Stream(), body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        async with session.post(f"{url}/v1/completions", json=body) as response:
            stream.status = response.status
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
            pending, is_done = b"", False
            async for data in response.content.iter_any():
                *lines, pending = (pending + data).split(b"\n")
                for payload in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if not (is_done := payload == b"[DONE]"):
                        _take_event(stream, msgspec.json.decode(payload), keep_choices)
                if should_hang_up(stream):
                    response.close()
                    break
            else:
                if not is_done:
                    raise ValueError("The stream ended without [DONE].")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        stream.error = str(error) or type(error).__name__
    stream.ended_at = time.monotonic()
    return stream


def _take_event(stream: Stream, event: dict[str, Any], keep_choices: bool) -> None:
    if error := event.get("error"):
        raise ValueError(error.get("message") if isinstance(error, dict) else error)
    if choices := event.get("choices"):
        # Some servers end with a chunk that holds only the finish reason, which is no token.
        if choices[0].get("text") or not choices[0].get("finish_reason") or not stream.chunk_times:
            stream.chunk_times.append(time.monotonic())
        if keep_choices:
            stream.choices += choices
    if usage := event.get("usage"):
        stream.prompt_tokens, stream.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
        stream.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
