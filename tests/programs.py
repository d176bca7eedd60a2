"""Other people's servers, run on loopback for the length of a test."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest

from tests.engines import wait_until


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def program_that_ci_has(*names):
    """The first that is there. `.ci/run` installs these, so there a missing one is a failure."""
    found = next(filter(None, map(shutil.which, names)), None)
    give_up = pytest.fail if os.environ.get("JAXSERVE_CI") else pytest.skip
    return found or give_up(f"needs {names[0]} on PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(command, ready_url):
    def is_ready():
        assert process.poll() is None, f"{command[0]} exited."
        time.sleep(0.2)
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(ready_url).status_code == 200

    with subprocess.Popen(command) as process:
        try:
            wait_until(is_ready)
            yield
        finally:
            process.kill()
