"""Check and time the kernels and the whole engine on this machine's GPU, in under 8 minutes, and write a report.

It needs no network, model, tokenizer or web framework. Each part runs in a process of its own, under a time
limit, so a crash or a hang costs only the rest of that part.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxserve.bench.peaks import Peaks, measure_peaks

type Finding = dict[str, Any]

_TOTAL_SECONDS = 465
# Each part's module and argument, and the most seconds that it may take. Tuning gets whatever is left.
_PARTS = {
    "check": ("kernel_check", "check", 100),
    "time": ("kernel_check", "time", 90),
    "matmul": ("matmul_check", "all", 100),
    "engine": ("engine_check", "full", 270),
    "tune": ("kernel_check", "tune", _TOTAL_SECONDS),
}
_TITLES = {
    "check": "The attention kernel against its XLA fallback",
    "time": "One layer of Llama-3.1-8B's attention; dense is cuDNN's",
    "matmul": "The matmul kernel against its XLA fallback; dense is a 16-bit product with as many weights",
    "engine": "The engine on Llama-3.1-8B's shape, with random weights",
    "tune": "Changes to the tiles in pallas_kernels/attention/gpu_tiles.py",
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxserve.bench.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default="gpu_check.json", help="The report. Default: %(default)s.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, help="Run these parts, each for as long as is left.")
    parser.add_argument("--rehearse", action="store_true", help="Try the procedure on the CPU, at small sizes.")
    parsed, deadline = parser.parse_args(arguments), time.monotonic() + _TOTAL_SECONDS
    if parsed.output.is_dir() or not os.access(parsed.output.parent, os.W_OK):
        parser.error(f"--output cannot be written to {parsed.output}.")
    if parsed.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"
    peaks = measure_peaks("bfloat16")
    if peaks is None or (peaks.device == "cpu" and not parsed.rehearse):
        parser.error('JAX has no GPU that works. Install "jax[cuda12]", or pass --rehearse to try this on the CPU.')

    console, problems = Console(), list[str]()
    console.print(
        f"{peaks.device}: {peaks.bytes_per_second / 1e9:,.0f} GB/s, {peaks.flops_per_second / 1e12:,.2f} TFLOP/s"
    )
    report = {"format": "jaxserve-gpu-check", "version": 1, "jax": version("jax"), "rehearsal": parsed.rehearse}
    report |= {"peaks": peaks, "problems": problems}
    for part in parsed.only or _PARTS:
        module, argument, limit = _PARTS[part]
        seconds = min(_TOTAL_SECONDS if parsed.only else limit, deadline - time.monotonic())
        argument = "rehearsal" if parsed.rehearse and part == "engine" else argument
        findings, ending = run_part([sys.executable, "-m", f"{__package__}.{module}", argument], seconds)
        report[part] = findings = [_with_shares(finding, peaks) for finding in findings]
        if part != "tune":  # A tile that fails, or that there was no time for, is only one less to choose from.
            troubles = [ending, *(finding.get("problem") or finding.get("ours_error") for finding in findings)]
            problems += [f"{part}: {trouble}" for trouble in troubles if trouble]
        elif ending:
            console.print(f"Tuning is incomplete: {ending}", markup=False)
        console.print(_table(f"Rehearsal of: {part}" if parsed.rehearse else _TITLES[part], findings))
        parsed.output.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "Every check passed.")
    print(f"The report is in {parsed.output}.")
    return 1 if problems else 0


def run_part(command: list[str], seconds: float) -> tuple[list[Finding], str | None]:
    """The findings that a process printed, and what went wrong with it, if anything did."""
    ending = None
    with tempfile.TemporaryFile("w+") as output:
        try:
            if status := subprocess.run(command, stdout=output, timeout=max(seconds, 0)).returncode:
                ending = f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            ending = f"it was stopped after {max(seconds, 0):.0f} s; run it alone with --only"
        output.seek(0)
        return [json.loads(line) for line in output if line.startswith("{") and line.endswith("}\n")], ending


def _with_shares(finding: Finding, peaks: Peaks) -> Finding:
    if "gb_per_s" not in finding:
        return finding
    memory, compute = 1e9 * finding["gb_per_s"], 1e12 * finding["tflop_per_s"]
    return finding | {"of_roofline": max(memory / peaks.bytes_per_second, compute / peaks.flops_per_second)}


def _table(title: str, findings: list[Finding]) -> Table:
    columns = list(dict.fromkeys(name for finding in findings for name, value in finding.items() if value is not None))
    table = Table(*(name.replace("_", " ") for name in columns), title=title)
    for finding in findings:
        values = (finding.get(name) for name in columns)
        table.add_row(*(Text(f"{v:,.2f}" if isinstance(v, float) else "" if v is None else str(v)) for v in values))
    return table
