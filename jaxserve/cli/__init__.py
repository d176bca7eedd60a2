"""The `jaxserve` command. Each subcommand imports what it needs only when it runs, so `--help` is quick."""

import argparse
import importlib
import logging
import pkgutil
import sys
from types import ModuleType

import jaxserve
from jaxserve.cli.flags import with_dashes
from jaxserve.errors import StartupError
from jaxserve.logs import configure_logging


def _commands() -> dict[str, ModuleType]:
    """A command is a module of this package that has a USAGE."""
    modules = {
        found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    }
    return {name.replace("_", "-"): module for name, module in modules.items() if hasattr(module, "USAGE")}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxserve", description=jaxserve.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=jaxserve.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _commands().items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, usage=module.USAGE, allow_abbrev=False
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(with_dashes(sys.argv[1:] if arguments is None else arguments))
    configure_logging(logging.INFO)
    try:
        return parsed.run(parsed)
    except StartupError as error:
        print(f"jaxserve: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
