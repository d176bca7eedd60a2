"""The core as a child process: import everything, wait for Start, serve, and never outlive the front."""

import asyncio
import ctypes
import faulthandler
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace

import msgspec

from jaxserve.errors import StartupError
from jaxserve.logs import configure_logging
from jaxserve.messages import Alive, Refused, Start, ToFront, frame
from jaxserve.runtime.core import Core, Device
from jaxserve.tracing import Trace

type Starter = Callable[[Start, Callable[[ToFront], None]], Device]

_PR_SET_PDEATHSIG = 1


def main(load_starter: Callable[[], Starter], core_class: type[Core] = Core) -> None:
    """The command line is the channel's descriptor, that of the crash log, and the front's process id."""
    channel_fd, crash_log_fd, front_pid = map(int, sys.argv[1:])
    _die_with(front_pid)
    faulthandler.enable(crash_log_fd)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Dumping gigabytes would hold the device, and prompts.
    configure_logging(logging.INFO)
    channel, status = socket.socket(fileno=channel_fd), 0
    channel.set_inheritable(False)
    try:
        start = load_starter()  # A standby does its imports here, then waits.
        if message := _receive_start(channel):
            device = start(message, lambda message: channel.sendall(frame(message)))
            device = replace(device, trace=Trace(message.trace_file, "core"))
            gc.freeze()  # A full collection would otherwise walk all of JAX's objects, in the middle of a step.
            asyncio.run(core_class(channel, device).serve())
    except StartupError as error:
        channel.sendall(frame(Refused(reason=str(error))))
    except BaseException:
        os.write(crash_log_fd, traceback.format_exc().encode())
        status = 1
    os._exit(status)  # An orderly exit would wait for the device, which may be stuck.


def _receive_start(channel: socket.socket) -> Start | None:
    channel.sendall(frame(Alive()))
    size = int.from_bytes(channel.recv(4, socket.MSG_WAITALL))
    return msgspec.msgpack.decode(channel.recv(size, socket.MSG_WAITALL), type=Start) if size else None


def _die_with(front_pid: int) -> None:
    if sys.platform == "linux":  # This works even on a process that is stopped, or stuck in a driver.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == front_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
