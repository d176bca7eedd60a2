"""Deals a run's time out among the parts, and records what they find."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from jaxserve.bench.gpu_check.cases import Context, Finding
from jaxserve.bench.gpu_check.driver.messages import Task
from jaxserve.bench.gpu_check.driver.process import BETWEEN_CASES, run_part
from jaxserve.bench.gpu_check.driver.report import Progress, Report, as_text
from jaxserve.bench.gpu_check.parts import Part

_SHORTEST_TURN = 20
"""In fewer seconds, a process would do little but import JAX."""


def next_turn(parts: Mapping[str, Part], report: Report, seconds_left: float) -> tuple[str, float] | None:
    """The part to run now, and for how long it may begin cases. Those with some of their share left come first."""
    for name, share_left in sorted(_unfinished(parts, report), key=lambda each: each[1] <= 0):
        part = parts[name]
        if seconds_left < (part.seconds if part.starts_engines else _SHORTEST_TURN):
            continue
        if part.starts_engines:
            return name, seconds_left
        return name, min(share_left if share_left > 0 else part.seconds, seconds_left)
    return None


def _unfinished(parts: Mapping[str, Part], report: Report) -> Iterator[tuple[str, float]]:
    for name, part in parts.items():
        progress = report.parts.get(name) or Progress(device={})
        if not progress.is_finished:
            yield name, part.seconds - progress.seconds


@dataclass(frozen=True, kw_only=True)
class Run:
    parts: Mapping[str, Part]
    report: Report
    device: Finding
    deadline: float
    output: Path
    log: BinaryIO

    def run(self) -> None:
        for name in self.parts:
            progress = self.report.parts.get(name)
            if progress and not progress.is_finished and progress.device["kind"] != self.device["kind"]:
                print(f"{name} began on a {progress.device['kind']}, so it begins again.")
                self.report.forget(name)
        self.report.write(self.output)
        # However short the run is, the first part gets its turn.
        longest_wait = max(_SHORTEST_TURN, *(part.seconds for part in self.parts.values()))
        turn = next_turn(self.parts, self.report, max(self._seconds_left, longest_wait))
        while turn:
            self._take_turn(*turn)
            turn = next_turn(self.parts, self.report, self._seconds_left)

    @property
    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _take_turn(self, name: str, seconds: float) -> None:
        print(f"\n{name}, with {self._seconds_left:.0f} s left", flush=True)
        self.log.write(f"\n===== {name} =====\n".encode())
        progress = self.report.parts.setdefault(name, Progress(device=self.device))
        context = Context(is_rehearsal=self.report.rehearsal, device=self.device, findings=progress.findings)
        task = Task(part=self.parts[name], context=context, seconds=seconds)
        started = time.monotonic()
        record = partial(self._record, name)
        progress.is_finished = run_part(task, deadline=self.deadline, log=self.log, on_finding=record)
        progress.seconds += time.monotonic() - started
        self.report.write(self.output)

    def _record(self, name: str, case: str, finding: Finding) -> None:
        if finding.get("gb_per_s") and finding.get("tflop_per_s"):
            memory = finding["gb_per_s"] / self.device["peak_gb_per_s"]
            compute = finding["tflop_per_s"] / self.device["peak_tflop_per_s"]
            finding["of_roofline"] = max(memory, compute)
        self.report.parts[name].findings[case] = finding
        is_candidate = self.parts[name].is_search and case != BETWEEN_CASES.name
        if finding.get("problem") and not is_candidate:
            self.report.problems.setdefault(name, []).append(f"{case}: {finding['problem']}")
        self.report.write(self.output)
        print(f"  {as_text(case, finding)}", flush=True)
