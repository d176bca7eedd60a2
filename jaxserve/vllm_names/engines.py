"""`AsyncLLM`, and `LLMEngine`, whose caller asks for each step's outputs."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

from jaxserve.config import EngineArgs
from jaxserve.engine import async_engine
from jaxserve.engine.admission.admission import PromptInput
from jaxserve.engine.front import Front
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.outputs import RequestOutput
from jaxserve.sampling_params import SamplingParams
from jaxserve.vllm_keywords import ALWAYS, Keywords, refuse_unless_idle
from jaxserve.vllm_names.metrics import Metric, read_metrics
from jaxserve.vllm_names.model_config import ModelConfig
from jaxserve.vllm_names.prompts import Tokenization

RESET: Keywords = {"reset_running_requests": ALWAYS, "reset_connector": ALWAYS}
"""Running requests are always computed again, which changes none of their tokens."""
_OF_A_REQUEST: Keywords = {
    "arrival_time": ((), "A request's times count from this call."),
    "prompt_text": ((), "Pass a TokensPrompt with both prompt_token_ids and prompt."),
    "trace_headers": ((), "Only the server makes traces."),
    "data_parallel_rank": ((), "A replica is chosen by its load and its cache."),
    "session_id": ((), "Turns that share a prefix find the same replica without it."),
    "kv_hints": ((), "The cache takes no hints."),
    "reasoning_ended": ((), "Only the server's chats tell reasoning from the answer."),
    "reasoning_parser_kwargs": ((), "Only the server's chats tell reasoning from the answer."),
}


class AsyncLLMEngine(async_engine.AsyncLLMEngine):
    __doc__ = async_engine.AsyncLLMEngine.__doc__

    def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> AsyncGenerator[RequestOutput]:
        refuse_unless_idle(others, _OF_A_REQUEST)
        how = Tokenization.read(tokenization_kwargs)
        return super().generate(how.prompt(prompt), how.params(sampling_params), request_id, lora_request, priority)

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(self._front)

    @property
    def tokenizer(self) -> Any:
        return self._front.admission.tokenizer("tokenizer").for_callers

    @property
    def errored(self) -> bool:
        """Whether no core will start. A crash that the engine recovers from does not count."""
        return self._front.replicas.failure is not None

    @property
    def is_running(self) -> bool:
        return self._close.alive

    @property
    def is_stopped(self) -> bool:
        return not self._close.alive

    async def reset_prefix_cache(self, **others: Any) -> bool:
        refuse_unless_idle(others, RESET)
        await asyncio.to_thread(self._front.forget_prefixes)
        return True


AsyncLLM = AsyncLLMEngine


class LLMEngine:
    """For one thread. The engine runs on between calls of `step`, so one may bring a request several tokens."""

    def __init__(self, front: Front) -> None:
        self._front = front
        self._mailbox: Mailbox[Request] = Mailbox()
        self._running: dict[str, Request] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        engine = cls(Front(engine_args))
        weakref.finalize(engine, engine._front.close)
        return engine

    def add_request(
        self,
        request_id: str,
        prompt: PromptInput,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        **others: Any,
    ) -> str:
        refuse_unless_idle(others, _OF_A_REQUEST)
        if not isinstance(request_id, str) or request_id in self._running:
            raise InvalidRequestError.expected("request_id", "a string that no unfinished request has", request_id)
        how = Tokenization.read(tokenization_kwargs)
        adapter = self._front.check_adapter(lora_request)
        admit = self._front.admission.admit
        request = admit(how.prompt(prompt), how.params(params), request_id, priority, adapter=adapter)
        self._front.submit([request], self._mailbox)
        self._running[request_id] = request
        return request_id

    def step(self) -> list[RequestOutput]:
        """Waits for news of any unfinished request. One that has failed comes back with its `error` set."""
        outputs = []
        for request in self._mailbox.wait_blocking() if self._running else []:
            output = request.take() if self._running.get(request.id) is request else None
            if output:
                outputs.append(output)
                if output.finished:
                    del self._running[request.id]
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if request := self._running.pop(request_id, None):
                self._front.abort(request)

    def get_num_unfinished_requests(self) -> int:
        return len(self._running)

    def has_unfinished_requests(self) -> bool:
        return bool(self._running)

    @property
    def model_config(self) -> ModelConfig:
        return ModelConfig(self._front)

    @property
    def tokenizer(self) -> Any:
        return self.get_tokenizer()

    def get_tokenizer(self) -> Any:
        return self._front.admission.tokenizer("get_tokenizer").for_callers

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self._front)

    def reset_prefix_cache(self, **others: Any) -> bool:
        refuse_unless_idle(others, RESET)
        self._front.forget_prefixes()
        return True
