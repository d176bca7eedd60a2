"""Command-line flags, derived from the dataclasses in jaxserve.config."""

import argparse
import json
import re
import typing
from dataclasses import MISSING, fields
from typing import Any, Literal

from jaxserve.config import EngineArgs, alternatives
from jaxserve.errors import StartupError


def add_flags(parser: argparse.ArgumentParser, declaration: type) -> None:
    groups: dict[str, Any] = {}
    for option in fields(declaration):
        about, kind = option.metadata, alternatives(option.type)[0]
        if about["group"] not in groups:
            groups[about["group"]] = parser.add_argument_group(about["group"])
        group, settings = groups[about["group"]], {"help": about["help"], "default": argparse.SUPPRESS}
        if option.default is MISSING:
            group.add_argument(option.name, nargs="?", metavar=option.name.upper(), **settings)
            settings["help"] = argparse.SUPPRESS
        elif option.default is not None:
            settings["help"] += f" Default: {option.default}."
        if kind is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is Literal:
            settings |= {"choices": typing.get_args(kind), "type": type(typing.get_args(kind)[0])}
        elif typing.get_origin(kind) is list:
            settings |= {"nargs": "+", "metavar": "TEXT"}
        elif typing.get_origin(kind) is dict:
            settings |= {"type": json_object, "metavar": "JSON"}
        else:
            settings |= {"type": count if kind is int else kind, "metavar": {int: "N", float: "X", str: "TEXT"}[kind]}
        group.add_argument(f"--{option.name.replace('_', '-')}", *filter(None, [about["short"]]), **settings)


def given_options(parsed: argparse.Namespace, declaration: type) -> dict[str, Any]:
    return {option.name: getattr(parsed, option.name) for option in fields(declaration) if option.name in parsed}


def engine_args(parsed: argparse.Namespace) -> EngineArgs:
    if "model" not in parsed:
        raise StartupError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder that holds one.")
    return EngineArgs(**given_options(parsed, EngineArgs))


def server_command(parsed: argparse.Namespace) -> tuple[str, list[str]]:
    """The model and the flags that pass this command's engine options on to `jaxserve serve`."""
    options = given_options(parsed, EngineArgs)
    model, named = options.pop("model"), {name.replace("_", "-"): value for name, value in options.items()}
    return model, [
        f"--{'' if value else 'no-'}{name}"
        if isinstance(value, bool)
        else f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
        for name, value in named.items()
    ]


def with_dashes(arguments: list[str]) -> list[str]:
    """Let underscores stand for dashes in flags' names."""
    return [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), argument) for argument in arguments]


def count(text: str) -> int:
    """An integer, in which k, m and g multiply by powers of 1,000, and K, M and G by powers of 1,024."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** (1 + "kmg".index(match[2].lower())))
    return int(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, such as '{"key": 1}'""")
    return value


def positive(text: str) -> int:
    if (value := count(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, and is {value}")
    return value
