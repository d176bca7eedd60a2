"""The server's life: take the port, start the engine, serve, drain, and exit with an honest status."""

import asyncio
import contextlib
import gc
import logging
import math
import resource
import signal
import ssl
import sys
import time
from types import FrameType

import uvicorn

from jaxserve.api.app import build_app
from jaxserve.api.http.connection import LimitedProtocol
from jaxserve.api.http.listener import bind, listen, tls_context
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
    with bind(args) as listener, contextlib.closing(Front(engine_args)) as front:
        service = Service(front, args)
        server, info = _Server(service, args, tls), front.info
        listen(listener, args, server.config.backlog)
        logger.info(
            "%s on %s in %s, with %s attention: a context of %s tokens, a pool of %s pages and %d sequences at once.%s",
            *(engine_args.model, info.device, info.dtype, info.attention_backend),
            *(f"{info.max_model_len:,}", f"{info.num_pages:,}", info.max_num_seqs),
            f" That is in each of {replicas} replicas." if (replicas := engine_args.data_parallel_size) > 1 else "",
        )
        if dialect := service.context.dialect:
            logger.info("The tool call parser is %s, and the reasoning parser is %s.", *dialect.parser_names)
        host = f"[{args.host}]" if ":" in args.host else args.host
        logger.info("Serving at %s://%s:%d", "https" if tls else "http", host, listener.getsockname()[1])
        service.readers.start()  # Last, since its imports would slow the rest down.
        gc.freeze()
        server.run([listener])
        return server.status


class _Server(uvicorn.Server):
    def __init__(self, service: Service, args: ServerArgs, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            build_app(service, args),
            lifespan="off",
            http=LimitedProtocol,
            ws="none",
            log_level="warning",
            log_config=None if logs.is_json() else uvicorn.config.LOGGING_CONFIG,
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
