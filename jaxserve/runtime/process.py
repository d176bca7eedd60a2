"""The core as a child process: import everything, wait for Start, serve, and never outlive the front."""

import asyncio
import contextlib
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
from functools import partial
from typing import Any, NoReturn

import msgspec

from jaxserve.errors import StartupError
from jaxserve.protocol import framing
from jaxserve.protocol.host_messages import Follow, Order
from jaxserve.protocol.messages import Alive, Refused, StandingBy, Start, ToFront, frame
from jaxserve.runtime.core import Core, Device
from jaxserve.runtime.multihost.follower import Follower
from jaxserve.runtime.multihost.leader import lead
from jaxserve.telemetry.logs import configure_logging
from jaxserve.telemetry.tracing import Trace

type Starter = Callable[[Start, Callable[[ToFront], None]], Device]

_PR_SET_PDEATHSIG = 1


def main(load_starter: Callable[[], Starter], core_class: type[Core] = Core) -> None:
    """The command line is the channel's descriptor, that of the crash log, and the front's process id."""
    channel_fd, crash_log_fd, front_pid = map(int, sys.argv[1:])
    _die_with(front_pid)
    faulthandler.enable(crash_log_fd)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Dumping gigabytes would hold the device, and prompts.
    configure_logging(logging.INFO)
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)

    is_standby = False

    def send(message: ToFront) -> None:
        nonlocal is_standby
        channel.sendall(frame(message))
        if isinstance(message, StandingBy) and is_standby:
            if not _receive(channel, msgspec.msgpack.Decoder(Start)):
                exit(0)
            is_standby = False

    def exit(status: int, details: str = "") -> NoReturn:
        with contextlib.suppress(OSError):
            os.write(crash_log_fd, details.encode(errors="replace"))
        os._exit(status)  # An orderly exit would wait for the device, which may be stuck.

    try:
        start = import_quickly(load_starter)  # A standby does at least its imports before it is needed.
        message = receive_start(channel)
        if isinstance(message, Follow):
            follower = Follower(start(message.start, send), send, message.scratch)
            gc.freeze()
            follower.follow(partial(_receive, channel, msgspec.msgpack.Decoder(Order)))
        elif message:
            is_standby = message.is_standby
            device = lead(start, message, send, exit) if message.args["nnodes"] > 1 else start(message, send)
            if is_standby:
                send(StandingBy())
            device = replace(device, trace=Trace(message.trace_file, "core"))
            gc.freeze()  # A full collection would otherwise walk all of JAX's objects, in the middle of a step.
            asyncio.run(core_class(channel, device).serve())
    except StartupError as error:
        send(Refused(reason=str(error)))
    except BaseException:
        exit(1, traceback.format_exc())
    exit(0)


def import_quickly[T](load: Callable[[], T]) -> T:
    """Imports leave no garbage worth a collection, and a core shows nothing in a notebook. That saves a fifth."""
    sys.modules.setdefault("IPython", None)  # type: ignore[arg-type]
    gc.disable()
    loaded = load()
    gc.freeze()
    gc.enable()
    return loaded


def receive_start(channel: socket.socket) -> Start | Follow | None:
    channel.sendall(frame(Alive()))
    return _receive(channel, msgspec.msgpack.Decoder(Start | Follow))


def _receive(channel: socket.socket, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    """The next message, or None once the other process has gone."""
    try:
        return decoder.decode(framing.receive(channel))
    except EOFError:
        return None


def _die_with(front_pid: int) -> None:
    if sys.platform == "linux":  # This works even on a process that is stopped, or stuck in a driver.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == front_pid:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
