"""Asks each server for greedy replies with logprobs, and reads them into one form."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import aiohttp

from jaxserve.bench import client
from jaxserve.bench.client import FAILURES, Address, model_card, read_json
from jaxserve.bench.routes import CHAT, COMPLETIONS, Json
from jaxserve.bench.workloads import Job, as_messages
from jaxserve.errors import StartupError

_ALTERNATIVES = 5
_PLAIN = {"temperature": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
"""A server's own defaults would let it choose a token that is not the likeliest."""


@dataclass(frozen=True)
class Request:
    number: int
    """Of its prompt, from 1."""
    job: Job
    is_chat: bool

    def body(self, model: str) -> Json:
        body = {"model": model, "max_tokens": self.job.output_tokens, "return_token_ids": True, **_PLAIN}
        if self.is_chat:
            return body | {"messages": as_messages(self.job.prompt), "logprobs": True, "top_logprobs": _ALTERNATIVES}
        return body | {"prompt": self.job.prompt, "logprobs": _ALTERNATIVES}


@dataclass(frozen=True, kw_only=True)
class Token:
    text: str
    logprob: float
    alternatives: dict[str, float]
    """By text, with itself among them."""
    id: int | None = None

    @property
    def has_own_text(self) -> bool:
        """Servers spell part of a character, or a special token, each in their own way."""
        return bool(self.text) and "\ufffd" not in self.text and not self.text.startswith(("bytes:", "token_id:"))


@dataclass(frozen=True, kw_only=True)
class Reply:
    tokens: list[Token] = field(default_factory=list)
    unlisted: int = 0
    """Tokens that were generated, and have no logprobs. llama.cpp omits those that end within a character."""
    prompt_tokens: int | None = None
    prompt_ids: list[int] | None = None
    status: int = 200
    error: str | None = None


@dataclass(frozen=True)
class Answers:
    model: str
    replies: list[Reply]


def requests_for(jobs: list[Job], backend: str | None) -> list[Request]:
    """Text goes both ways: as it is, which tries the model, and as a chat, which also tries its template."""
    requests = []
    for number, job in enumerate(jobs, 1):
        as_completion = [Request(number, job, False)] if backend != "openai-chat" and not job.has_messages else []
        as_chat = [Request(number, job, True)] if backend != "openai" and not job.has_ids else []
        if not (as_completion or as_chat):
            raise StartupError(f"Prompt {number} cannot be sent to --backend {backend}. Leave that flag out.")
        requests += as_completion + as_chat
    return requests


async def ask(
    addresses: list[Address], models: list[str | None], requests: list[Request], concurrency: int
) -> list[Answers]:
    """One server after the other, since they may share a device."""
    places = asyncio.Semaphore(concurrency)

    async def send(session: aiohttp.ClientSession, address: Address, model: str, request: Request) -> Reply:
        url, status = address.base + (CHAT if request.is_chat else COMPLETIONS).path, 0
        try:
            async with places, await client.request(session, "POST", url, json=request.body(model)) as response:
                status = response.status
                return read_reply(await read_json(response))
        except FAILURES as error:
            return Reply(status=status, error=address.explain(error))

    async with AsyncExitStack() as stack:
        servers = []
        for address, model in zip(addresses, models, strict=True):
            session = await stack.enter_async_context(address.open())
            servers.append((session, address, (await model_card(session, address, model))["id"]))
        return [
            Answers(model, await asyncio.gather(*(send(session, address, model, request) for request in requests)))
            for session, address, model in servers
        ]


def read_reply(reply: Json) -> Reply:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    if not (logprobs := choice.get("logprobs")):
        raise ValueError("The reply has no logprobs, and a comparison needs them.")
    if "content" in logprobs:
        entries = logprobs["content"]
        tops = [{top["token"]: top["logprob"] for top in reversed(entry["top_logprobs"])} for entry in entries]
    else:
        pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
        entries = [{"token": text, "logprob": logprob} for text, logprob in pairs]
        tops = logprobs["top_logprobs"]
    ids = choice.get("token_ids") or []
    if len(ids) != len(entries):
        ids = [entry.get("id") for entry in entries]
    tokens = [
        Token(
            text=str(entry["token"]),
            logprob=float(entry["logprob"]),
            alternatives={text: float(logprob) for text, logprob in top.items() if logprob is not None},
            id=token_id,
        )
        for entry, top, token_id in zip(entries, tops, ids, strict=True)
    ]
    if not tokens:
        raise ValueError("The reply has no token.")
    return Reply(
        tokens=tokens,
        unlisted=max(usage.get("completion_tokens", 0) - len(tokens), 0),
        prompt_tokens=usage.get("prompt_tokens"),
        prompt_ids=choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
    )
