"""Measures what one device can do at best. It runs as a process of its own, since the front never imports JAX."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import msgspec


class Peaks(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    bytes_per_second: float
    flops_per_second: float


def measure_peaks(dtype: str) -> Peaks | None:
    """None if the device cannot be shared, as when a server holds all its memory."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run([sys.executable, "-m", __spec__.name, dtype], env=environment, capture_output=True)
    return None if done.returncode else msgspec.json.decode(done.stdout.splitlines()[-1], type=Peaks)


def best_seconds(function: Callable[..., Any], *arguments: Any, calls: int = 1) -> float:
    """The least time that a call takes, after one to warm up. `calls` are queued together, to hide their launch."""
    import jax

    jax.block_until_ready(function(*arguments))
    times = []
    for _ in range(5):
        started = time.perf_counter()
        jax.block_until_ready([function(*arguments) for _ in range(calls)])
        times.append((time.perf_counter() - started) / calls)
    return min(times)


def _measure(dtype: str) -> Peaks:
    """The best of several ways to read 512 MiB, and of several ways to multiply two large matrices."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)  # A CUDA plugin without a GPU is no news.
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    size, calls = (1536, 1) if on_cpu else (8192, 8)
    wide, square = jnp.ones((1 << 15, 1 << 12), jnp.float32), jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda matrix: jnp.dot(matrix, matrix.T, preferred_element_type=jnp.float32))
    reads = [best_seconds(jax.jit(lambda matrix: matrix.sum(-1)), wide, calls=calls)]
    products = [best_seconds(multiply, square, calls=calls)]
    if on_cpu:  # The limit is the machine's, so BLAS and float32 get a try too.
        plain = np.asarray(square, np.float32)
        products += [best_seconds(multiply, jnp.asarray(plain)), best_seconds(np.dot, plain, plain.copy())]
        reads.append(best_seconds(np.dot, np.asarray(wide), np.ones(wide.shape[1], np.float32)))
    return Peaks(
        device=device.device_kind,
        bytes_per_second=wide.nbytes / min(reads),
        flops_per_second=2 * size**3 / min(products),
    )


if __name__ == "__main__":
    print(msgspec.json.encode(_measure(sys.argv[1])).decode())
