"""A seeded generator of calls that each set several fields near their limits at once, on every route."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

type Manner = Literal["reads", "hangs up", "never reads", "never finishes sending"]
type _Fields = dict[str, Any]

_MANNERS: dict[Manner, int] = {"reads": 5, "hangs up": 3, "never reads": 1, "never finishes sending": 1}
_HUGE_BYTES = 1 << 20
_HUGE_SHARE = 1 / 3
"""The share of calls that may have huge traits. Most of those are refused, and the rest must reach the engine."""
_MOST_BYTES = 32 << 20
_AMBIGUOUS = "start: s\ns: s s | C\nC: /[a-z ]/\n"


@dataclass(frozen=True, kw_only=True)
class CostlyCall:
    path: str
    parts: list[bytes]
    """The body, in parts that calls share."""
    traits: list[str]
    manner: Manner
    patience: float
    """Seconds after which the client leaves."""


class CostlyCalls:
    def __init__(self, *, seed: int, vocab_size: int, max_model_len: int, dash: int) -> None:
        """`dash` is a token that spells one or more."""
        self._random = random.Random(seed)
        self._vocab_size, self._context, self._dash = vocab_size, max_model_len, dash
        self._distinct: dict[bytes, bytes] = {}
        self._encoded: dict[tuple[str, str], dict[str, bytes]] = {}
        for path, (plain, traits) in self._routes.items():  # Now, so that making a call costs the client nothing.
            for name, make in {"plain": plain, **traits}.items():
                self._encoded[path, name] = self._encode(make())

    def next(self) -> CostlyCall:
        rng = self._random
        path = rng.choice([*self._routes, "/v1/completions", "/v1/completions", "/v1/chat/completions"])
        known = sorted(self._routes[path][1])
        if rng.random() > _HUGE_SHARE:
            known = [name for name in known if _size(self._encoded[path, name]) < _HUGE_BYTES]
        traits = rng.sample(known, min(rng.randint(2, 4), len(known)))
        fields = dict(self._encoded[path, "plain"])
        for trait in traits:
            wider = fields | self._encoded[path, trait]
            if _size(wider) < _MOST_BYTES - 1024:
                fields = wider
        parts = [part for name, value in fields.items() for part in (b',"%b":' % name.encode(), value)]
        parts = [b"{" + parts[0][1:], *parts[1:], b"}"]
        manner = rng.choices(list(_MANNERS), list(_MANNERS.values()))[0]
        patience = rng.uniform(0, 0.5) if manner == "hangs up" else rng.uniform(1, 8)
        return CostlyCall(path=path, parts=parts, traits=traits, manner=manner, patience=patience)

    def _encode(self, fields: _Fields) -> dict[str, bytes]:
        values = {name: msgspec.json.encode(value) for name, value in fields.items()}
        return {name: self._distinct.setdefault(value, value) for name, value in values.items()}

    @cached_property
    def _routes(self) -> dict[str, tuple[Callable[[], _Fields], dict[str, Callable[[], _Fields]]]]:
        """For each, a plain body and the traits that may be added to it."""
        hello = [{"role": "user", "content": "Hello"}]
        junk: dict[str, Callable[[], _Fields]] = {
            "ten million lists": lambda: {"extra": msgspec.Raw(b"[" + b"[]," * 9_999_999 + b"[]]")},
            "many unknown fields": lambda: {f"x{number}": 0 for number in range(2000)},
        }
        chat_traits = self._conversations("messages") | {"512 tools": self._chat_tools}
        messages_traits = self._conversations("messages") | {"512 tools": self._anthropic_tools}
        return {
            "/v1/completions": (
                lambda: {"prompt": "Hello"},
                junk | self._sampling("stop") | self._choices() | self._prompts("prompt") | self._completion_traits(),
            ),
            "/v1/chat/completions": (
                lambda: {"messages": hello},
                junk
                | self._sampling("stop")
                | self._choices()
                | chat_traits
                | {"logprobs": lambda: {"logprobs": True, "top_logprobs": 20, "prompt_logprobs": 20}},
            ),
            "/v1/responses": (
                lambda: {"input": "Hello"},
                junk | self._sampling("stop") | self._conversations("input") | self._responses_traits(),
            ),
            "/v1/messages": (lambda: {"messages": hello}, junk | self._sampling("stop_sequences") | messages_traits),
            "/v1/messages/count_tokens": (lambda: {"messages": hello}, junk | messages_traits),
            "/v1/embeddings": (
                lambda: {"input": "Hello"},
                junk | self._prompts("input") | {"truncation": lambda: {"truncate_prompt_tokens": 8}},
            ),
            "/tokenize": (
                lambda: {"prompt": "1 " * 100_000},
                junk
                | {
                    "30 MB of text": lambda: {"prompt": "1 " * 15_000_000},
                    "token names": lambda: {"return_token_strs": True},
                    "a long chat": lambda: {"prompt": None} | self._conversations("messages")["100,000 turns"](),
                },
            ),
            "/detokenize": (
                lambda: {"tokens": self._tokens(100_000)},
                junk | {"millions of tokens": lambda: {"tokens": [self._dash] * 4_000_000}},
            ),
        }

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._vocab_size // 4, self._vocab_size), k=count)

    def _sampling(self, stop: str) -> dict[str, Callable[[], _Fields]]:
        return {
            "stops with an emoji": lambda: {stop: [f"\U0001f600{number:04}{'a' * 1015}" for number in range(256)]},
            "stops that nearly match": lambda: {
                stop: ["-" * (700 + number) + "x" for number in range(256)],
                "logit_bias": {self._dash: 100},
            },
            "a bias for every token": lambda: {"logit_bias": dict.fromkeys(range(self._vocab_size), 0.5)},
            "an ambiguous grammar": lambda: {"structured_outputs": {"grammar": _AMBIGUOUS}, "ignore_eos": True},
            "a slow regex": lambda: {"structured_outputs": {"regex": "a?" * 100_000}},
            "a wide choice": lambda: {"structured_outputs": {"choice": [f"c{number}" for number in range(30_000)]}},
            "truncation": lambda: {"truncate_prompt_tokens": 8},
            "a long salt": lambda: {"cache_salt": "s" * 5_000_000},
            "a stream": lambda: {"stream": True, "ignore_eos": True},
        }

    def _choices(self) -> dict[str, Callable[[], _Fields]]:
        return {
            "n 1,024": lambda: {"n": 1024},
            "n 200": lambda: {"n": 200, "return_token_ids": True},
            "n 7": lambda: {"n": 7},
            "a whole context of output": lambda: {"max_tokens": self._context, "min_tokens": self._context // 8},
        }

    def _prompts(self, field: str) -> dict[str, Callable[[], _Fields]]:
        return {
            "4,096 prompts": lambda: {field: [self._tokens(8) for _ in range(4096)]},
            "4 prompts": lambda: {field: [self._tokens(8) for _ in range(4)]},
            "many long prompts": lambda: {field: [self._tokens(min(self._context - 32, 2000)) for _ in range(1024)]},
            "a long prompt": lambda: {field: self._tokens(min(self._context - 32, 2000))},
            "30 MB of text": lambda: {field: "1 " * 15_000_000},
        }

    def _conversations(self, field: str) -> dict[str, Callable[[], _Fields]]:
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        return {
            "100,000 turns": lambda: {field: turns * 50_000 + turns[:1]},
            "30 MB of text": lambda: {field: [{"role": "user", "content": "1 " * 15_000_000}]},
            "control tokens": lambda: {field: [{"role": "user", "content": "<|im_start|><|start|><s>" * 100_000}]},
        }

    def _completion_traits(self) -> dict[str, Callable[[], _Fields]]:
        return {
            "echo and logprobs": lambda: {"echo": True, "logprobs": 20},
            "running usage": lambda: {"stream": True, "stream_options": {"continuous_usage_stats": True}},
        }

    def _responses_traits(self) -> dict[str, Callable[[], _Fields]]:
        return {
            "512 tools": lambda: {"tools": [{"type": "function"} | tool for tool in self._functions()]},
            "dropping old turns": lambda: {"truncation": "auto"},
            "much metadata": lambda: {"metadata": {f"k{number}": [] for number in range(500_000)}},
            "logprobs": lambda: {"top_logprobs": 20},
        }

    def _functions(self) -> list[_Fields]:
        properties = {f"p{number}": {"type": "string", "enum": ["a", "b"]} for number in range(40)}
        return [{"name": f"f{n}", "parameters": {"type": "object", "properties": properties}} for n in range(512)]

    def _chat_tools(self) -> _Fields:
        return {"tools": [{"type": "function", "function": tool} for tool in self._functions()]}

    def _anthropic_tools(self) -> _Fields:
        return {"tools": [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in self._functions()]}


def _size(fields: dict[str, bytes]) -> int:
    return sum(map(len, fields.values()))
