"""Charts as PNG, which a notebook shows and a report holds."""

import io
from dataclasses import dataclass
from typing import Any, Self

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from jaxserve.bench.sweep.plan import Plan, Slo
from jaxserve.bench.sweep.points import Point, Spread

_TITLES = {"ttft": "Time to first token", "tpot": "Time per output token", "e2el": "Whole request"}
_MARKERS = "osD^vP"


@dataclass(frozen=True, repr=False)
class Picture:
    caption: str
    png: bytes

    @classmethod
    def of(cls, figure: Figure, caption: str) -> Self:
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(caption, parse_math=False)
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=100)
        return cls(caption, file.getvalue())

    def __repr__(self) -> str:
        return self.caption

    def _repr_png_(self) -> bytes:
        return self.png


def new_figure(width: float = 8, height: float = 4) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def throughput_against_latency(points: dict[str, list[Point]], plan: Plan, slo: Slo) -> Picture:
    kinds = [kind for kind in _TITLES if kind != "e2el" or kind in slo.limits]
    figure = new_figure(5 * len(kinds), 4.4)
    for place, kind in enumerate(kinds, 1):
        axes = figure.add_subplot(1, len(kinds), place)
        for number, (server, series) in enumerate(points.items()):
            _draw_series(axes, server, series, kind, number)
        if limit := slo.limits.get(kind):
            axes.axhline(limit, color="grey", linestyle="--", label="SLO")
        axes.set(xlabel="Output tokens a second", ylabel=f"{_TITLES[kind]}, p{plan.percentile:g}, ms", yscale="log")
        axes.set_xlim(left=0)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
    for label in figure.axes[0].legend().get_texts():
        label.set_parse_math(False)
    return Picture.of(figure, f"Lower and further right is better. Labels are {plan.unit}, and bars span the rounds.")


def _draw_series(axes: Any, server: str, series: list[Point], kind: str, number: int) -> None:
    known = [(point, latency) for point in series if (latency := point.latency(kind))]
    rates, times = [point.throughput for point, _ in known], [latency for _, latency in known]
    colour = f"C{number}"
    axes.errorbar(
        [rate.value for rate in rates],
        [time.value for time in times],
        xerr=_bars(rates),
        yerr=_bars(times),
        marker=_MARKERS[number % len(_MARKERS)],
        color=colour,
        capsize=3,
        elinewidth=1,
        label=server,
    )
    for point, latency in known:
        place = point.throughput.value, latency.value
        axes.annotate(f"{point.load:g}", place, xytext=(7, -12), textcoords="offset points", color=colour)


def _bars(spreads: list[Spread]) -> list[list[float]]:
    return [[spread.value - spread.low for spread in spreads], [spread.high - spread.value for spread in spreads]]
