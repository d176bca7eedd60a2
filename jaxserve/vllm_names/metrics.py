"""What /metrics shows, as the objects that `get_metrics` returns."""

from dataclasses import dataclass

from jaxserve.api.metrics import build_registry
from jaxserve.engine.front import Front


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: float


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]
    """By position."""


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """By upper bound, each with all that lie below it."""


def read_metrics(front: Front) -> list[Metric]:
    metrics: list[Metric] = []
    for family in build_registry(front, front.args.model).collect():
        if not family.name.startswith(("vllm:", "jaxserve:")):
            continue
        if family.type == "histogram":
            *buckets, count, total = family.samples
            counts = {sample.labels["le"]: int(sample.value) for sample in buckets}
            metrics.append(Histogram(family.name, count.labels, int(count.value), total.value, counts))
        elif family.name.endswith("_per_pos"):
            values = [int(sample.value) for sample in family.samples]
            metrics.append(Vector(family.name, {"model_name": front.args.model}, values))
        else:
            kind = Counter if family.type == "counter" else Gauge
            metrics += [kind(family.name, sample.labels, sample.value) for sample in family.samples]
    return metrics
