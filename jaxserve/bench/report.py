"""A benchmark's result, as versioned JSON and as a table. docs/reference/performance.md defines each figure."""

import platform
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Self

import numpy as np
from msgspec import UNSET, Struct, UnsetType
from rich.markup import escape
from rich.table import Table

import jaxserve
from jaxserve.bench.peaks import Peaks
from jaxserve.bench.server_process import Metrics
from jaxserve.bench.stream import Stream


class Percentiles(Struct, frozen=True):
    p50: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: list[float]) -> Self | None:
        return cls(*np.percentile(values, [50, 99, 100]).tolist()) if values else None


class Goal(Struct, frozen=True):
    """A request counts towards goodput if its first token, and its mean time for each later one, are this quick."""

    ttft_seconds: float = 2.0
    tpot_seconds: float = 0.2
    e2el_seconds: float | UnsetType = UNSET

    @classmethod
    def of(cls, limits: Mapping[str, float]) -> Self:
        return cls(**{f"{kind}_seconds": seconds for kind, seconds in limits.items()})

    def is_met(self, stream: Stream) -> bool:
        ends_in_time = self.e2el_seconds is UNSET or stream.e2el <= self.e2el_seconds
        return stream.ttft <= self.ttft_seconds and stream.tpot <= self.tpot_seconds and ends_in_time


class BucketUse(Struct, frozen=True):
    steps: int
    tokens: int


class DeviceUse(Struct, frozen=True, kw_only=True):
    """The least that the work needs: padding and bytes that are read twice count for nothing."""

    device: str
    bytes_per_second: float
    flops_per_second: float
    padding_share: float
    idle_seconds: float
    buckets: dict[int, BucketUse]

    @classmethod
    def between(cls, before: Metrics, after: Metrics, streams: list[Stream], seconds: float) -> Self | None:
        def growth(name: str) -> Counter[str]:
            return Counter(after.by(name, "bucket")) - Counter(before.by(name, "bucket"))

        steps, tokens = growth("jaxserve:steps_total"), growth("jaxserve:computed_tokens_total")
        if not steps:
            return None
        info = after.labels("jaxserve:core_info")
        per_token, per_row, per_pair = (int(info[f"flops_per_{unit}"]) for unit in ("token", "row", "pair"))
        weight_bytes = (per_token + per_row) // 2 * (4 if info["dtype"] == "float32" else 2)
        token_bytes = int(info["pool_bytes"]) / int(info["num_pages"]) / int(info["page_size"])
        contexts = sum(s.output_tokens * (s.prompt_tokens + s.output_tokens / 2) for s in streams)
        pairs = contexts + sum((s.prompt_tokens**2 - s.cached_tokens**2) / 2 for s in streams)
        flops = tokens.total() * per_token + sum(s.output_tokens for s in streams) * per_row + pairs * per_pair
        idle = "jaxserve:device_idle_seconds_total"
        return cls(
            device=info["device"],
            bytes_per_second=(steps.total() * weight_bytes + contexts * token_bytes) / seconds,
            flops_per_second=flops / seconds,
            padding_share=1 - tokens.total() / sum(int(bucket) * count for bucket, count in steps.items()),
            idle_seconds=after[idle] - before[idle],
            buckets={int(size): BucketUse(int(steps[size]), int(tokens[size])) for size in sorted(steps, key=int)},
        )


class Report(Struct, kw_only=True):
    format: str = "jaxserve-bench"
    version: int = 1
    jaxserve_version: str = jaxserve.__version__
    client_machine: str = platform.platform()
    model: str
    settings: dict[str, Any] = {}
    seconds: float
    completed: int
    failed: int
    errors: dict[str, int]
    """The commonest messages, and how many requests got each."""
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    requests_per_second: float
    goal: Goal
    goodput: float
    """Requests a second that met the goal."""
    ttft_seconds: Percentiles | None
    itl_seconds: Percentiles | None
    request_seconds: Percentiles | None
    device_use: DeviceUse | None = None
    peaks: Peaks | None = None
    """Of all the engine's devices together."""

    @classmethod
    def of(cls, model: str, streams: list[Stream], goal: Goal) -> Self:
        seconds = max(s.ended_at for s in streams) - min(s.started_at for s in streams)
        problems = [stream.problem for stream in streams]
        done = [stream for stream, problem in zip(streams, problems, strict=True) if not problem]
        prompt, output = sum(s.prompt_tokens for s in done), sum(s.output_tokens for s in done)
        return cls(
            model=model,
            seconds=seconds,
            completed=len(done),
            failed=len(streams) - len(done),
            errors=dict(Counter(filter(None, problems)).most_common(5)),
            prompt_tokens=prompt,
            cached_tokens=sum(s.cached_tokens for s in done),
            output_tokens=output,
            prompt_tokens_per_second=prompt / seconds,
            output_tokens_per_second=output / seconds,
            requests_per_second=len(done) / seconds,
            goal=goal,
            goodput=sum(map(goal.is_met, done)) / seconds,
            ttft_seconds=Percentiles.of([stream.ttft for stream in done]),
            itl_seconds=Percentiles.of([later - earlier for s in done for earlier, later in pairwise(s.chunk_times)]),
            request_seconds=Percentiles.of([s.ended_at - s.started_at for s in done]),
        )

    def table(self) -> Table:
        table = Table(show_header=False, title=as_text(self.model))
        table.add_row("Requests", f"{self.completed:,} completed and {self.failed:,} failed in {self.seconds:.1f} s")
        table.add_row("Output tokens", f"{self.output_tokens_per_second:,.1f} a second")
        cached = f"{self.cached_tokens / max(self.prompt_tokens, 1):.0%} from the cache"
        table.add_row("Prompt tokens", f"{self.prompt_tokens_per_second:,.1f} a second, {cached}")
        goal = f"TTFT {1e3 * self.goal.ttft_seconds:g} ms, TPOT {1e3 * self.goal.tpot_seconds:g} ms"
        if self.goal.e2el_seconds is not UNSET:
            goal += f", E2EL {1e3 * self.goal.e2el_seconds:g} ms"
        table.add_row("Goodput", f"{self.goodput:.2f} of {self.requests_per_second:.2f} requests a second ({goal})")
        for name, times in (
            ("Time to first token", self.ttft_seconds),
            ("Time between tokens", self.itl_seconds),
            ("Whole request", self.request_seconds),
        ):
            if times:
                table.add_row(name, f"p50 {1e3 * times.p50:,.1f} ms, p99 {1e3 * times.p99:,.1f} ms")
        table.add_section()
        self.add_device_and_errors(table)
        return table

    def add_device_and_errors(self, table: Table) -> None:
        if use := self.device_use:
            for name, field, unit in ("Memory", "bytes_per_second", "GB/s"), ("Compute", "flops_per_second", "GFLOP/s"):
                rate, peak = getattr(use, field), getattr(self.peaks, field, None)
                limit = f"{rate / peak:.0%} of the measured {peak / 1e9:,.1f}" if peak else "peak not measured"
                table.add_row(name, f"{rate / 1e9:,.1f} {unit}, {limit}")
            table.add_row("Padding", f"{use.padding_share:.1%} of the tokens computed")
            table.add_row("Device idle", f"{use.idle_seconds:.2f} s ({use.idle_seconds / self.seconds:.1%})")
        else:
            table.add_row("Device", "The server reported no steps.")
        for message, count in self.errors.items():
            table.add_row(f"{count:,} failed", as_text(message))


def as_text(text: str) -> str:
    """Another server's words must not act as markup or as terminal codes."""
    return escape("".join(letter if letter.isprintable() else " " for letter in text))
