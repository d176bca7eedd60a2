"""Serve a model over an OpenAI-compatible HTTP API."""

import argparse
import logging

from jaxserve.cli.flags import add_flags, engine_args, given_options
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.config.vllm import as_flag
from jaxserve.errors import StartupError
from jaxserve.telemetry import logs

logger = logging.getLogger(__name__)

USAGE = "jaxserve serve MODEL [options]"


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServerArgs)
    add_flags(parser, EngineArgs)
    parser.add_argument("--headless", action="store_true", help="Serve no HTTP. A --node-rank above 0 implies it.")


def run(parsed: argparse.Namespace) -> int:
    args, server_args = engine_args(parsed), ServerArgs(**given_options(parsed, ServerArgs))
    if args.node_rank:
        from jaxserve.engine.cores.host_agent import run_agent

        if server_args.log_format:
            logs.set_format(server_args.log_format)
        if unused := sorted(given_options(parsed, ServerArgs).keys() - {"shutdown_timeout", "log_format"}):
            logger.info("Only host 0 serves HTTP, so this one has no use for %s.", ", ".join(map(as_flag, unused)))
        run_agent(args, drain_seconds=server_args.shutdown_timeout)
        return 0
    if parsed.headless:
        raise StartupError("--headless needs a --node-rank above 0, since host 0 takes the requests.")
    from jaxserve.api.server import serve

    return serve(args, server_args)
