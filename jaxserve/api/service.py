"""What the routes share: the engine, the model's names, and the decision to take on more work."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.requests import Request

from jaxserve.api.body import read_body
from jaxserve.api.errors import ApiError
from jaxserve.config import ServerArgs
from jaxserve.engine.front import Front
from jaxserve.errors import brief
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
        self._capacity = front.info.max_num_seqs + args.max_queued_requests
        self.allows_auto_tool_choice = args.enable_auto_tool_choice
        self.dialect: Dialect | None = None
        if not front.args.skip_tokenizer_init:
            names = args.tool_call_parser, args.reasoning_parser
            self.dialect = Dialect.of(front.admission.tokenizer("messages"), front.args.chat_template, *names)

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.model_names:
            problem = f"The model {brief(asked)} is not served here. This server has: {', '.join(self.model_names)}."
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
