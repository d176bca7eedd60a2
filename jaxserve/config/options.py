"""How an option is declared, and how its value is checked against the declaration."""

import math
import os
import types
import typing
from dataclasses import MISSING, field, fields
from typing import Any, Literal

from jaxserve.errors import StartupError, brief, did_you_mean


def option(
    default: Any, description: str, *, group: str, at_least: float | None = None, short: str | None = None
) -> Any:
    metadata = {"help": description, "group": group, "at_least": at_least, "short": short}
    return field(default=default, metadata=metadata, kw_only=default is not MISSING)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type that is not a union."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, kind: Any) -> bool:
    if typing.get_origin(kind) is Literal:
        return value in typing.get_args(kind)
    if isinstance(value, bool):
        return kind is bool
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, typing.get_origin(kind) or kind)


def check_options(args: Any) -> None:
    for declared in fields(args):
        value = getattr(args, declared.name)
        if isinstance(value, os.PathLike):
            setattr(args, declared.name, value := os.fspath(value))
        kinds = alternatives(declared.type)
        if not any(_fits(value, kind) for kind in kinds):
            allowed = " or ".join(
                f"one of {typing.get_args(kind)}" if typing.get_origin(kind) is Literal else kind.__name__
                for kind in kinds
            )
            choices = [str(c) for kind in kinds if typing.get_origin(kind) is Literal for c in typing.get_args(kind)]
            advice = did_you_mean(value, choices) if isinstance(value, str) else ""
            raise StartupError(f"{declared.name} must be {allowed}, and is {brief(value)}.{advice}")
        least = declared.metadata["at_least"]
        if least is not None and value is not None and value < least:
            raise StartupError(f"{declared.name} must be at least {least}, and is {value}.")
