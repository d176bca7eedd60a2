"""What the routes share: the engine, the model's names, and the decision to take on more work."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request

from jaxserve.adapter_files import LoRARequest, is_unchanged
from jaxserve.api.body import read_body
from jaxserve.api.errors import ApiError
from jaxserve.api.guard import tenant
from jaxserve.api.spans import Spans
from jaxserve.config import ServerArgs
from jaxserve.engine.front import Front
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.messages import Adapter
from jaxserve.text.dialect import Dialect

_INLINE_BYTES = 4096


class Service:
    def __init__(self, front: Front, args: ServerArgs) -> None:
        self.front = front
        self.model_names = args.served_model_name or [front.args.model]
        self.started_at = int(time.time())
        self.is_draining = False
        self.num_preparing = 0
        self.unknown_fields: set[str] = set()
        self._capacity = front.max_num_seqs + args.max_queued_requests
        self.allows_auto_tool_choice = args.enable_auto_tool_choice
        self.shows_tokenizer = args.enable_tokenizer_info_endpoint
        self.template_defaults = args.default_chat_template_kwargs or {}
        self.spans = Spans(args.otlp_traces_endpoint, self.model_names[0]) if args.otlp_traces_endpoint else None
        self.dialect: Dialect | None = None
        if not front.args.skip_tokenizer_init:
            names = args.tool_call_parser, args.reasoning_parser
            self.dialect = Dialect.of(front.admission.tokenizer("messages"), front.args.chat_template, *names)
        self.adapters: dict[str, Adapter] = {}
        self.allows_adapter_loading = args.enable_lora_loading
        try:
            for name, _, path in (entry.partition("=") for entry in args.lora_modules or ()):
                self.add_adapter(name, path)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from error

    def add_adapter(self, name: str, path: str) -> None:
        if not (name.isprintable() and 0 < len(name) <= 256):
            raise InvalidRequestError.expected("lora_name", "1 to 256 printable characters", name)
        try:
            adapter = self.front.check_adapter(LoRARequest(name, 0, path))
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), "lora_path") from error
        if not adapter or name in self.model_names or self.adapters.setdefault(name, adapter) is not adapter:
            raise InvalidRequestError(f"A model or an adapter is already called {brief(name)}.", "lora_name")

    def adapter(self, asked: str | None) -> Adapter | None:
        """None for the base model."""
        adapter = self.adapters.get(asked or "")  # Before the check, in case another thread unloads it.
        self.model_name(asked)
        if adapter and not is_unchanged(adapter.folder, adapter.stamp):
            raise InvalidRequestError(f"The files of the adapter {brief(asked)} have changed. Load it again.", "model")
        return adapter

    def admission_options(self, model: str | None, priority: int, cache_salt: str | None) -> dict[str, Any]:
        """What any route's request passes to `Admission.admit`. No API key can learn of another's cached prompts."""
        if priority < 0 and self.front.args.scheduling_policy != "priority":
            problem = "A priority below 0 would interrupt other clients. It needs --scheduling-policy priority."
            raise InvalidRequestError(problem, "priority", code="unsupported_parameter")
        salt = tenant.get() + (cache_salt or "")
        return {"adapter": self.adapter(model), "priority": priority, "cache_salt": salt}

    def model_name(self, asked: str | None) -> str:
        names = [*self.model_names, *self.adapters.copy()]
        if asked and asked not in names:
            problem = f"The model {brief(asked)} is not served here. This server has: {', '.join(names)}."
            raise ApiError(404, problem, param="model", code="model_not_found")
        return asked or self.model_names[0]

    @asynccontextmanager
    async def preparing[Body, T](
        self,
        request: Request,
        parse: Callable[[bytes], Body],
        prepare: Callable[[Body], T],
        is_slow: Callable[[Body], bool],
    ) -> AsyncIterator[T]:
        """Hold a place in the queue while a body is read, checked and tokenised, or refuse if there is none."""
        if self.is_draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down", headers={"Connection": "close"})
        if self.num_preparing + self.front.num_open_choices >= self._capacity:
            problem = f"The server is full, with {self._capacity} sequences running or waiting. Try again shortly."
            raise ApiError(429, problem, code="overloaded", headers={"Retry-After": "1"})
        self.num_preparing += 1
        try:
            data = await read_body(request)
            # Slow work goes to a thread, so that streams keep flowing; quick work would only queue behind it.
            if len(data) > _INLINE_BYTES:
                yield await asyncio.to_thread(lambda: prepare(parse(data)))
            elif is_slow(body := parse(data)):
                yield await asyncio.to_thread(prepare, body)
            else:
                yield prepare(body)
        finally:
            self.num_preparing -= 1
