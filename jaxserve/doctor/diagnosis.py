"""The checks of `jaxserve doctor`. This process never imports JAX, and nothing here uses the network."""

import contextlib
import importlib.metadata
import os
import platform
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
from packaging.requirements import Requirement

import jaxserve
from jaxserve.config import cache_dir
from jaxserve.doctor import device_probe
from jaxserve.doctor.device_probe import PREFIX, Finding
from jaxserve.engine.cores.process import import_path

_SHOWN = ("jax", "jaxlib", "flax", "transformers", "tokenizers", "huggingface-hub", "llguidance")
_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
LEAST_ROOM = 1 << 30


def diagnose(timeout: float) -> Iterator[Finding]:
    yield from check_versions()
    yield check_folder("Cache", cache_dir(), "set JAXSERVE_CACHE_DIR. Until then every start and recovery compiles")
    yield from _check_hub()
    settings = sorted(name for name in os.environ if name.startswith(("JAX_", "XLA_", "CUDA_VISIBLE_DEVICES")))
    yield Finding("Environment", " ".join(f"{name}={os.environ[name]!r}" for name in settings) or "no settings for JAX")
    yield from check_jax(timeout)


def check_versions() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    yield Finding("jaxserve", f"{jaxserve.__version__}, on Python {platform.python_version()}, {system}")
    versions = {name: version for name in _SHOWN + _PLUGINS if (version := _version(name))}
    yield Finding("Libraries", ", ".join(f"{name} {version}" for name, version in versions.items()))
    for package in "jaxserve", "jax":
        for wanted in map(Requirement, (_version(package) and importlib.metadata.requires(package)) or ()):
            version = _version(wanted.name)
            is_needed = not wanted.marker or wanted.marker.evaluate({"extra": ""})
            if is_needed and not (version and wanted.specifier.contains(version, prereleases=True)):
                state = f"{package} needs {wanted}, and it is {version or 'missing'}"
                yield Finding("Libraries", state, f'pip install "{wanted}"')
    plugins, jaxlib = [name for name in _PLUGINS if name in versions], versions.get("jaxlib")
    if len(plugins) > 1:
        yield Finding("Libraries", "two CUDA plugins are installed", f"Uninstall {' or '.join(plugins)}.")
    for name in plugins:
        if jaxlib and versions[name] != jaxlib:
            fix = f'pip install "jax[{name.split("-")[1]}]=={versions.get("jax", jaxlib)}"'
            yield Finding("Libraries", f"{name} is {versions[name]}, and jaxlib is {jaxlib}", fix)


def check_folder(subject: str, folder: Path, otherwise: str) -> Finding:
    """Writes a byte, since permissions say nothing of quotas and read-only mounts. It leaves no folder behind."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"0")
        room = shutil.disk_usage(nearest).free
    except OSError as error:
        return Finding(subject, f"{folder}: {error.strerror}", f"Make {folder} writable, with room, or {otherwise}.")
    fix = f"Make room in {folder}, or {otherwise}." if room < LEAST_ROOM else ""
    return Finding(subject, f"{folder}, with {room / 2**30:,.1f} GiB free", fix)


def check_jax(timeout: float) -> Iterator[Finding]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", device_probe.__name__],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONPATH": import_path()},
    )
    findings: queue.Queue[Finding | None] = queue.Queue()
    chatter: list[str] = []

    def read() -> None:
        assert process.stdout
        with process.stdout:
            for line in (raw.decode(errors="replace").strip() for raw in process.stdout):
                if line.startswith(PREFIX):
                    findings.put(msgspec.json.decode(line.removeprefix(PREFIX), type=Finding))
                elif line:
                    chatter[:] = [line[:300]]
        findings.put(None)

    threading.Thread(target=read, daemon=True).start()
    step = Finding("JAX", "starting Python", "Install jaxserve again, in a new environment.")
    try:
        while finding := findings.get(timeout=timeout):
            if finding.is_pending:
                step = finding
            else:
                yield finding
        if (status := process.wait(timeout)) < 0:
            yield Finding(step.subject, f"crashed while {step.state}: {signal.strsignal(-status)}", step.fix)
        elif status:
            yield Finding(step.subject, f"failed while {step.state}: {''.join(chatter) or status}", step.fix)
    except (queue.Empty, subprocess.TimeoutExpired):
        yield Finding(step.subject, f"hung for {timeout:g} s while {step.state}", step.fix)
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver cannot be killed.
            process.wait(1)


def _check_hub() -> Iterator[Finding]:
    if not _version("huggingface-hub"):
        return
    from huggingface_hub import constants, get_token

    yield check_folder("Downloads", Path(constants.HF_HUB_CACHE), "pass --download-dir")
    token = "a token" if get_token() else "no token, which gated models need"
    yield Finding(
        "Hub", "offline, by HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else f"{constants.ENDPOINT}, with {token}"
    )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
