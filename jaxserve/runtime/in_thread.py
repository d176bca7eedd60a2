"""The core as a thread. JAX is its host's, who may have started it already, so none of its settings is changed."""

import asyncio
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

import jax

from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError
from jaxserve.protocol.messages import Refused, Start, frame
from jaxserve.runtime.core import Core, Weights
from jaxserve.runtime.execution.executables import CompileCounter
from jaxserve.runtime.process import receive_start
from jaxserve.runtime.startup import startup
from jaxserve.runtime.startup.devices import check_kind
from jaxserve.telemetry.tracing import Trace


def serve(channel: socket.socket, on_ready: Callable[[Weights | None], None]) -> None:
    if not isinstance(message := receive_start(channel), Start):
        return
    try:
        count = message.args["tensor_parallel_size"]
        devices = jax.local_devices()
        if count > len(devices):
            raise StartupError(f"tensor_parallel_size is {count}, and JAX sees {len(devices)} devices. Lower it.")
        check_kind(devices[0], EngineArgs(**message.args))
        device = startup.start(message, lambda message: channel.sendall(frame(message)), borrowed=devices[:count])
    except StartupError as error:
        channel.sendall(frame(Refused(reason=str(error))))
        return
    on_ready(device.weights)
    own_compiles = CompileCounter(only_on=threading.current_thread())
    device = replace(device, trace=Trace(message.trace_file, "core"), take_compiles=own_compiles.take)
    asyncio.run(Core(channel, device).serve())
