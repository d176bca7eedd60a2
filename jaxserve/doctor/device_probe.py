"""Tries JAX as a core would, for `jaxserve doctor`, which runs this in a process that may crash or hang.

It prints one finding a line, and announces each step before taking it.
"""

import os
import resource
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from jaxserve.config import EngineArgs
from jaxserve.config.machine import host_memory, usable_processors
from jaxserve.errors import StartupError

if TYPE_CHECKING:
    import jax

PREFIX = "jaxserve finding: "
# One GPU's share of Llama 3.1 8B's attention.
_SHAPE: dict[str, Any] = {"kv_heads": 8, "group": 4, "head_dim": 128, "page_size": 16}


class Finding(msgspec.Struct, frozen=True):
    subject: str
    state: str
    fix: str = ""
    is_pending: bool = False
    """The step is about to be taken, and `fix` is for the case that it never ends."""


def probe() -> Iterator[Finding]:
    reinstall = "Install jax and jaxlib again, in a new environment. On x86, they need a CPU with AVX."
    yield Finding("JAX", "importing", reinstall, is_pending=True)
    import jax

    from jaxserve.runtime.startup import devices

    driver, plugins = devices.nvidia_driver(), devices.installed_cuda_plugins()
    yield Finding("NVIDIA driver", "none" if driver is None else str(driver or "of an unknown version"))
    advice = reinstall if driver is None else devices.gpu_advice(driver, plugins)
    yield Finding("Devices", "looking for them", advice, is_pending=True)
    try:
        [first] = devices.open_devices(EngineArgs("none"))
    except StartupError as error:
        yield Finding("Devices", "none", " ".join(str(error).split()))
        return
    memory = host_memory() if first.platform == "cpu" else devices.memory_limit(first) or 0
    found = f"{len(jax.devices())} x {first.device_kind}, with {memory / 2**30:.1f} GiB to use"
    yield Finding("Devices", found)

    yield Finding("Devices", "multiplying two matrices", advice, is_pending=True)
    ones = jax.numpy.ones((128, 128), jax.numpy.bfloat16)
    if not ((ones @ ones) == 128).all():
        yield Finding("Devices", "a product of matrices is wrong", advice)
    yield from _kernels(first)


def _cpu_kernels() -> Finding:
    from jaxserve.cpu_kernels.library import open_library
    from jaxserve.cpu_kernels.targets import runnable_targets

    problem = "they need AVX2 or NEON"
    for target in runnable_targets():
        try:
            open_library(target)
        except OSError as error:
            problem = str(error)
        else:
            return Finding("Kernels", f"native, for {target.name}, on {usable_processors()} threads")
    return Finding("Kernels", "XLA, which is slower", f"The native kernels cannot be used: {problem}.")


def _kernels(device: "jax.Device") -> Iterator[Finding]:
    if device.platform != "gpu":
        yield _cpu_kernels()
        return
    fix = "Serving falls back on XLA, which is slower. `python -m jaxserve.bench.gpu_check` tells more."
    yield Finding("Kernels", "checking Pallas attention", fix, is_pending=True)
    import jax.numpy as jnp

    from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
    from jaxserve.runtime.startup.gpu_checks import fallback_for, find_problem, pallas_for

    if (kernel := pallas_for(device)) is None:
        yield Finding("Kernels", "XLA for attention and for matmul, since this is not an NVIDIA GPU")
        return
    if problem := find_problem(kernel, fallback_for(device), dtype=jnp.bfloat16, pool_dtype=jnp.bfloat16, **_SHAPE):
        yield Finding("Kernels", f"XLA for attention, because of the Pallas kernel: {problem}", fix)
    else:
        yield Finding(
            "Kernels", f"Pallas for attention, which matches its XLA fallback on sm_{kernel.compute_capability}"
        )
    if problem := PallasMatmul(compute_capability=kernel.compute_capability).unsupported(dtype=jnp.bfloat16):
        yield Finding("Kernels", f"XLA for matmul. {problem.rstrip('.')}", fix)
    else:
        yield Finding("Kernels", "Pallas for quantised weights and experts, if it passes its check as a model loads")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # A server may be running on the same GPU.
    for finding in probe():
        print(f"\n{PREFIX}{msgspec.json.encode(finding).decode()}", flush=True)
    sys.stderr.flush()
    os._exit(0)  # An orderly exit would wait for the device, which may be stuck.
