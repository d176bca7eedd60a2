"""Check and time the kernels and the whole engine on this machine's GPU, and write a report.

It needs no network, model, tokenizer or web framework. A run ends within 8 minutes, and --resume goes on from there.
The exit status is 1 if a check failed, and otherwise 3 if some are still to run.
"""

import argparse
import importlib
import math
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

from jaxserve.bench.gpu_check.cases import Context, Finding
from jaxserve.bench.gpu_check.driver.messages import Task
from jaxserve.bench.gpu_check.driver.process import run_part
from jaxserve.bench.gpu_check.driver.report import VERSION, Report, as_text, read_report
from jaxserve.bench.gpu_check.driver.schedule import Run
from jaxserve.bench.gpu_check.parts import DESCRIBE_DEVICE, PARTS, RUN_SECONDS, Part
from jaxserve.errors import StartupError
from jaxserve.pallas_kernels import tuning

FAILED = 1
UNFINISHED = 3


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    parsed = parser.parse_args(arguments)
    given = [name for name, value in vars(parsed).items() if value != parser.get_default(name)]
    if (parsed.show or parsed.write_tiles) and len(given) > 1:
        parser.error("--show and --write-tiles each take a report, and no other option.")
    try:
        if parsed.show:
            return _show(read_report(parsed.show))
        if parsed.write_tiles:
            return _write_tiles(read_resumable(parsed.write_tiles))
        return _check(parsed)
    except StartupError as error:
        parser.error(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jaxserve.bench.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("gpu_check.json"), help="The report. Default: %(default)s.")
    add("--seconds", type=float, default=RUN_SECONDS, help="The time that this run has. Default: %(default)s.")
    add_parts = partial(add, action="extend", nargs="+", choices=PARTS, metavar="PART")
    add_parts("--only", help=f"Run these, in this order: {', '.join(PARTS)}.")
    add("--resume", type=Path, metavar="REPORT", help="Keep this report's findings, and run the other cases.")
    add_parts("--again", help="With --resume, drop these parts' findings first.")
    add("--rehearse", action="store_true", help="Try the procedure on the CPU, at small sizes.")
    add("--show", type=Path, metavar="REPORT", help="Print a report. This needs no GPU.")
    add("--write-tiles", type=Path, metavar="REPORT", help="Write its fastest tiles into the package. Nor does this.")
    return parser


def read_resumable(path: Path) -> Report:
    report = read_report(path)
    if report.version != VERSION:
        raise StartupError(f"{path} has version {report.version}, which does not name its cases. Only --show reads it.")
    return report


def _check(parsed: argparse.Namespace) -> int:
    deadline = time.monotonic() + parsed.seconds
    log_path = parsed.output.with_name(f"{parsed.output.name.removesuffix('.json')}.log")
    if not 0 < parsed.seconds < math.inf:
        raise StartupError(f"--seconds must be a positive number, and is {parsed.seconds:g}.")
    if parsed.output.is_dir() or log_path.is_dir() or not os.access(parsed.output.parent, os.W_OK):
        raise StartupError(f"--output cannot be written to {parsed.output}.")
    report = _starting_point(parsed)
    parts = {name: PARTS[name] for name in parsed.only or PARTS}
    with log_path.open("ab" if parsed.resume else "wb", buffering=0) as log:
        device = _describe_device(is_rehearsal=report.rehearsal, deadline=deadline, log=log)
        print(as_text("device", device), flush=True)
        Run(parts=parts, report=report, device=device, deadline=deadline, output=parsed.output, log=log).run()
    print(f"\nThe report is in {parsed.output}, and the log in {log_path}.")
    return _conclude(report, parts)


def _starting_point(parsed: argparse.Namespace) -> Report:
    if not parsed.resume:
        if parsed.again:
            raise StartupError("--again needs --resume. Without that, every part begins anew.")
        return Report(rehearsal=parsed.rehearse)
    report = read_resumable(parsed.resume)
    if report.rehearsal != parsed.rehearse:
        raise StartupError(f"A rehearsal and a real run cannot share a report, as they would {parsed.resume}.")
    for name in parsed.again or ():
        report.forget(name)
    return report


def _describe_device(*, is_rehearsal: bool, deadline: float, log: BinaryIO) -> Finding:
    device: Finding = {}
    task = Task(part=DESCRIBE_DEVICE, context=Context(is_rehearsal=is_rehearsal), seconds=DESCRIBE_DEVICE.seconds)
    run_part(task, deadline=deadline, log=log, on_finding=lambda _, finding: device.update(finding))
    if not device:
        raise StartupError("The time ran out before the device was measured. Raise --seconds.")
    if "problem" in device:
        raise StartupError(f"{device['problem']}\n{device.get('error_tail', '')}".strip())
    return device


def _conclude(report: Report, parts: Mapping[str, Part]) -> int:
    for name, problems in report.problems.items():
        for problem in problems:
            print(f"FAILED: {name}: {problem}")
    unfinished = [name for name in parts if name not in report.parts or not report.parts[name].is_finished]
    if unfinished:
        print(f"Still to run, with --resume: {', '.join(unfinished)}.")
    elif not report.problems:
        print("Every check passed.")
    return FAILED if report.problems else UNFINISHED if unfinished else 0


def _show(report: Report) -> int:
    device = None
    for name, progress in report.parts.items():
        if progress.device != device:
            device = progress.device
            print(as_text("Rehearsed on" if report.rehearsal else "Run on", device))
        print(name)
        for case, finding in progress.findings.items():
            print(f"  {as_text(case, finding)}")
    return _conclude(report, PARTS if report.version == VERSION else {})


def _write_tiles(report: Report) -> int:
    if report.rehearsal:
        raise StartupError("This report is of a rehearsal, which times no GPU's tiles.")
    files: dict[str, str] = {}
    for name, part in PARTS.items():
        if part.is_search and name in report.parts:
            progress = report.parts[name]
            files |= importlib.import_module(part.module).tile_files(progress.findings, progress.device)
    for relative, text in files.items():
        path = tuning.PACKAGE / relative
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        print(f"Wrote {path}.")
    if not files:
        print("The report has no tiles to write.")
    return 0
