"""The real core, with a thread that can profile it and make its device fault. Its steps are untouched."""

import contextlib
import json
import os
import socket
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxserve.bench.gpu_check.probes import socket_path
from jaxserve.protocol.messages import Start, ToFront
from jaxserve.runtime import process
from jaxserve.runtime.core import Device
from jaxserve.runtime.startup import startup


def trapping_kernel(value: jax.Array) -> jax.Array:
    """A trap ends the kernel at once, and touches no memory. CUDA then fails this process alone, for good."""

    @plgpu.inline_mgpu()
    def trap(_: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "trap;", "", has_side_effects=True)

    semantics = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(lambda *_: trap(), out_type=jax.typeof(value), compiler_params=semantics)(value)


class Probe:
    """Each method is an order."""

    def __init__(self) -> None:
        self._traces = Path(f"{socket_path(os.getpid())}.traces")
        self._on_cpu = jax.default_backend() == "cpu"

    def start_profile(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        options.enable_hlo_proto = False
        jax.profiler.start_trace(self._traces, profiler_options=options)

    def stop_profile(self) -> list[tuple[str, float, int]]:
        """Each kernel's name, microseconds and launches, the costliest first."""
        jax.profiler.stop_trace()
        (path,) = self._traces.rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
        path.unlink()
        nanoseconds: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        for plane in profile.planes:
            for line in plane.lines:
                is_stream = plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
                for event in line.events if is_stream or self._on_cpu else ():
                    operation = dict(event.stats).get("hlo_op")
                    if is_stream or operation:
                        # One library kernel serves products of several shapes, which only their operations tell apart.
                        name = (
                            event.name[:100] if operation in (None, event.name) else f"{operation}: {event.name[:100]}"
                        )
                        nanoseconds[name] += int(event.duration_ns)
                        launches[name] += 1
        return [(name, total / 1e3, launches[name]) for name, total in nanoseconds.most_common()]

    def compile_trap(self) -> None:
        """A CPU has no such fault, so a rehearsal aborts instead."""
        self._trap: Callable[[], Any] = os.abort
        if not self._on_cpu:
            value = jnp.zeros(128)
            self._trap = partial(jax.jit(trapping_kernel).lower(value).compile(), value)

    def trap(self) -> None:
        """The error is left for the core's next step to find."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._trap()


def _obey(listener: socket.socket) -> None:
    probe = Probe()
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile() as orders:
            try:
                answer = {"result": getattr(probe, orders.readline().strip())()}
            except Exception:
                answer = {"error": traceback.format_exc()}
            connection.sendall(json.dumps(answer).encode())


def _start(message: Start, send: Callable[[ToFront], None]) -> Device:
    device = startup.start(message, send)
    listener = socket.create_server(socket_path(os.getpid()), family=socket.AF_UNIX)
    threading.Thread(target=_obey, args=[listener], daemon=True).start()
    return device


if __name__ == "__main__":
    process.main(lambda: _start)
