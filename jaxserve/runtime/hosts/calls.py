"""A call to the runner as bytes. The types come from `PlanRunner`, so whatever it and `Plan` gain crosses too."""

from functools import cache
from typing import Any, get_type_hints

import msgspec
import numpy as np

from jaxserve.hosts.protocol import Call
from jaxserve.runtime.core import PlanRunner
from jaxserve.runtime.plan import Masks, Plan, StepResult

SAMPLE = "sample"
"""Names the function that the last `forward` returned."""


def pack(method: str, *arguments: Any) -> Call:
    return Call(method=method, arguments=[msgspec.msgpack.encode(each, enc_hook=_from_array) for each in arguments])


def unpack(call: Call) -> list[Any]:
    return [decoder.decode(each) for decoder, each in zip(_decoders(call.method), call.arguments, strict=False)]


def choices(plan: Plan, result: StepResult) -> list[int]:
    """Each host samples and drafts for itself, and computes on with what it got. So these must be the same on all."""
    return [*result.tokens, *(plan.token_ids if plan.draft_counts else ())]


def is_method(name: str) -> bool:
    return not name.startswith("_") and name in vars(PlanRunner)


@cache
def _decoders(method: str) -> list[msgspec.msgpack.Decoder[Any]]:
    if not (method == SAMPLE or is_method(method)):
        raise ValueError(f"A runner has no method {method!r}.")
    hints = {"masks": Masks | None} if method == SAMPLE else get_type_hints(getattr(PlanRunner, method))
    return [msgspec.msgpack.Decoder(kind, dec_hook=_to_array) for name, kind in hints.items() if name != "return"]


def _from_array(value: np.ndarray | np.generic) -> Any:
    return value.item() if isinstance(value, np.generic) else (value.dtype.str, value.shape, value.tobytes())


def _to_array(kind: type, value: Any) -> np.ndarray:
    dtype, shape, content = value
    return np.frombuffer(content, dtype).reshape(shape)
