"""Compile programs ahead of time, keep the executables on disk, and count any compilation that comes later."""

import importlib
import logging
import os
import pickle
import platform
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable

from jaxserve.cpu_kernels.targets import processor_features
from jaxserve.files.disk_cache import DiskCache
from jaxserve.files.identity import CODE
from jaxserve.runtime.execution.programs import Lowering

logger = logging.getLogger(__name__)


class Executables:
    """Loads whole executables, which skips tracing and lowering too; JAX's own cache would repeat both."""

    def __init__(self, devices: Sequence[jax.Device], compiler_options: dict[str, Any], *, at_once: int) -> None:
        self._devices = list(devices)
        self._options = compiler_options
        self._at_once = at_once
        self._cache = DiskCache("programs")
        self._environment = describe_environment(self._devices) + repr(compiler_options)
        if self._devices[0].platform == "gpu":
            prepare_to_link_kernels()

    def get(
        self, lowerings: Mapping[str, Lowering], on_each: Callable[[], None], *, in_a_hurry: bool
    ) -> dict[str, Any]:
        """In a hurry, a stored program is read now and linked at its first call, since recovery needs only a few."""
        tracing = threading.Lock()  # XLA compiles in parallel, but Mosaic's lowering must take turns.

        def link_or_compile(name: str, key: str, stored: bytes | None) -> jax.stages.Compiled:
            if stored and (compiled := self._link(stored)):
                return compiled
            with tracing:
                lowered = lowerings[name].lower()
            compiled = lowered.compile(self._options)
            self._store(key, compiled)
            return compiled

        def get_one(name: str) -> Callable[..., Any]:
            key = f"{self._environment}\n{lowerings[name].description}\n{name}"
            stored = self._cache.get(key)
            program = cache(partial(link_or_compile, name, key, stored))
            return (lambda *arguments: program()(*arguments)) if stored and in_a_hurry else program()

        with ThreadPoolExecutor(min(os.cpu_count() or 1, self._at_once)) as pool:
            executables = {}
            for name, compiled in zip(lowerings, pool.map(get_one, lowerings), strict=True):
                executables[name] = compiled
                on_each()
        return executables

    def _link(self, stored: bytes) -> jax.stages.Compiled | None:
        try:
            serialized, in_tree, out_tree = pickle.loads(stored)
            backend = self._devices[0].client
            return serialize_executable.deserialize_and_load(serialized, in_tree, out_tree, backend, self._devices)
        except Exception as error:
            logger.warning("A cached program did not load (%r), and is compiled again.", error)
            return None

    def _store(self, key: str, compiled: jax.stages.Compiled) -> None:
        try:
            self._cache.put(key, pickle.dumps(serialize_executable.serialize(compiled)))
        except Exception as error:
            logger.warning("A program cannot be cached (%r), so start-up and recovery will be slow.", error)


class CompileCounter:
    """Counts what XLA compiles in this process, whoever asks for it, or only what one thread does."""

    def __init__(self, only_on: threading.Thread | None = None) -> None:
        self._count, self._thread = 0, only_on
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def take(self) -> int:
        """The compilations since the last call."""
        count, self._count = self._count, 0
        return count

    def _on_event(self, event: str, duration_secs: float, **_: Any) -> None:
        if self._thread in (None, threading.current_thread()):
            self._count += event == "/jax/core/compile/backend_compile_duration"


def prepare_to_link_kernels() -> None:
    """A stored Mosaic kernel needs its runtime library, and only this import tells XLA where that is."""
    importlib.import_module("jax.experimental.mosaic.gpu")


def describe_environment(devices: list[jax.Device]) -> str:
    features = platform.machine(), processor_features()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_FLAGS")))
    versions = jax.__version__, jaxlib.__version__, flax.__version__, devices[0].client.platform_version
    # XLA divides a CPU's work among the processors that this process may use, and a replica has only some.
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    hardware = features, threads, jax.process_index(), [(device.id, device.device_kind) for device in devices]
    return repr((CODE, versions, hardware, settings))
