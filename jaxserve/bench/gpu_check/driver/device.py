"""Describes this machine's device, and measures its peaks."""

import os
import shutil
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

from jaxserve.bench.gpu_check.cases import Case, Context, Finding
from jaxserve.bench.peaks import measure_peaks
from jaxserve.files.identity import CODE


def describe(context: Context) -> Iterator[Case]:
    yield Case("device", partial(_describe, is_rehearsal=context.is_rehearsal), seconds=120)


def _describe(*, is_rehearsal: bool) -> Finding:
    # JAX then states all of the card's memory as its limit, and takes none of it.
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="1")
    import jax

    device = jax.devices()[0]
    if device.platform == "cpu" and not is_rehearsal:
        return {"problem": "JAX has no GPU that works. `jaxserve doctor` says why, and --rehearse uses the CPU."}
    peaks = measure_peaks("bfloat16")
    if peaks is None:
        return {"problem": "A plain product failed. `python -m jaxserve.bench.peaks bfloat16` says why."}
    return {
        "kind": device.device_kind,
        "compute_capability": None if is_rehearsal else int(device.compute_capability.replace(".", "")),
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "peak_gb_per_s": peaks.bytes_per_second / 1e9,
        "peak_tflop_per_s": peaks.flops_per_second / 1e12,
        "processors": os.cpu_count(),
        "jax": version("jax"),
        "flax": version("flax"),
        "platform": device.client.platform_version,
        "ptxas": shutil.which("ptxas"),
        "code": CODE,
    }
