"""The `jaxserve` command. Each subcommand imports what it needs only when it runs, so `--help` is quick."""

import importlib
import logging
import pkgutil
import sys
from types import ModuleType

import jaxserve
from jaxserve.cli.parser import Parser
from jaxserve.errors import StartupError, is_disk_full
from jaxserve.telemetry.logs import configure_logging, is_json, set_format


def _commands() -> dict[str, ModuleType]:
    """A command is a module of this package that has a USAGE."""
    modules = {
        found.name: importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    }
    return {name.replace("_", "-"): module for name, module in modules.items() if hasattr(module, "USAGE")}


def build_parser() -> Parser:
    epilog = "`jaxserve COMMAND --help` lists a command's options."
    parser = Parser(prog="jaxserve", description=jaxserve.__doc__, epilog=epilog)
    parser.add_argument("-v", "--version", action="version", version=jaxserve.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _commands().items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, usage=module.USAGE)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: list[str] | None = None) -> int:
    try:
        parsed = build_parser().parse_args((sys.argv[1:] if arguments is None else arguments) or ["--help"])
        configure_logging(logging.INFO)
        if log_format := getattr(parsed, "log_format", None):  # Before the notices about other flags.
            set_format(log_format)
        return parsed.run(parsed)
    except StartupError as error:
        problem = str(error)
    except OSError as error:
        if not is_disk_full(error):
            raise
        problem = f"{error.filename or 'A file'} cannot be written, since the disk is full. Make room, and try again."
    except KeyboardInterrupt:
        return 130
    if is_json():
        logging.getLogger(__name__).error("%s", problem)
    else:
        print(f"jaxserve: error: {problem}", file=sys.stderr)
    return 1
