"""Reads one body: parses, checks, renders and tokenises it, and prices the result. This runs in a reader process."""

import io
import json
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import msgspec

from jaxserve.api.call import Reply
from jaxserve.api.context import Context, HasPicturesError
from jaxserve.api.errors import ApiError
from jaxserve.api.intake.body import parse_object
from jaxserve.api.intake.price import Price, price_of
from jaxserve.api.openai.schema import SamplingFields, parse
from jaxserve.api.post_routes import POST_ROUTES, paths_for
from jaxserve.engine.admission.tasks import require_task
from jaxserve.errors import EngineUnavailableError, InvalidRequestError
from jaxserve.protocol.messages import Adapter
from jaxserve.text.content import PicturePart

MOST_VALUES_KEPT = 400_000
"""The front unpacks these in one go. Token ids and text count for next to nothing, so they are mostly schemas."""
_PLAIN_FIELDS = {
    *SamplingFields.__struct_fields__,
    *("model", "prompt", "messages", "system", "input", "instructions", "tokens", "user", "encoding_format"),
    *("max_completion_tokens", "max_output_tokens", "stream", "stream_options", "priority", "cache_salt"),
    *("logprobs", "top_logprobs", "return_token_ids", "add_special_tokens", "prompt_name", "dimensions"),
}


@dataclass(frozen=True, kw_only=True)
class Task:
    path: str
    tenant: str
    request_id: str
    adapters: dict[str, Adapter]
    grammar_problems: dict[bytes, str]
    """For the grammars that any reader has tried lately, by digest."""
    urls: list[str] | None = None
    """For a reader of pictures: those that were fetched. Their files follow the body."""
    cached_pictures: frozenset[bytes] = frozenset()


@dataclass(kw_only=True)
class Outcome:
    """An error, or the URLs of a body that has pictures, or else the price of the packed reply that follows."""

    error: ApiError | None = None
    urls: dict[str, PicturePart] | None = None
    price: Price | None = None
    traceback: str | None = None
    """Of an error that is the server's fault."""
    notices: list[str] = field(default_factory=list)
    grammar_problems: dict[bytes, str] = field(default_factory=dict)
    is_last: bool = False
    """Whether the reader has grown, and should make way for a fresh one."""


def is_trivial(context: Context, body: bytes) -> bool:
    """Whether reading it takes less than asking a reader would. It has no schema, grammar or control token."""
    try:
        fields = parse_object(body)
    except ApiError:
        return True
    if not fields.keys() <= _PLAIN_FIELDS or context.admission.pooling.template:
        return False
    items = fields.get("input")
    if isinstance(items, list) and any(isinstance(item, dict) for item in items):  # These can bring tools.
        return False
    return not (context.dialect and context.dialect.finds_control_token(json.dumps(fields, ensure_ascii=False)))


def read[T](
    context: Context, task: Task, body: bytes | bytearray, keep: Callable[[Reply | bytes], tuple[T, int]]
) -> tuple[Outcome, T | None]:
    """`keep` gives the form in which the reply is kept, and its size. This raises only MemoryError."""
    notices: list[str] = []
    context = replace(context, adapters=task.adapters, tenant=task.tenant, request_id=task.request_id, notices=notices)
    route = POST_ROUTES[task.path]
    tasks = context.admission.pooling.tasks
    try:
        if route.task:
            require_task(route.task, tasks, paths_for(*tasks))
        answer = route.read(context, parse(body, route.body, context.notify))
        call = None if isinstance(answer, dict) else answer.call
        kept, size = keep(msgspec.json.encode(answer) if isinstance(answer, dict) else answer)
        price = price_of(call, size, admission=context.admission, info=context.info, window=context.window)
    except HasPicturesError as found:
        return Outcome(urls=found.urls, notices=notices), None
    except (ApiError, InvalidRequestError, EngineUnavailableError) as error:
        _raise_if_out_of_memory(error)
        return Outcome(error=ApiError.of(error), notices=notices), None
    except Exception as error:
        _raise_if_out_of_memory(error)
        return Outcome(error=ApiError.unexpected(error), traceback=traceback.format_exc(), notices=notices), None
    return Outcome(price=price, notices=notices), kept


def unpack(context: Context, packed: bytes | bytearray | BinaryIO) -> Reply | bytes:
    """In the front. Only our own reader wrote this."""
    with io.BytesIO(packed) if isinstance(packed, bytes | bytearray) else packed as file:
        return _Unpickler(file, context).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, context: Context) -> None:
        super().__init__(file)
        self._dialect = context.dialect

    def persistent_load(self, name: Any) -> Any:
        return self._dialect


def pack(context: Context, reply: Reply | bytes) -> tuple[bytes, int]:
    """Also returns the size of every object that the reply holds, so that nothing can be kept and not paid for."""
    file = io.BytesIO()
    pickler = _MeasuringPickler(file, context)
    pickler.dump(reply)
    return file.getvalue(), pickler.size


class _MeasuringPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, context: Context) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.size = 0
        self._num_values = 0
        self._dialect = context.dialect

    def persistent_id(self, value: Any) -> str | None:
        if value is not None and value is self._dialect:  # The front has its own.
            return "dialect"
        if not isinstance(value, type):
            self.size += sys.getsizeof(value)
        self._num_values += 1
        if self._num_values > MOST_VALUES_KEPT:
            problem = f"The tools' schemas hold more than the limit of {MOST_VALUES_KEPT:,} values. Send fewer."
            raise InvalidRequestError(problem, "tools", code="call_too_large")
        return None


def _raise_if_out_of_memory(error: BaseException | None) -> None:
    """Whoever caught it took it for a fault of the body's."""
    while error:
        if isinstance(error, MemoryError):
            raise error
        error = error.__cause__
