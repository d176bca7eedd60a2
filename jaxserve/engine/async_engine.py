"""The engine for asynchronous programs."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from jaxserve.config import EngineArgs
from jaxserve.engine.admission.admission import PromptInput
from jaxserve.engine.front import Front
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Request
from jaxserve.errors import EngineUnavailableError, InvalidRequestError
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.outputs import RequestOutput
from jaxserve.sampling_params import SamplingParams


class AsyncLLMEngine:
    """Safe to use from many threads and event loops at once."""

    def __init__(self, engine_args: EngineArgs) -> None:
        """Blocks until the model is loaded and every program is compiled."""
        self._front = Front(engine_args)
        self._close = weakref.finalize(self, self._front.close)
        self._admitting: dict[object, str] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput]:
        """Yield outputs until one is `finished`. Cancelling or closing the generator aborts the request.

        A lower `priority` runs sooner. Bad input raises InvalidRequestError before the first output; a failure
        raises RequestFailedError or EngineUnavailableError after the output that came before it.
        """
        if not isinstance(request_id, str):
            raise InvalidRequestError.expected("request_id", "a string", request_id)
        mailbox: Mailbox[Request] = Mailbox()
        self._admitting[mailbox] = request_id
        try:
            request = await asyncio.to_thread(
                lambda: self._front.admission.admit(
                    prompt, sampling_params, request_id, priority, adapter=self._front.check_adapter(lora_request)
                )
            )
            self._front.submit([request], mailbox)
        finally:
            was_aborted = self._admitting.pop(mailbox, None) is None
        try:
            if was_aborted:
                self._front.abort(request)
            while not request.is_closed:
                await mailbox.wait()
                if output := request.take():
                    if output.error is None or any(choice.token_ids for choice in output.outputs):
                        yield output
                    if output.error:
                        raise output.error
        finally:
            self._front.abort(request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests with finish_reason `abort`. An id that is not running is no error."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        for key, waiting_id in self._admitting.copy().items():
            if waiting_id in ids:
                self._admitting.pop(key, None)
        for request in filter(None, map(self._front.find, ids)):
            self._front.abort(request)

    async def check_health(self) -> None:
        if not self._front.is_healthy:
            raise EngineUnavailableError(str(self._front.replicas.failure or "Recovery is taking too long."))

    async def get_tokenizer(self) -> Any:
        return await asyncio.to_thread(lambda: self._front.admission.tokenizer("get_tokenizer").for_callers)

    def shutdown(self) -> None:
        """Free the devices. This also happens when the engine is garbage-collected or the program ends."""
        self._close()
