"""What is known of one HTTP call, for its line in the access log. It holds no prompt, output or key."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from starlette.types import Scope

from jaxserve.api.errors import ApiError
from jaxserve.engine.requests.request import Request

_SCOPE_KEY = "jaxserve.record"
_LONGEST_PARAM = 80


@dataclass(slots=True)
class CallRecord:
    arrived_at: float = field(default_factory=time.monotonic)
    status: int | None = None
    key_number: int | None = None
    """Its place among the server's keys, from 1."""
    error: str | None = None
    param: str | None = None
    adapter: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    finish_reasons: Counter[str] = field(default_factory=Counter)
    first_turn_at: float | None = None
    first_token_at: float | None = None

    @staticmethod
    def of(scope: Scope) -> "CallRecord":
        if _SCOPE_KEY not in scope:
            scope[_SCOPE_KEY] = CallRecord()
        return scope[_SCOPE_KEY]

    def add(self, request: Request) -> None:
        """Call it as each of the call's requests ends."""
        if request.sampling.adapter:
            self.adapter = request.sampling.adapter.name
        self.prompt_tokens += len(request.prompt_token_ids)
        self.cached_tokens += request.num_cached_tokens or 0
        self.output_tokens += request.progress
        self.finish_reasons.update(choice.finish_reason or "abort" for choice in request.choices)
        self.first_turn_at = _earlier(self.first_turn_at, request.first_turn_at)
        self.first_token_at = _earlier(self.first_token_at, request.first_token_at)

    def fail(self, error: ApiError) -> None:
        """Its message is not kept, since that may quote the prompt."""
        about = error.body["error"]
        self.error = about["code"] or about["type"]
        self.param = about["param"]

    def fields(self, ended_at: float) -> dict[str, Any]:
        fields: dict[str, Any] = {"status": self.status, "key": self.key_number, "adapter": self.adapter}
        fields |= {"error": self.error, "param": self.param and self.param[:_LONGEST_PARAM]}
        if self.finish_reasons:
            fields["finish"] = ",".join(sorted(self.finish_reasons))
            fields["prompt_tokens"] = self.prompt_tokens
            fields["cached_tokens"] = self.cached_tokens
            fields["output_tokens"] = self.output_tokens
        moments = {"queue_ms": self.first_turn_at, "first_token_ms": self.first_token_at, "total_ms": ended_at}
        for name, moment in moments.items():
            fields[name] = moment and round(1000 * (moment - self.arrived_at), 1)
        return fields


def _earlier(one: float | None, other: float | None) -> float | None:
    return min(filter(None, (one, other)), default=None)
