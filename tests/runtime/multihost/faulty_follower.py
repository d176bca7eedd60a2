"""The real follower, on which a file in its temporary folder, named for a fault, sets the token that brings it on."""

import ctypes
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from jaxserve.runtime import process
from jaxserve.runtime.scheduling.plan import Forward
from jaxserve.runtime.startup import startup


def _is_due(fault, plan, *, once=True):
    path = Path(tempfile.gettempdir(), fault)
    if (is_due := path.exists() and int(path.read_text()) in plan.token_ids) and once:
        path.unlink()
    return is_due


class _Runner:
    def __init__(self, runner):
        self._runner = runner

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def forward(self, plan):
        if _is_due("segfault", plan, once=False):
            ctypes.memset(0, 0, 1)
        if _is_due("hang", plan):
            threading.Event().wait()
        if _is_due("out_of_memory", plan):
            raise MemoryError("injected")
        sample, drafts = self._runner.forward(plan)
        if not _is_due("other_tokens", plan):
            return Forward(sample, drafts)

        def sample_otherwise(masks):
            fetch = sample(masks)
            return lambda: structs.replace(fetch(), tokens=[-5])

        return Forward(sample_otherwise, drafts)


def _start(message, send):
    device = startup.start(message, send)
    return replace(device, runner=_Runner(device.runner))


if __name__ == "__main__":
    process.main(lambda: _start)
