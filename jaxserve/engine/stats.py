"""The engine's counters. Only the engine's thread writes them; the API renders them for Prometheus."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from jaxserve.protocol.messages import Cause, StepFinished, StepStarted


class Histogram:
    """Takes many equal observations at once, which prometheus_client's cannot."""

    BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)

    def __init__(self) -> None:
        self.counts = [0] * (len(self.BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(self.BOUNDS, seconds)] += times
        self.total += seconds * times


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
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0, abort=0))
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
    request_latency: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)

    steps: Counter[int] = field(default_factory=Counter)
    """By bucket."""
    computed_tokens: Counter[int] = field(default_factory=Counter)
    """By bucket, without padding."""
    device_idle_seconds: float = 0.0
    compiles_while_serving: int = 0

    restarts: Counter[Cause] = field(default_factory=lambda: Counter(dict.fromkeys(Cause, 0)))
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
        replica.num_running = finished.num_running
        replica.pages_in_use = finished.pages_in_use
        self.preemptions += finished.preemptions
        for drafted, accepted in finished.drafts:
            self.drafts += 1
            self.draft_tokens += drafted
            self.accepted_tokens += accepted
        self.compiles_while_serving += finished.compiles
        self.device_idle_seconds += finished.idle_seconds
