"""Gives orders to the core of an engine, which then has to be jaxserve.bench.gpu_check.probed_core.

An ordinary engine never imports that module, so nothing else can give it one.
"""

import json
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from jaxserve.bench.gpu_check.cases import Context
from jaxserve.bench.gpu_check.engines import LLAMA_8B, open_engine
from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE, CoreProcess
from jaxserve.engine.llm import LLM

FOLDER_VARIABLE = "JAXSERVE_PROBE_DIR"

type Order = Literal["start_profile", "stop_profile", "compile_trap", "trap"]


def socket_path(pid: int) -> str:
    return os.path.join(os.environ[FOLDER_VARIABLE], str(pid))


@contextmanager
def open_probed_engine(context: Context) -> Iterator[LLM]:
    """It has the programs of the `engine` part, and so starts from the cache."""
    with tempfile.TemporaryDirectory() as private:
        os.environ[FOLDER_VARIABLE] = private
        os.environ[CORE_MODULE_VARIABLE] = f"{__package__}.probed_core"
        with open_engine(context, LLAMA_8B) as llm:
            yield llm


def core_pid(llm: LLM) -> int:
    core = llm._front.supervisor.launcher.core
    assert isinstance(core, CoreProcess)
    return core.pid


def give(llm: LLM, order: Order) -> Any:
    """The result. A trap has none, and returns once it is launched or the core has gone."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path(core_pid(llm)))
        connection.sendall(f"{order}\n".encode())
        reply = connection.makefile().read()
    if not reply and order == "trap":
        return None
    answer = json.loads(reply) if reply else {"error": "It died."}
    if "error" in answer:
        raise RuntimeError(f"The core failed to {order}.\n{answer['error']}")
    return answer["result"]
