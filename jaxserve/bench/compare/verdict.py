"""A comparison's result, as versioned JSON and as a table."""

from collections import Counter
from statistics import fmean
from typing import Any, Self

from msgspec import Struct
from rich.console import Group
from rich.table import Table

from jaxserve.bench.compare.parting import Finding, compare
from jaxserve.bench.compare.replies import Answers, Request
from jaxserve.bench.report import as_text

_MOST_ROWS = 40
_FINE = "same", "near-tie", "both refuse"


class Row(Struct, frozen=True, kw_only=True):
    prompt: int
    route: str
    finding: Finding


class Comparison(Struct, kw_only=True):
    format: str = "jaxserve-compare"
    version: int = 1
    models: list[str]
    settings: dict[str, Any] = {}
    failed: bool
    verdict: str
    mean_gap: float
    largest_gap: float
    rows: list[Row]

    @classmethod
    def of(cls, requests: list[Request], answers: list[Answers], tolerance: float) -> Self:
        first, second = answers
        rows = [
            Row(prompt=request.number, route="chat" if request.is_chat else "text", finding=compare(a, b, tolerance))
            for request, a, b in zip(requests, first.replies, second.replies, strict=True)
        ]
        gaps = [gap for row in rows for gap in row.finding.gaps]
        mean_gap = fmean(gaps or [0])
        problem = _problem(Counter(row.finding.outcome for row in rows), gaps, mean_gap > tolerance / 10)
        return cls(
            models=[first.model, second.model],
            failed=bool(problem),
            verdict=problem or "The model is unchanged, within rounding.",
            mean_gap=mean_gap,
            largest_gap=max(gaps, default=0),
            rows=rows,
        )

    def table(self) -> Group:
        title = as_text(f"A is {self.models[0]}, and B is {self.models[1]}")
        table = Table("Prompt", "Outcome", "Same tokens", "Largest gap", "Where they part", title=title)
        faults_first = sorted(self.rows, key=lambda row: row.finding.outcome in _FINE)
        for row in faults_first[:_MOST_ROWS]:
            finding = row.finding
            gap = f"{max(finding.gaps):.3f}" if finding.gaps else ""
            table.add_row(f"{row.prompt} {row.route}", finding.outcome, str(len(finding.gaps)), gap, _where(finding))
        if len(self.rows) > _MOST_ROWS:
            table.caption = f"--output-json also has the other {len(self.rows) - _MOST_ROWS:,}."
        counts = Counter(row.finding.outcome for row in self.rows)
        shared = sum(len(row.finding.gaps) for row in self.rows)
        return Group(
            table,
            f"Of {len(self.rows):,} requests: {', '.join(f'{count:,} {name}' for name, count in counts.items())}.",
            f"Logprobs of {shared:,} shared tokens differ by {self.mean_gap:.4f} on average, "
            f"and {self.largest_gap:.4f} at most.",
            f"[bold]{self.verdict}",
        )


def _problem(counts: Counter[Any], gaps: list[float], has_drifted: bool) -> str | None:
    if counts["prompt differs"]:
        return "The servers read prompts differently. Check the tokenizer, its BOS and the chat template."
    if counts["differs"] or has_drifted:
        return "The servers differ by more than rounding. Check the weights, their quantisation and the config."
    if counts["failed"]:
        return "Some requests failed, so the comparison is not complete."
    return None if gaps else "The replies share no token, so nothing was compared."


def _where(finding: Finding) -> str:
    if not (parting := finding.parting):
        return as_text(finding.note)
    margins = ["the other is not listed" if margin is None else f"by {margin:.3f}" for margin in parting.margins]
    choices = [
        f"{name} has {token!r}, {margin}" for name, token, margin in zip("AB", parting.tokens, margins, strict=True)
    ]
    return as_text(f"After {parting.after!r}: {'; '.join(choices)}")
