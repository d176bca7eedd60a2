"""Reads the values of the benchmarks' flags."""

import argparse
import ast
import math
import os
import re
from collections.abc import Collection

from jaxserve.cli.flags import count, json_object, positive
from jaxserve.errors import brief, did_you_mean

KEY_VARIABLES = "JAXSERVE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY"
KEY_DEFAULT = f"Default: {', '.join(f'${name}' for name in KEY_VARIABLES[:-1])} or ${KEY_VARIABLES[-1]}."
_TIMES = "ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue"


def key_or_default(key: str | None) -> str | None:
    return key if key is not None else next(filter(None, map(os.environ.get, KEY_VARIABLES)), None)


def natural(text: str) -> int:
    if (value := count(text)) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, and is {value}")
    return value


def count_or_all(text: str) -> int:
    return max(count(text), 0)


def length_or_own(text: str) -> int:
    return -1 if text == "-1" else positive(text)


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError(f"must be a finite number, and is {text}")
    return value


def amount(text: str) -> float:
    if (value := number(text)) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, and is {text}")
    return value


def rate(text: str) -> float:
    if not (value := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, and is {text}")
    return value


def ratio(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, and is {text}")
    return value


def ratios(text: str) -> tuple[float, float]:
    """For input and for output."""
    if not text.lstrip().startswith("{"):
        return ratio(text), ratio(text)
    if (both := json_object(text)).keys() != {"input", "output"}:
        raise argparse.ArgumentTypeError('must be a number, or JSON with "input" and "output"')
    return ratio(str(both["input"])), ratio(str(both["output"]))


def limit(text: str) -> tuple[str, float]:
    """A kind of time, and its seconds."""
    name, _, milliseconds = text.partition(":")
    if name not in ("ttft", "tpot", "e2el") or not 0 <= float(milliseconds or "nan") < math.inf:
        raise argparse.ArgumentTypeError(f"must be ttft:MS, tpot:MS or e2el:MS, and is {text}")
    return name, float(milliseconds) / 1000


def percentiles(text: str) -> list[float]:
    values = [float(word) for word in text.split(",")]
    if not all(0 <= value <= 100 for value in values):
        raise argparse.ArgumentTypeError(f"must be from 0 to 100, and is {text}")
    return values


def kinds_of_time(text: str) -> list[str]:
    return [one_of(_TIMES, word.strip()) for word in text.split(",")]


def one_of(choices: Collection[str], word: str) -> str:
    if word not in choices:
        advice = did_you_mean(word, choices)
        raise argparse.ArgumentTypeError(f"{brief(word)} is not one of {', '.join(choices)}.{advice}")
    return word


def pair(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not (name.strip() and has_value):
        raise argparse.ArgumentTypeError("each must be NAME=VALUE")
    return name.strip(), value.strip()


def header(text: str) -> tuple[str, str]:
    """The value is not quoted in an error, since it may be a key."""
    name, value = pair(text)
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not value.isprintable():
        raise argparse.ArgumentTypeError("each must be a header's name, =, and a value on one line")
    return name, value


def item_limits(text: str) -> dict[str, int]:
    return {kind: natural(str(most)) for kind, most in json_object(text).items()}


def picture_sizes(text: str) -> dict[tuple[int, ...], float]:
    try:
        buckets = ast.literal_eval(text).items()
        sizes = {ast.literal_eval(size) if isinstance(size, str) else size: share for size, share in buckets}
        if all(len(size) == 3 for size in sizes):
            return {tuple(positive(str(side)) for side in size): amount(str(share)) for size, share in sizes.items()}
    except (ValueError, SyntaxError, TypeError, AttributeError):
        pass
    raise argparse.ArgumentTypeError("must give each (height, width, frames) a share, as in {(256, 256, 1): 1.0}")
