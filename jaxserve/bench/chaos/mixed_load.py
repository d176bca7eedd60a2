"""Clients that keep a server busy with varied requests, and check every answer against a fault-free run."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import aiohttp

from jaxserve.bench.client import stream_completion
from jaxserve.bench.stream import Stream

FIRST_ORDINARY_TOKEN = 40
"""Lower ids never start a prompt here, so that a fault can be aimed at a prompt that does start with one."""

_NUM_REQUESTS = 24
_HANG_UP_SHARE = 0.1
_FRESH_SHARE = 0.3
"""These get a salt of their own, so that pages keep being computed, stored and evicted."""
_GRAMMAR = {"structured_outputs": {"regex": "([a-f]{2,5} ){100}"}}
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40},
    {"temperature": 1, "n": 2, "min_p": 0.05},
    {"temperature": 0, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"temperature": 0.7, "presence_penalty": 1, "logit_bias": {"50": 2}},
]


@dataclass(frozen=True)
class _Answer:
    """One choice of a stream."""

    tokens: tuple[int, ...]
    text: str
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class Variety:
    """What the server can do beside plain sampling."""

    has_grammars: bool = False
    adapters: tuple[str, ...] = ()


class MixedLoad:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        info: dict[str, str],
        *,
        seed: int,
        longest: int,
        variety: Variety = Variety(),
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        """`identical`, `hung up`, `failed`, and, once `judge` has run, `near-tie` and `corrupt`."""
        self.errors: list[str] = []
        self._session, self._url, self._random = session, url, random.Random(seed)
        self._has_equal_bits = info["has_equal_bits"] == "True"
        self._tolerance = 0.01 if info["dtype"] == "float32" else 0.5
        longest = min(longest, int(info["max_model_len"]) // 3)
        vocabulary = range(FIRST_ORDINARY_TOKEN, int(info["vocab_size"]))
        shared = self._random.choices(vocabulary, k=longest)
        self._bodies = [
            _KINDS[number % len(_KINDS)]
            | {
                "prompt": shared[: self._random.choice([0, longest])]
                + self._random.choices(vocabulary, k=self._random.randint(1, longest))
            }
            | {"max_tokens": self._random.randint(2, longest), "seed": number, "ignore_eos": True}
            | {"logprobs": 0, "return_token_ids": True}
            for number in range(_NUM_REQUESTS)
        ]
        # A stream that differs is judged by scoring it, which cannot take a grammar's masks into account.
        if variety.has_grammars and self._has_equal_bits:
            for body in self._bodies[::5]:
                body.update(_GRAMMAR)
        for body, adapter in zip(self._bodies[1::4], cycle(variety.adapters), strict=False):
            body["model"] = adapter
        self._references: list[list[_Answer]] = []
        self._doubtful: list[tuple[int, list[_Answer]]] = []

    async def record_references(self) -> None:
        streams = await asyncio.gather(*(self._send(body) for body in self._bodies))
        if errors := [stream.error for stream in streams if stream.error]:
            raise RuntimeError(f"The fault-free run failed: {errors[0]}")
        self._references = list(map(_answers, streams))

    async def one_request(self) -> None:
        number = self._random.randrange(_NUM_REQUESTS)
        hangs_up = self._random.random() < _HANG_UP_SHARE
        salt = {"cache_salt": str(self._random.random())} if self._random.random() < _FRESH_SHARE else {}
        stream = await self._send(self._bodies[number] | salt, self._random.randrange(4) if hangs_up else None)
        if stream.error:
            self.outcomes["failed"] += 1
            self.errors.append(stream.error)
        elif hangs_up:
            self.outcomes["hung up"] += 1
        elif self._are_same(answers := _answers(stream), self._references[number]):
            self.outcomes["identical"] += 1
        else:
            self._doubtful.append((number, answers))

    async def judge(self) -> None:
        """Decide whether each stream that left the fault-free run did so at a near-tie, or is damaged."""
        for number, answers in self._doubtful:
            body, references = self._bodies[number], self._references[number]
            is_sound = not self._has_equal_bits and len(answers) == len(references)
            for answer, reference in zip(answers, references, strict=False):
                if is_sound and not self._are_same([answer], [reference]):
                    is_sound = await self._is_sound(body, answer, reference)
            self.outcomes["near-tie" if is_sound else "corrupt"] += 1
        self._doubtful.clear()

    def _are_same(self, answers: list[_Answer], references: list[_Answer]) -> bool:
        if self._has_equal_bits:
            return answers == references
        return [(each.tokens, each.text) for each in answers] == [(each.tokens, each.text) for each in references]

    async def _is_sound(self, body: dict[str, Any], answer: _Answer, reference: _Answer) -> bool:
        """Score the tokens as received. After a lost or repeated one, the streamed logprobs would not fit them."""
        if len(answer.tokens) != len(reference.tokens) or answer.tokens == reference.tokens:
            return False
        scoring = {"prompt": [*body["prompt"], *answer.tokens], "max_tokens": 0, "echo": True, "logprobs": 0}
        if "model" in body:
            scoring["model"] = body["model"]
        expected = (await self._send(scoring)).choices[0]["logprobs"]["token_logprobs"][len(body["prompt"]) :]
        return all(abs(got - wanted) < self._tolerance for got, wanted in zip(answer.logprobs, expected, strict=True))

    async def _send(self, body: dict[str, Any], hang_up_after: int | None = None) -> Stream:
        def watch(stream: Stream) -> bool:
            return hang_up_after is not None and len(stream.chunk_times) >= hang_up_after

        return await stream_completion(self._session, self._url, body, keep_choices=True, should_hang_up=watch)


def _answers(stream: Stream) -> list[_Answer]:
    answers = []
    for index in sorted({chunk["index"] for chunk in stream.choices}):
        chunks = [chunk for chunk in stream.choices if chunk["index"] == index]
        answers.append(
            _Answer(
                tokens=tuple(token for chunk in chunks for token in chunk["token_ids"]),
                text="".join(chunk["text"] for chunk in chunks),
                logprobs=tuple(value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]),
            )
        )
    return answers
