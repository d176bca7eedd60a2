"""Serve a model over an OpenAI-compatible HTTP API."""

import argparse

from jaxserve.cli.flags import add_flags, engine_args, given_options
from jaxserve.config import EngineArgs, ServerArgs

USAGE = "jaxserve serve MODEL [options]"


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ServerArgs)
    add_flags(parser, EngineArgs)


def run(parsed: argparse.Namespace) -> int:
    args = engine_args(parsed), ServerArgs(**given_options(parsed, ServerArgs))
    from jaxserve.api.server import serve

    return serve(*args)
