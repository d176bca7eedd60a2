"""Asks NVIDIA's driver what JAX does not tell: its version, and how much of each GPU's memory is free."""

import ctypes
import itertools
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

LIBRARY = "libcuda.so.1"
_OUT_OF_MEMORY = 2
_POLL_SECONDS = 0.05


class Memory(NamedTuple):
    free: int
    total: int


def cuda_version() -> tuple[int, int]:
    """The latest CUDA that the driver supports, or (0, 0) if there is no driver. This opens no GPU."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0, 0
    return version.value // 1000, version.value % 1000 // 10


def count_gpus() -> int:
    """Those that this process may use. 0 if the driver does not work, which JAX then explains."""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return 0
    count = ctypes.c_int()
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def wait_for_memory(count: int, utilization: float, seconds: float, on_progress: Callable[[], None]) -> None:
    """Until that share of each of the first `count` GPUs is free. A killed core's memory may come back late.

    XLA does not wait. It would take less than its share in silence, and still report the whole of it.
    """
    deadline = time.monotonic() + seconds
    for number in range(count):
        for attempt in itertools.count():
            memory = _memory_of(number)
            if memory is None or memory.free >= utilization * memory.total:
                break
            if time.monotonic() >= deadline:
                raise StartupError(
                    f"GPU {number} has {memory.free / 2**30:.1f} of its {memory.total / 2**30:.1f} GiB free, and "
                    f"gpu_memory_utilization {utilization:g} asks for {utilization * memory.total / 2**30:.1f}. "
                    "Lower it, or stop the other processes that nvidia-smi lists."
                )
            if attempt == 0:
                logger.info("Waiting up to %g s for GPU %d's memory to be freed.", seconds, number)
            on_progress()
            time.sleep(_POLL_SECONDS)


def _memory_of(number: int) -> Memory | None:
    """None if the driver will not say. The GPU's primary context is kept, since XLA takes the same one."""
    driver = ctypes.CDLL(LIBRARY)
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    if driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceTotalMem_v2(ctypes.byref(total), device):
        return None
    status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if status == _OUT_OF_MEMORY:
        return Memory(0, total.value)
    if status or driver.cuCtxPushCurrent_v2(context):
        return None
    status = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return None if status else Memory(free.value, total.value)
