"""The server's life: take the port, start the engine, serve, drain, and exit with an honest status."""

import asyncio
import contextlib
import gc
import logging
import math
import resource
import signal
import socket
import ssl
import sys
import time
from functools import partial
from types import FrameType

import uvicorn
from fastapi import FastAPI

from jaxserve.api.app import build_app
from jaxserve.api.http.connection import LimitedProtocol
from jaxserve.api.http.listener import Address, bind, listen, tls_context
from jaxserve.api.service import Service
from jaxserve.api.spans import find_exporter
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.engine.front import Front
from jaxserve.errors import StartupError
from jaxserve.telemetry import logs

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2


def serve(engine_args: EngineArgs, args: ServerArgs) -> int:
    """Run until a signal or until no core will start. Returns the exit status."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Until there are requests, there is nothing to drain.
    with contextlib.suppress(ValueError, OSError):  # Every waiting request holds a descriptor.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if (args.lora_modules or args.enable_lora_loading) and not engine_args.enable_lora:
        raise StartupError("lora_modules and enable_lora_loading need enable_lora.")
    if args.log_format:
        logs.set_format(args.log_format)
    if args.otlp_traces_endpoint:
        find_exporter(args.otlp_traces_endpoint)  # Raises now, and not once the model has loaded.
    tls = tls_context(args)
    logs.configure_for_serving()
    with contextlib.ExitStack() as stack:
        addresses = _addresses(args)
        listeners = [stack.enter_context(bind(address)) for address in addresses]
        front = stack.enter_context(contextlib.closing(Front(engine_args)))
        service = Service(front, args)
        metrics_address = listeners[1].getsockname()[:2] if args.metrics_port is not None else None
        server = _Server(build_app(service, args, metrics_address), service, args, tls)
        for listener, address in zip(listeners, addresses, strict=True):
            listen(listener, address, server.config.backlog)
        _describe(front)
        if dialect := service.context.dialect:
            logger.info("The tool call parser is %s, and the reasoning parser is %s.", *dialect.parser_names)
        if metrics_address:
            logger.info("Metrics need no key at %s/metrics", _url(addresses[1].host, listeners[1], tls))
        logger.info("Serving at %s", _url(args.host, listeners[0], tls))
        service.readers.start()  # Last, since its imports would slow the rest down.
        gc.freeze()
        server.run(listeners)
        return server.status


def _describe(front: Front) -> None:
    info, replicas = front.info, front.args.data_parallel_size
    sizes = f"a context of {info.max_model_len:,} tokens, a pool of {info.num_pages:,} pages"
    if not info.pool_bytes:
        sizes = f"no cache, steps of {info.max_num_batched_tokens:,} tokens"
    logger.info(
        "%s on %s in %s, with %s attention: %s and %d sequences at once.%s",
        *(front.args.model, info.device, info.dtype, info.attention_backend, sizes, info.max_num_seqs),
        f" That is in each of {replicas} replicas." if replicas > 1 else "",
    )


def _addresses(args: ServerArgs) -> list[Address]:
    """The API's, and then that of the metrics, if they have one."""
    addresses = [Address(args.host, args.port)]
    if args.metrics_port is not None:
        host = args.metrics_host or "127.0.0.1"
        addresses.append(Address(host, args.metrics_port, "--metrics-port or --metrics-host"))
    return addresses


def _url(host: str, listener: socket.socket, tls: ssl.SSLContext | None) -> str:
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, service: Service, args: ServerArgs, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            http=partial(LimitedProtocol, app.state.access.report_unreadable),  # type: ignore[arg-type]
            ws="none",
            # What uvicorn says at info, of starting and stopping, we have said already.
            log_level="warning" if args.uvicorn_log_level == "info" else args.uvicorn_log_level,
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # Longer than clients and load balancers keep theirs, so that they close first.
            timeout_graceful_shutdown=5,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.status = 0
        self._service, self._drain_seconds, self._deadline = service, args.shutdown_timeout, math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._deadline = 0 if self._service.is_draining else time.monotonic() + self._drain_seconds
        self._service.is_draining = True

    def _drop_connections(self) -> None:
        """Those of clients that have stopped sending or reading."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def on_tick(self, counter: int) -> bool:
        service, front = self._service, self._service.front
        if failure := front.replicas.failure:
            logger.error("Exiting. %s", failure)
            self.status = 1
            return True
        if counter % 10 == 0:
            service.readers.end_idle_readers()
            service.budget.return_freed_memory()
        if service.is_draining:
            if not service.num_calls or time.monotonic() > self._deadline:
                front.close()  # Whoever is left gets an error, and not a stream that merely stops.
                service.close()
                asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._drop_connections)
                return True
            if counter % 50 == 0:
                logger.info("Draining %d calls. Signal again to stop at once.", service.num_calls)
        return await super().on_tick(counter)
