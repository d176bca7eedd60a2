"""A part's process. Its task comes on standard input, and its argument is the descriptor for its events."""

import faulthandler
import importlib
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from jaxserve.bench.gpu_check.cases import Case, Finding
from jaxserve.bench.gpu_check.driver.messages import TAIL_LETTERS, Began, Ended, Event, Found, Task
from jaxserve.errors import brief


def run_cases(task: Task, send: Callable[[Event], None]) -> Ended:
    stop_at = time.monotonic() + task.seconds
    part, findings = task.part, task.context.findings
    cases = getattr(importlib.import_module(part.module), part.function)
    has_run_one = False
    for case in cases(task.context):
        if case.name in findings:
            continue
        if has_run_one and time.monotonic() > stop_at:
            return Ended(has_more=True)
        send(Began(case.name, case.seconds))
        finding = findings[case.name] = _run(case)
        send(Found(case.name, finding))
        has_run_one = True
        if finding.get("problem") and not part.starts_engines and not _device_works():
            return Ended(has_more=True)
    return Ended(has_more=False)


def _run(case: Case) -> Finding:
    faulthandler.dump_traceback_later(0.75 * case.seconds)  # So that a hang leaves its stack in the log.
    started = time.monotonic()
    try:
        finding = msgspec.to_builtins(case.run(), enc_hook=_plain, str_keys=True)
    except (Exception, SystemExit) as error:
        details = traceback.format_exc()
        print(details, file=sys.stderr)
        first_line = str(error).strip().partition("\n")[0]
        finding = {"problem": f"{type(error).__name__}: {first_line[:300]}", "error_tail": details[-TAIL_LETTERS:]}
    faulthandler.cancel_dump_traceback_later()
    return finding | {"case_seconds": time.monotonic() - started}


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"A finding holds plain JSON or arrays, and this one holds {brief(value)}.")
    return value.tolist()


def _device_works() -> bool:
    """After a fault in a kernel, CUDA fails every later call of the process."""
    if "jax" not in sys.modules:
        return True
    try:
        return int(sys.modules["jax"].numpy.ones(2).sum()) == 2
    except Exception:
        return False


def main() -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(int(sys.argv[1]), "wb") as events:

        def send(event: Event) -> None:
            events.write(msgspec.json.encode(event) + b"\n")
            events.flush()

        send(run_cases(msgspec.json.decode(sys.stdin.buffer.read(), type=Task), send))


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # An orderly exit would wait for the device, which may be stuck.
