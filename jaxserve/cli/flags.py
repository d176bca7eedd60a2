"""Command-line flags, derived from the dataclasses in jaxserve.config."""

import argparse
import contextlib
import json
import logging
import os
import re
import typing
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, Literal

from jaxserve.config import EngineArgs, alternatives
from jaxserve.config.vllm_table import SYNONYMS
from jaxserve.errors import StartupError, brief

logger = logging.getLogger(__name__)

CONFIG_FLAG = "--config"


def add_flags(
    parser: argparse.ArgumentParser, declaration: type, *, hidden: bool = False, has_positional: bool = True
) -> None:
    """A value is only converted here. The dataclass checks it, once vLLM's spellings have become ours."""
    groups: dict[str, Any] = {}
    for option in fields(declaration):
        about, kind = option.metadata, alternatives(option.type)[0]
        if about["group"] not in groups:
            groups[about["group"]] = parser.add_argument_group(about["group"])
        group, settings = groups[about["group"]], {"help": about["help"], "default": argparse.SUPPRESS}
        is_positional = option.default is MISSING and has_positional
        if is_positional:
            group.add_argument(option.name, nargs="?", metavar=option.name.upper(), **settings)
        elif option.default not in (None, MISSING):
            settings["help"] += f" Default: {option.default}."
        if hidden or is_positional:
            settings["help"] = argparse.SUPPRESS
        if kind is bool:
            settings["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            settings |= {"metavar": f"{{{','.join(map(str, choices))}}}", "type": type(choices[0])}
        elif typing.get_origin(kind) is list:
            settings |= {"nargs": "+", "action": Texts, "metavar": "TEXT"}
        elif typing.get_origin(kind) is dict:
            settings |= {"type": _counts if option.name == "limit_mm_per_prompt" else json_object, "metavar": "JSON"}
        elif kind is int:
            settings |= {"type": partial(_count_or_synonym, option.name), "metavar": "N"}
        else:
            settings |= {"type": kind, "metavar": {float: "X", str: "TEXT"}[kind]}
        group.add_argument(f"--{option.name.replace('_', '-')}", *filter(None, [about["short"]]), **settings)
    if declaration is EngineArgs:
        meaning = "A YAML file with a line such as `max-model-len: 8192` for each option. The command line wins."
        parser.add_argument(CONFIG_FLAG, metavar="FILE", default=argparse.SUPPRESS, help=meaning)
        parser.epilog = (
            "vLLM's other flags are mapped, accepted with a notice, or refused: see docs/reference/vllm-flags.md."
        )


class Texts(argparse.Action):
    """Several words, or one that is a JSON list. An adapter may be vLLM's {"name": ..., "path": ...}."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        items = listed if len(values) == 1 and isinstance(listed := loose(values[0]), list) else values
        setattr(namespace, self.dest, [self._text(item) for item in items])

    def _text(self, item: Any) -> str:
        parsed = loose(item) if isinstance(item, str) else item
        if self.dest == "lora_modules" and isinstance(parsed, dict):
            return f"{parsed.get('name') or ''}={parsed.get('path') or ''}"
        return item if isinstance(item, str) else json.dumps(item)


def given_options(parsed: argparse.Namespace, declaration: type) -> dict[str, Any]:
    return {option.name: getattr(parsed, option.name) for option in fields(declaration) if option.name in parsed}


def engine_args(parsed: argparse.Namespace) -> EngineArgs:
    if "model" not in parsed:
        raise StartupError("Name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder that holds one.")
    if os.environ.get("VLLM_ATTENTION_BACKEND", "").upper().startswith("DUAL_CHUNK"):
        raise StartupError("VLLM_ATTENTION_BACKEND asks for dual chunk attention, which is not supported. Unset it.")
    args = EngineArgs(**given_options(parsed, EngineArgs))
    notices = vars(parsed).pop("notices", [])
    if unread := sorted(name for name in os.environ if re.fullmatch(r"VLLM_(?!API_KEY$)\w+", name)):
        notices.append(f"Of vLLM's environment variables, only VLLM_API_KEY is read, and not {', '.join(unread)}.")
    if args.enable_expert_parallel and args.data_parallel_size > 1:
        notices.append("Each replica holds every expert. To spread them over all the GPUs, pass -tp in place of -dp.")
    for notice in notices:
        logger.warning("%s", notice)
    return args


def server_command(parsed: argparse.Namespace) -> tuple[str, list[str]]:
    """The model and the flags that pass this command's engine options on to `jaxserve serve`."""
    options = given_options(parsed, EngineArgs)
    model, named = options.pop("model"), {name.replace("_", "-"): value for name, value in options.items()}
    return model, [
        f"--{'' if value else 'no-'}{name}"
        if isinstance(value, bool)
        else f"--{name}={json.dumps(value) if isinstance(value, dict | list) else value}"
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


def _count_or_synonym(option: str, text: str) -> int | str:
    try:
        return text if text.lower() in SYNONYMS.get(option, ()) else count(text)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"must be an integer, such as 4096 or 4K, and is {brief(text)}") from None


def loose(text: str) -> Any:
    """A value of no declared type: JSON, a count such as 32k, or else the text itself."""
    for read in json.loads, count:
        with contextlib.suppress(ValueError, OverflowError, RecursionError):
            return read(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""must be a JSON object, such as '{"key": 1}'""")
    return value


def _counts(text: str) -> dict[str, Any]:
    """JSON, or the form that older model cards have: image=4,video=0."""
    if re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", text):
        return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", text)}
    return json_object(text)


def positive(text: str) -> int:
    if (value := count(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, and is {value}")
    return value
