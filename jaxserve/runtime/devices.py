"""Find the devices, and say so when a GPU is there but cannot be used."""

import importlib.metadata
import logging
import os
import re
import sys
from pathlib import Path

import jax

from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

OLDEST_DRIVER = {"cuda12": 525, "cuda13": 580}


def open_devices(args: EngineArgs) -> list[jax.Device]:
    """Start JAX's backend. Until this is called, the process holds no device memory."""
    count, driver = args.tensor_parallel_size, nvidia_driver()
    chosen_by_user = bool(os.environ.get("JAX_PLATFORMS")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if driver is None and not os.environ.get("JAX_PLATFORMS"):
        jax.config.update("jax_platforms", "cpu")
    if driver is None:  # An installed CUDA plugin would log a traceback about the missing driver.
        logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to see both spellings.
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(args.gpu_memory_utilization)
    jax.config.update("jax_num_cpu_devices", count)
    try:
        devices = jax.devices()
    except RuntimeError as error:
        advice = gpu_advice(driver, installed_cuda_plugins()) if driver is not None else ""
        raise StartupError(f"JAX found no device: {error} {advice}".strip()) from error
    if devices[0].platform == "cpu" and driver is not None and not chosen_by_user:
        logger.warning("%s Running on the CPU, which is far slower.", gpu_advice(driver, installed_cuda_plugins()))
    if len(devices) < count:
        raise StartupError(f"tensor_parallel_size is {count}, and JAX sees {len(devices)} devices. Lower it.")
    return devices[:count]


def nvidia_driver(root: Path = Path("/")) -> int | None:
    """The driver's major version; 0 for a GPU whose driver does not say; None if there is no NVIDIA GPU."""
    version = root / "proc/driver/nvidia/version"
    if version.exists() and (match := re.search(r"\s(\d{3,})\.\d+", version.read_text())):
        return int(match[1])
    signs = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
    return 0 if any((root / sign).exists() for sign in signs) else None


def installed_cuda_plugins() -> list[str]:
    names = {(package.name or "").replace("_", "-") for package in importlib.metadata.distributions()}
    return [extra for extra in OLDEST_DRIVER if f"jax-{extra}-plugin" in names]


def gpu_advice(driver: int, plugins: list[str]) -> str:
    problem = f"This machine has an NVIDIA GPU{f' (driver {driver})' if driver else ''}, and JAX cannot use it."
    if 0 < driver < OLDEST_DRIVER["cuda12"]:
        return f"{problem} Upgrade the driver to {OLDEST_DRIVER['cuda12']} or later."
    extra = "cuda13" if driver >= OLDEST_DRIVER["cuda13"] else "cuda12"
    install = f'pip install "jax[{extra}]" (in a checkout: uv run --extra {extra} ...)'
    if not plugins:
        return f"{problem} Install its CUDA support: {install}."
    if plugins == ["cuda13"] and 0 < driver < OLDEST_DRIVER["cuda13"]:
        return f"{problem} CUDA 13 needs driver 580 or later. Uninstall jax-cuda13-plugin, then {install}."
    return f"{problem} Check that nvidia-smi works, unset LD_LIBRARY_PATH, and complete the install: {install}."


def host_memory() -> int:
    """The machine's bytes, or those of the container that this runs in."""
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), int(text) if text.isdigit() else sys.maxsize)


def memory_limit(device: jax.Device) -> int | None:
    """The bytes that JAX may use on a GPU."""
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")
