"""One server at one load, over all the rounds."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxserve.bench.sweep.plan import Plan, Slo
from jaxserve.bench.sweep.rounds import Results, Sample


class Spread(NamedTuple):
    """A figure over all rounds, and the lowest and highest that a round gave."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, rounds: list[float]) -> "Spread":
        return cls(value, min(value, *rounds), max(value, *rounds))

    def __str__(self) -> str:
        digits = 0 if self.value >= 100 else 1
        return f"{self.value:,.{digits}f} ({self.low:,.{digits}f} to {self.high:,.{digits}f})"


@dataclass(frozen=True)
class Point:
    plan: Plan
    load: float
    samples: list[Sample]

    def total(self, name: str) -> float:
        return sum(getattr(sample, name) for sample in self.samples)

    @property
    def errors(self) -> Counter[str]:
        return sum((Counter(sample.errors) for sample in self.samples), Counter())

    @property
    def completed(self) -> int:
        return sum(len(sample.milliseconds["ttft"]) for sample in self.samples)

    @property
    def throughput(self) -> Spread:
        """Output tokens a second."""
        rounds = [sample.output_tokens / sample.seconds for sample in self.samples if sample.seconds]
        return Spread.of(self.total("output_tokens") / self.total("seconds"), rounds)

    def latency(self, kind: str, percentile: float | None = None) -> Spread | None:
        """In ms, at the plan's percentile unless another is given. None if too few requests completed."""
        percentile = percentile or self.plan.percentile
        rounds = [sample.milliseconds[kind] for sample in self.samples if sample.milliseconds[kind]]
        pooled = list(chain.from_iterable(rounds))
        if len(pooled) < self.plan.enough:
            return None
        value, *each = (float(np.percentile(times, percentile)) for times in (pooled, *rounds))
        return Spread.of(value, each)

    def meets(self, slo: Slo, *, in_every_round: bool = False) -> bool:
        for kind, limit in slo.limits.items():
            spread = self.latency(kind)
            if not spread or (spread.high if in_every_round else spread.value) > limit:
                return False
        return not self.errors


def points_of(results: Results) -> dict[str, list[Point]]:
    """By server, from the lowest load."""

    def point(server: str, load: float) -> Point:
        return Point(results.plan, load, [s for s in results.samples if (s.server, s.load) == (server, load)])

    return {server: [point(server, load) for load in results.plan.loads] for server in results.servers}


def highest_load(points: list[Point], slo: Slo) -> Point | None:
    """The last before the first miss."""
    highest = None
    for point in points:
        if not point.meets(slo):
            break
        highest = point
    return highest
