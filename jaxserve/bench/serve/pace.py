"""When each request is due."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxserve.bench.load import arrival_times
from jaxserve.bench.serve.given import Given
from jaxserve.bench.workloads import Job
from jaxserve.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Ramp:
    strategy: str
    start_rps: float
    end_rps: float

    def rates(self, count: int) -> list[float]:
        space = np.linspace if self.strategy == "linear" else np.geomspace
        return space(self.start_rps, self.end_rps, count).tolist()


@dataclass(frozen=True, kw_only=True)
class Pace:
    concurrency: int | None
    rate: float = math.inf
    burstiness: float = 1.0
    ramp: Ramp | None = None
    arrivals: list[float] | None = None
    """None if all are due at once."""

    @classmethod
    def of(cls, given: Given, jobs: list[Job]) -> Self:
        concurrency = given.get("max_concurrency")
        recorded = [job.recorded_at for job in jobs if job.recorded_at is not None]
        if recorded and given.get("self_timed", default=True):
            first = min(recorded)
            return cls(concurrency=concurrency, arrivals=[seconds - first for seconds in recorded])
        rate, ramp = given.get("request_rate", default=math.inf), _ramp(given)
        if ramp and rate != math.inf:
            raise StartupError("--ramp-up-strategy sets the rate. Leave --request-rate out.")
        if not ramp and rate == math.inf:
            return cls(concurrency=concurrency)
        rates = ramp.rates(len(jobs)) if ramp else [rate] * len(jobs)
        # A rate counts requests, so a conversation of several starts less often.
        rates = [rate / (1 + len(job.later_turns)) for rate, job in zip(rates, jobs, strict=True)]
        burstiness = given.get("burstiness", default=1.0)
        arrivals = arrival_times(rates, burstiness=burstiness, seed=given.get("seed", default=0))
        return cls(concurrency=concurrency, rate=rate, burstiness=burstiness, ramp=ramp, arrivals=arrivals)


def _ramp(given: Given) -> Ramp | None:
    if not (strategy := given.get("ramp_up_strategy")):
        return None
    start, end = given.get("ramp_up_start_rps"), given.get("ramp_up_end_rps")
    if not (start and end and start <= end < math.inf):
        raise StartupError("--ramp-up-strategy needs --ramp-up-start-rps, and a --ramp-up-end-rps at least as high.")
    return Ramp(strategy=strategy, start_rps=start, end_rps=end)
