"""What a sweep shows against an SLO: in words, as a table, as a chart, and as files to send."""

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jinja2
import msgspec

from jaxserve.bench.sweep.pictures import Picture, throughput_against_latency
from jaxserve.bench.sweep.plan import Slo
from jaxserve.bench.sweep.points import Point, highest_load, points_of
from jaxserve.bench.sweep.rounds import Results

_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
_TOLERATED_SHARE = 0.02
"""Of tokens, by which one server's work may differ from another's without a warning."""
_BUSY_CLIENT = 0.85


@dataclass(frozen=True, repr=False)
class Findings:
    results: Results
    slo: Slo

    @cached_property
    def points(self) -> dict[str, list[Point]]:
        return points_of(self.results)

    @cached_property
    def chart(self) -> Picture:
        return throughput_against_latency(self.points, self.results.plan, self.slo)

    def verdicts(self) -> Iterator[str]:
        plan = self.results.plan
        limits = " and ".join(f"{kind.upper()} within {limit:,g} ms" for kind, limit in self.slo.limits.items())
        yield f"The SLO is {limits} at p{plan.percentile:g}, with no request failing."
        for server, points in self.points.items():
            best = highest_load(points, self.slo)
            if not best:
                yield f"{server} misses it at the lowest load, {plan.name(points[0].load)}."
                continue
            rate = f"{best.throughput.value:,.0f} output tokens a second"
            doubt = "" if best.meets(self.slo, in_every_round=True) else " A round missed it there."
            more = " That is the highest load tried." if best is points[-1] else ""
            yield f"{server} meets it up to {plan.name(best.load)}, with {rate}.{doubt}{more}"
        if plan.unit == "streams":  # With arrivals, throughput is the offered load until a server falls behind.
            yield from self._peaks()

    def _peaks(self) -> Iterator[str]:
        peaks = {server: max(point.throughput for point in points) for server, points in self.points.items()}
        (first, ours), *others = peaks.items()
        for server, theirs in others:
            if theirs.value:
                overlap = ours.low <= theirs.high and theirs.low <= ours.high
                doubt = " Their rounds overlap, so that may be noise." if overlap else ""
                ratio = ours.value / theirs.value
                yield f"At its best, {first} has {ratio:.2f} times the throughput of {server}.{doubt}"

    def warnings(self) -> Iterator[str]:
        """Whatever makes the comparison unequal."""
        prompt_lengths = {}
        for server, points in self.points.items():
            for message, count in sum((point.errors for point in points), Counter[str]()).most_common(3):
                yield f"{count:,} requests to {server} failed: {message}"
            made, asked, read = (
                sum(point.total(name) for point in points)
                for name in ("output_tokens", "asked_tokens", "prompt_tokens")
            )
            if abs(made - asked) > _TOLERATED_SHARE * asked:
                yield f"{server} made {made / asked:.0%} of the tokens asked for. It may not obey ignore_eos."
            if read and not any(point.errors for point in points):
                prompt_lengths[server] = read / sum(point.completed for point in points)
            if any(point.total("client_cpu_seconds") > _BUSY_CLIENT * point.total("seconds") for point in points):
                yield f"This client used nearly a whole core on {server}, which may be faster than it seems."
        if prompt_lengths and max(prompt_lengths.values()) > (1 + _TOLERATED_SHARE) * min(prompt_lengths.values()):
            lengths = ", ".join(f"{length:,.1f} on {server}" for server, length in prompt_lengths.items())
            yield f"The same prompts have different mean lengths in tokens: {lengths}. Check the models and templates."

    def table(self) -> list[list[str]]:
        """With its header first."""
        plan = self.results.plan
        kinds = ["ttft", "tpot", *(["e2el"] if "e2el" in self.slo.limits else [])]
        columns = [(kind, percentile) for kind in kinds for percentile in sorted({50, plan.percentile})]
        times = [f"{kind.upper()} p{percentile:g}, ms" for kind, percentile in columns]
        rows = [["Server", plan.unit.capitalize(), "Requests", "Cached", "Output tokens/s", *times, "SLO"]]
        for server, points in self.points.items():
            for point in points:
                failed = f", and {point.errors.total():,} failed" if point.errors else ""
                cached = point.total("cached_tokens") / max(point.total("prompt_tokens"), 1)
                row = [
                    server,
                    f"{point.load:g}",
                    f"{point.completed:,}{failed}",
                    f"{cached:.0%}",
                    str(point.throughput),
                ]
                row += [str(point.latency(kind, percentile) or "too few") for kind, percentile in columns]
                rows.append([*row, "met" if point.meets(self.slo) else "missed"])
        return rows

    def save(self, folder: str | Path = ".", pictures: Sequence[Picture] = ()) -> Path:
        """Writes one page that needs no other file, and every request's times as JSON beside it. Returns the page."""
        page = Path(folder, f"benchmark-{self.results.date:%Y%m%d-%H%M%S}.html")
        page.parent.mkdir(parents=True, exist_ok=True)
        page.with_suffix(".json").write_bytes(msgspec.json.encode(self.results))
        images = [(picture.caption, base64.b64encode(picture.png).decode()) for picture in (self.chart, *pictures)]
        page.write_text(_TEMPLATES.get_template("report.html").render(findings=self, images=images), encoding="utf-8")
        return page

    def __repr__(self) -> str:
        return "\n".join([*self.verdicts(), *self.warnings()])

    def _repr_html_(self) -> str:
        return _TEMPLATES.get_template("findings.html").render(findings=self)
