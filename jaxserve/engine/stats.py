"""The engine's counters. Only the engine's thread writes them; the API renders them for Prometheus."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from jaxserve.protocol.messages import Cause, StepFinished, StepStarted

# vLLM's bounds, so that a query can add its servers to ours. Finer ones come only before its first, which is harmless.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_NEXT_TOKEN_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.3, 0.5, 0.8),
    *(1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680),
)
_REQUEST_TOKENS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)

_RECOVERY_SECONDS = (0.01, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)


class Histogram:
    """Takes many equal observations at once, which prometheus_client's cannot."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


@dataclass
class ReplicaStats:
    num_running: int = 0
    pages_in_use: int = 0
    requests: int = 0
    """Those that it was given, whether new or moved."""
    restarts: int = 0


@dataclass
class Stats:
    """Of all replicas together."""

    replicas: list[ReplicaStats]

    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    uncached_prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    pictures: int = 0
    """Those of the requests that were answered."""
    pictures_encoded: int = 0
    pictures_reused: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0, abort=0, error=0))
    time_to_first_token: Histogram = field(default_factory=partial(Histogram, _FIRST_TOKEN_SECONDS))
    inter_token_latency: Histogram = field(default_factory=partial(Histogram, _NEXT_TOKEN_SECONDS))
    queue_time: Histogram = field(default_factory=partial(Histogram, _REQUEST_SECONDS))

    # These are observed as a request ends, in engine/requests/accounting.py.
    request_latency: Histogram = field(default_factory=partial(Histogram, _REQUEST_SECONDS))
    prefill_time: Histogram = field(default_factory=partial(Histogram, _REQUEST_SECONDS))
    decode_time: Histogram = field(default_factory=partial(Histogram, _REQUEST_SECONDS))
    inference_time: Histogram = field(default_factory=partial(Histogram, _REQUEST_SECONDS))
    time_per_output_token: Histogram = field(default_factory=partial(Histogram, _NEXT_TOKEN_SECONDS))
    prompt_length: Histogram = field(default_factory=partial(Histogram, _REQUEST_TOKENS))
    uncached_prompt_length: Histogram = field(default_factory=partial(Histogram, _REQUEST_TOKENS))
    output_length: Histogram = field(default_factory=partial(Histogram, _REQUEST_TOKENS))
    longest_output: Histogram = field(default_factory=partial(Histogram, _REQUEST_TOKENS))
    max_tokens: Histogram = field(default_factory=partial(Histogram, _REQUEST_TOKENS))
    num_choices: Histogram = field(default_factory=partial(Histogram, _CHOICES))

    steps: Counter[int] = field(default_factory=Counter)
    """By bucket."""
    computed_tokens: Counter[int] = field(default_factory=Counter)
    """By bucket, without padding."""
    step_tokens: Histogram = field(default_factory=partial(Histogram, _STEP_TOKENS))
    device_idle_seconds: float = 0.0
    compiles_while_serving: int = 0

    restarts: Counter[Cause] = field(default_factory=lambda: Counter(dict.fromkeys(Cause, 0)))
    recovery_time: Histogram = field(default_factory=partial(Histogram, _RECOVERY_SECONDS))
    replayed_tokens: int = 0
    recomputed_tokens: int = 0
    blamed_requests: int = 0
    failed_requests: int = 0
    moved_requests: int = 0
    handed_over_requests: int = 0

    @property
    def pages_in_use(self) -> int:
        return sum(replica.pages_in_use for replica in self.replicas)

    def count_step(self, replica: ReplicaStats, started: StepStarted, finished: StepFinished) -> None:
        self.steps[started.bucket] += 1
        self.computed_tokens[started.bucket] += started.num_tokens
        self.step_tokens.observe(started.num_tokens)
        replica.num_running = finished.num_running
        replica.pages_in_use = finished.pages_in_use
        self.preemptions += finished.preemptions
        self.pictures_encoded += finished.pictures_encoded
        for drafted, accepted in finished.drafts:
            self.drafts += 1
            self.draft_tokens += drafted
            self.accepted_tokens += accepted
            for position in range(drafted):
                self.accepted_by_position[position] += position < accepted
        self.compiles_while_serving += finished.compiles
        self.device_idle_seconds += finished.idle_seconds
