"""The load that every server gets, and the promise that it is held to."""

import math
from typing import Literal

from msgspec import Struct

from jaxserve.bench.workloads import Job, agent_jobs, random_jobs
from jaxserve.errors import StartupError

TAIL = 10
"""A percentile is given only where at least this many requests lie beyond it."""
_RANGE_RATIO = 0.5  # With equal lengths, streams would start and end in waves.


class Plan(Struct, frozen=True, kw_only=True):
    loads: list[float]
    unit: Literal["streams", "requests/s"] = "streams"
    """Requests in flight at once, or Poisson arrivals."""
    input_len: int
    output_len: int
    prefix_len: int = 0
    turns: int = 1
    """Above 1, requests are the turns of conversations, as an agent's are."""
    chat: bool = False
    rounds: int = 3
    percentile: float = 90
    requests_per_stream: int = 3
    """The fewest in a run. With arrivals, a run lasts at least `seconds` instead."""
    seconds: float = 20

    def __post_init__(self) -> None:
        if self.unit not in ("streams", "requests/s"):
            raise StartupError(f'unit must be "streams" or "requests/s", and is {self.unit!r}.')
        if not self.loads or self.loads[0] <= 0 or list(self.loads) != sorted(set(self.loads)):
            raise StartupError(f"loads must be above 0 and rise, and are {self.loads}.")
        if self.unit == "streams" and any(load % 1 for load in self.loads):
            raise StartupError(f'Streams come in whole numbers. For loads of {self.loads}, pass unit="requests/s".')
        if not 50 <= self.percentile < 100:
            raise StartupError(f"percentile must be at least 50 and below 100, and is {self.percentile}.")
        for name, least in ("input_len", 1), ("output_len", 4), ("prefix_len", 0), ("turns", 1), ("rounds", 2):
            if getattr(self, name) < least:
                raise StartupError(f"{name} must be at least {least}, and is {getattr(self, name)}.")

    @property
    def enough(self) -> int:
        """Requests at each load, over all rounds, for the percentile."""
        return math.ceil(round(TAIL * 100 / (100 - self.percentile), 6))

    def requests(self, load: float) -> int:
        """In one round."""
        to_settle = load * self.requests_per_stream * self.turns if self.unit == "streams" else load * self.seconds
        return math.ceil(max(self.enough / self.rounds, to_settle))

    def jobs(self, count: int) -> list[Job]:
        """As text, which every server takes. Each call gives new prompts of the same lengths."""
        if self.turns > 1:
            lengths = {"prefix_len": self.prefix_len, "turn_len": self.input_len, "output_len": self.output_len}
            return agent_jobs(count, turns=self.turns, as_chat=self.chat, seed=None, **lengths)
        jobs = random_jobs(count, self.input_len, self.output_len, range_ratio=_RANGE_RATIO, prefix_len=self.prefix_len)
        return [job.in_words() for job in jobs]

    def name(self, load: float) -> str:
        return "1 stream" if (load, self.unit) == (1, "streams") else f"{load:g} {self.unit}"

    def __str__(self) -> str:
        lengths = f"{self.input_len:,} tokens in and {self.output_len:,} out"
        shape = f"conversations of {self.turns} turns, each with {lengths}"
        if self.turns == 1:
            shape = f"{lengths} on average, give or take half"
        prefix = f", after a shared prefix of {self.prefix_len:,}" if self.prefix_len else ""
        return f"Greedy {'chats' if self.chat else 'completions'} of random words: {shape}{prefix}."


class Slo(Struct, frozen=True, kw_only=True):
    """Limits for the plan's percentile of each time. No request may fail."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2el_ms: float | None = None

    def __post_init__(self) -> None:
        if not self.limits or min(self.limits.values()) <= 0:
            raise StartupError("An SLO needs at least one of ttft_ms, tpot_ms and e2el_ms, above 0.")

    @property
    def limits(self) -> dict[str, float]:
        limits = {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "e2el": self.e2el_ms}
        return {kind: limit for kind, limit in limits.items() if limit is not None}
