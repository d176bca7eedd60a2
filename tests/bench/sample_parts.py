"""Parts that do what a wrong kernel can, without a device."""

import os
import signal
import threading
from pathlib import Path

import numpy as np

from jaxserve.bench.gpu_check.cases import Case


def describe(context):
    yield Case("device", lambda: {"kind": "sample", "peak_gb_per_s": 100.0, "peak_tflop_per_s": 10.0})


def sound(context):
    yield Case("timed", lambda: {"gb_per_s": np.float32(50), "tflop_per_s": 1.0, "pid": os.getpid()})
    yield Case("derived", lambda: {"twice": 2 * context.findings["timed"]["gb_per_s"], "pid": os.getpid()})


def raising(context):
    yield Case("raises", lambda: {}["absent"])


def troubled(context):
    def crash():
        print("last words")
        os.kill(os.getpid(), signal.SIGKILL)

    yield from raising(context)
    yield Case("crashes", crash)
    yield Case("hangs", threading.Event().wait, seconds=2)
    yield Case("passes", dict)


def broken(context):
    yield Case("passes", dict)
    raise ValueError("no more cases")


def kills_the_driver(context):
    yield Case("before", dict)
    yield Case("after", _kill_the_driver if "SAMPLE_REPORT" in os.environ else dict)


def _kill_the_driver():
    while "before" not in Path(os.environ["SAMPLE_REPORT"]).read_text():
        os.sched_yield()
    os.kill(os.getppid(), signal.SIGKILL)
    os._exit(0)


def tile_files(findings, device):
    return {f"tuned/{device['kind']}.json": " ".join(findings)}
