"""The routes that a benchmark can drive: the body that each takes, and how its reply is read."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import Job, as_messages

type Json = dict[str, Any]

STREAMED: Json = {"stream": True, "stream_options": {"include_usage": True}}
_SAID = "content", "reasoning", "reasoning_content", "tool_calls"


@dataclass(frozen=True, kw_only=True)
class Route:
    path: str
    body: Callable[[Job], Json]
    take: Callable[[Stream, Json], bool]
    """Adds an event to the stream, or a whole reply if the route does not generate. True if nothing more is to come."""
    generates: bool = True
    takes_ids: bool = False
    takes_messages: bool = False


def _take_completion(stream: Stream, event: Json) -> bool:
    for choice in (event.get("choices") or [])[:1]:
        # Some servers end with a chunk that holds only the finish reason, which is no token.
        if choice.get("text") or not choice.get("finish_reason") or not stream.chunk_times:
            stream.add_chunk(choice.get("text") or "")
    _take_usage(stream, event)
    return False


def _take_chat(stream: Stream, event: Json) -> bool:
    for choice in (event.get("choices") or [])[:1]:
        delta = choice.get("delta") or {}
        is_silent_token = delta.get("content") == "" and not delta.get("role") and not choice.get("finish_reason")
        is_only_chunk = choice.get("finish_reason") and not stream.chunk_times
        if any(map(delta.get, _SAID)) or is_silent_token or is_only_chunk:
            stream.add_chunk(delta.get("content") or "")
    _take_usage(stream, event)
    return False


def _take_usage(stream: Stream, event: Json) -> None:
    if usage := event.get("usage"):
        stream.prompt_tokens = int(usage["prompt_tokens"])
        stream.output_tokens = int(usage["completion_tokens"])
        stream.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


def _take_response(stream: Stream, event: Json) -> bool:
    kind = event.get("type", "")
    if kind in ("error", "response.failed"):
        raise ValueError(event.get("message") or event["response"]["error"]["message"])
    if kind.endswith(".delta"):
        stream.add_chunk(event["delta"] if kind == "response.output_text.delta" else "")
    if kind not in ("response.completed", "response.incomplete"):
        return False
    if not stream.chunk_times:
        stream.add_chunk("")
    if usage := event["response"].get("usage"):
        stream.prompt_tokens = int(usage["input_tokens"])
        stream.output_tokens = int(usage["output_tokens"])
        stream.cached_tokens = int((usage.get("input_tokens_details") or {}).get("cached_tokens") or 0)
    return True


def _take_pooled(stream: Stream, reply: Json) -> bool:
    usage = reply.get("usage") or {}
    stream.chunk_times.append(time.monotonic())
    stream.prompt_tokens = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)
    stream.inputs = len(reply.get("data") or reply["results"])
    return True


def _rerank_body(job: Job) -> Json:
    query, *documents = [job.prompt] * 2 if isinstance(job.prompt, str) else job.prompt
    return {"query": query, "documents": documents, "truncate_prompt_tokens": -1}


COMPLETIONS = Route(
    path="/v1/completions",
    body=lambda job: {"prompt": job.prompt, "max_tokens": job.output_tokens, **STREAMED},
    take=_take_completion,
    takes_ids=True,
)
CHAT = Route(
    path="/v1/chat/completions",
    body=lambda job: {"messages": as_messages(job.prompt), "max_completion_tokens": job.output_tokens, **STREAMED},
    take=_take_chat,
    takes_messages=True,
)
RESPONSES = Route(
    path="/v1/responses",
    body=lambda job: {"input": job.prompt, "max_output_tokens": job.output_tokens, "stream": True, "store": False},
    take=_take_response,
    takes_messages=True,
)
EMBEDDINGS = Route(
    path="/v1/embeddings",
    body=lambda job: {"input": job.prompt, "truncate_prompt_tokens": -1},
    take=_take_pooled,
    generates=False,
)
RERANK = Route(path="/v1/rerank", body=_rerank_body, take=_take_pooled, generates=False)

BACKENDS = {
    "openai-chat": CHAT,
    "openai": COMPLETIONS,
    "vllm": COMPLETIONS,
    "openai-responses": RESPONSES,
    "openai-embeddings": EMBEDDINGS,
    "vllm-rerank": RERANK,
}
"""By vLLM's names. Chat comes first, since its path also ends as that of completions does."""
