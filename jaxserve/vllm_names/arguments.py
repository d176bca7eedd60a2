"""A script's own command line, with the engine's flags in it."""

import argparse
import logging
from dataclasses import MISSING, fields
from typing import Any, Self

from jaxserve import config
from jaxserve.cli.flags import CONFIG_FLAG, add_flags
from jaxserve.cli.parser import Parser

logger = logging.getLogger(__name__)


class FlexibleArgumentParser(Parser):
    """Underscores may stand for dashes. With the engine's flags, it also takes the rest of vLLM's, and --config."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = super().parse_known_args(args, namespace)
        for notice in vars(parsed).pop("notices", ()):
            logger.warning("%s", notice)
        if CONFIG_FLAG in self.flags:  # A script passes all that is left to the engine.
            vars(parsed).pop("config", None)
        return parsed, rest


class EngineArgs(config.EngineArgs):
    __doc__ = config.EngineArgs.__doc__

    @staticmethod
    def add_cli_args[P: argparse.ArgumentParser](parser: P) -> P:
        """A script may read any option, so each has a value. None stands for the default."""
        add_flags(parser, config.EngineArgs, has_positional=False)
        options = fields(config.EngineArgs)
        parser.set_defaults(**{each.name: None if each.default is MISSING else each.default for each in options})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{option.name: getattr(args, option.name) for option in fields(cls) if option.name in args})


AsyncEngineArgs = EngineArgs
