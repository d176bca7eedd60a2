"""Groups of real processes on the loopback address. Host 0's front is the test's own process."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from jaxserve import LLM
from jaxserve.bench.chaos.faults import FaultFolder
from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE
from jaxserve.protocol.secret import VARIABLE
from tests.engines import flags

SECRET = "a secret that only these tests know"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Agent:
    def __init__(self, model, options, rank, folder):
        self.folder = folder / f"host-{rank}"
        self.folder.mkdir(exist_ok=True)
        given = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in options.items()}
        self._command = [sys.executable, "-m", "jaxserve", "serve", str(model), *flags(given)]
        self._command += ["--node-rank", str(rank), "--headless"]
        self.start()

    def start(self):
        own = {
            VARIABLE: SECRET,
            "TMPDIR": str(self.folder),
            CORE_MODULE_VARIABLE: "tests.runtime.multihost.faulty_follower",
        }
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, env=os.environ | own, stdout=log, stderr=log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def follower(self):
        return min(psutil.Process(self.process.pid).children(), key=psutil.Process.create_time)

    def close(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def group_of(model, folder, *, nnodes=2, **options):
    options = {"nnodes": nnodes, "tensor_parallel_size": nnodes, "master_port": free_port()} | options
    options = {name: value for name, value in options.items() if value is not None}
    (folder / "faults").mkdir()
    faults = FaultFolder(folder / "faults")
    with ExitStack() as stack:
        agents = [Agent(model, options, rank, folder) for rank in range(1, nnodes)]
        for agent in agents:
            stack.callback(agent.close)
            stack.callback(lambda agent=agent: print(agent.log))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in (faults.environment | {VARIABLE: SECRET}).items():
            patch.setenv(name, value)
        yield SimpleNamespace(llm=stack.enter_context(LLM(model, **options)), agents=agents, faults=faults)
