"""Find the devices, and say so when a GPU is there but cannot be used."""

import importlib.metadata
import logging
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import jax

from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.runtime.multihost.distributed import connect_hosts, of_every_host
from jaxserve.runtime.startup import cuda_driver

logger = logging.getLogger(__name__)

OLDEST_DRIVER = {"cuda12": 525, "cuda13": 580}
_FIRST_WAIT_SECONDS = 5
_RECOVERY_WAIT_SECONDS = 45
_PATIENCE = (
    "--xla_gpu_executable_terminate_timeout=3600",
    "--xla_gpu_first_collective_call_terminate_timeout_seconds=3600",
)
"""XLA would abort the process if one GPU lagged 30 or 40 s behind another. It is for the watchdog to judge that."""


def prepare_gpus(args: EngineArgs, graph_flags: list[str]) -> int:
    """Set XLA and the driver up, which takes no memory of a GPU. Returns how many of them this core will open."""
    if not _choose_platform(args):
        return 0
    _set_up_xla(graph_flags)
    count = args.tensor_parallel_size // args.nnodes
    present = cuda_driver.count_gpus()
    if present > count:  # JAX would make a context on each, which takes memory.
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(count))))
    return min(count, present)


def wait_for_gpus(args: EngineArgs, count: int, on_progress: Callable[[], None], *, is_first: bool) -> None:
    """Until their memory is free."""
    seconds = _FIRST_WAIT_SECONDS if is_first else _RECOVERY_WAIT_SECONDS
    cuda_driver.wait_for_memory(count, args.gpu_memory_utilization, seconds, on_progress)


def open_devices(args: EngineArgs) -> list[jax.Device]:
    """Start JAX's backend, and list every host's devices."""
    count, driver = args.tensor_parallel_size // args.nnodes, nvidia_driver()
    seeks_gpus = _choose_platform(args)
    if driver is None:  # An installed CUDA plugin would log a traceback about the missing driver.
        logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    os.environ.pop("XLA_CLIENT_MEM_FRACTION", None)  # JAX refuses to see both spellings.
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(args.gpu_memory_utilization)
    jax.config.update("jax_num_cpu_devices", count)
    if args.nnodes > 1:
        connect_hosts(args)
        # One host that looks for GPUs would wait minutes for another that does not.
        refuse_unless_alike(args, "platform", "GPUs" if seeks_gpus else "a CPU")
    try:
        devices = jax.devices()
    except RuntimeError as error:
        advice = gpu_advice(driver, installed_cuda_plugins()) if driver is not None else ""
        raise StartupError(f"JAX found no device: {error} {advice}".strip()) from error
    check_kind(devices[0], args)
    if args.nnodes > 1:
        return _from_each_host(args, devices, count)
    if len(devices) < count:
        raise StartupError(f"tensor_parallel_size is {count}, and JAX sees {len(devices)} devices. Lower it.")
    return devices[:count]


def _choose_platform(args: EngineArgs) -> bool:
    """Returns whether JAX is going to look for GPUs."""
    if args.device == "cpu" or (nvidia_driver() is None and not os.environ.get("JAX_PLATFORMS")):
        jax.config.update("jax_platforms", "cpu")
    return jax.config.jax_platforms != "cpu" and bool(installed_cuda_plugins())


def _set_up_xla(graph_flags: list[str]) -> None:
    """Its allocator takes our share at once and in one piece, since the pool is a few very large arrays."""
    for name in "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR":
        if os.environ.pop(name, None):
            logger.warning("%s is not used, since gpu_memory_utilization says what memory to take.", name)
    # Of two flags with one name, the later counts.
    flags = [*_PATIENCE, os.environ.get("XLA_FLAGS", ""), *graph_flags]
    os.environ["XLA_FLAGS"] = " ".join(filter(None, flags))


def check_kind(device: jax.Device, args: EngineArgs) -> None:
    if args.device == "auto":
        refuse_an_unchosen_cpu(device, how="pass --device cpu")
    elif (args.device == "cpu") != (device.platform == "cpu"):
        raise StartupError(
            f"device is {args.device}, and JAX runs on {device.device_kind}. `jaxserve doctor` says why."
        )


def refuse_an_unchosen_cpu(device: jax.Device, *, how: str) -> None:
    """Where JAX cannot use a GPU, it takes the CPU in silence."""
    is_chosen = jax.config.jax_platforms == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device.platform == "cpu" and not is_chosen and (driver := nvidia_driver()) is not None:
        raise StartupError(f"{gpu_advice(driver, installed_cuda_plugins())} To run on the CPU instead, {how}.")


def own_devices(devices: list[jax.Device]) -> list[jax.Device]:
    """Those of this host."""
    return [device for device in devices if device.process_index == device.client.process_index()]


def least_memory(args: EngineArgs, devices: list[jax.Device]) -> int | None:
    """The bytes that JAX may use on every GPU of every host."""
    own = min(filter(None, map(memory_limit, own_devices(devices))), default=None)
    return min(filter(None, of_every_host(args, "memory", own)), default=None)


def unused_memory(devices: list[jax.Device]) -> int:
    """What is left of that on the fullest of this host's GPUs. A trainer's arrays may take some."""
    statistics = [device.memory_stats() for device in own_devices(devices)]
    return min(each["bytes_limit"] - each["bytes_in_use"] for each in statistics)


def _from_each_host(args: EngineArgs, devices: list[jax.Device], count: int) -> list[jax.Device]:
    own = own_devices(devices)
    refuse_unless_alike(args, "kind", own[0].device_kind)
    if len(own) < count:
        raise StartupError(
            f"tensor_parallel_size is {args.tensor_parallel_size}, which is {count} devices a host, "
            f"and JAX sees {len(own)} on host {args.node_rank}. Lower it."
        )
    by_host = ([device for device in devices if device.process_index == rank] for rank in range(args.nnodes))
    return [device for some in by_host for device in some[:count]]


def refuse_unless_alike(args: EngineArgs, subject: str, own: str) -> None:
    if len(set(found := of_every_host(args, subject, own))) > 1:
        listed = ", ".join(f"host {rank} has {each}" for rank, each in enumerate(found))
        raise StartupError(f"The hosts' devices must be of one kind, and {listed}.")


def nvidia_driver(root: Path = Path("/")) -> int | None:
    """The driver's major version; 0 for a GPU whose driver does not say; None if there is no NVIDIA GPU."""
    version = root / "proc/driver/nvidia/version"
    if version.exists() and (match := re.search(r"\s(\d{3,})\.\d+", version.read_text())):
        return int(match[1])
    signs = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
    return 0 if any((root / sign).exists() for sign in signs) else None


@cache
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


def memory_limit(device: jax.Device) -> int | None:
    """The bytes that JAX may use on a GPU."""
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")
