"""The report: every finding so far, and all that a later run needs in order to go on."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from jaxserve.bench.gpu_check.cases import Finding
from jaxserve.errors import StartupError

FORMAT = "jaxserve-gpu-check"
VERSION = 2
_FIRST_PARTS = "check", "time", "matmul", "engine", "tune"


class Progress(Struct, kw_only=True):
    """Of one part, whose findings are all from one kind of device."""

    device: Finding
    seconds: float = 0.0
    is_finished: bool = False
    findings: dict[str, Finding] = {}


class Report(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    rehearsal: bool
    problems: dict[str, list[str]] = {}
    """By part."""
    parts: dict[str, Progress] = {}

    def forget(self, part: str) -> None:
        self.parts.pop(part, None)
        self.problems.pop(part, None)

    def write(self, path: Path) -> None:
        """Whenever the process is killed, the file is whole."""
        draft = path.with_name(f"{path.name}.draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        os.replace(draft, path)


def read_report(path: Path) -> Report:
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if stored.get("format") != FORMAT:
            raise StartupError(f"{path} is not a report of gpu_check.")
        if stored["version"] not in (1, VERSION):
            raise StartupError(f"{path} has version {stored['version']}, and this reads up to {VERSION}. Upgrade.")
        return _from_version_1(stored) if stored["version"] == 1 else msgspec.convert(stored, Report)
    except (OSError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise StartupError(f"{path} cannot be read as a report: {error!r}.") from error


def _from_version_1(stored: dict[str, Any]) -> Report:
    """Its cases had no names, so they are numbered."""
    peaks = stored["peaks"]
    device = {
        "kind": peaks["device"],
        "peak_gb_per_s": peaks["bytes_per_second"] / 1e9,
        "peak_tflop_per_s": peaks["flops_per_second"] / 1e12,
        "jax": stored["jax"],
    }
    report = Report(version=1, rehearsal=stored["rehearsal"])
    for part in filter(stored.__contains__, _FIRST_PARTS):
        findings = {str(number): finding for number, finding in enumerate(stored[part], 1)}
        report.parts[part] = Progress(device=device, is_finished=True, findings=findings)
    for problem in stored["problems"]:
        part, _, text = problem.partition(": ")
        report.problems.setdefault(part, []).append(text)
    return report


def as_text(name: str, finding: Finding) -> str:
    """One line. Nested values and the tails of errors are left to the report."""
    shown = [
        f"{key} {_rounded(value) if isinstance(value, float) else value}"
        for key, value in finding.items()
        if value is not None and not isinstance(value, list | dict) and key not in ("error_tail", "case_seconds")
    ]
    return f"{name}: {', '.join(shown) or 'passed'}"


def _rounded(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
