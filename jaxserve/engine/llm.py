"""The engine for scripts and notebooks: a batch of prompts in, their outputs back in the same order."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from numbers import Integral
from typing import Any, Self

from jaxserve.config import EngineArgs
from jaxserve.engine import weights
from jaxserve.engine.admission.admission import PromptInput
from jaxserve.engine.admission.embeddings import unit_vector
from jaxserve.engine.front import Front
from jaxserve.engine.recovery.supervisor import Supervisor
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Request
from jaxserve.errors import EngineUnavailableError, InvalidRequestError
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    FailedCompletion,
    FailedEmbedding,
    RequestOutput,
)
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.telemetry.progress import progress_bar
from jaxserve.text.dialect import Dialect, require
from jaxserve.text.tools import read_tools

logger = logging.getLogger(__name__)

type _Params = SamplingParams | Sequence[SamplingParams] | None
type _Adapters = LoRARequest | Sequence[LoRARequest | None] | None
type _Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """Safe to call from many threads, and inside a running event loop. Keywords are the fields of EngineArgs."""

    def __init__(self, model: str, *, in_process: bool = False, **options: Any) -> None:
        """`in_process` shares this process's devices with a trainer, and gives up surviving a fatal fault of theirs."""
        self._front = Front(EngineArgs(model, **options), in_process=in_process)
        self._changing = threading.Lock()
        self._close = weakref.finalize(self, self._front.close)
        self._ids = count()
        self._dialect: Dialect | None = None
        if not (args := self._front.args).skip_tokenizer_init:
            self._dialect = Dialect.of(self._front.admission.tokenizer("messages"), args.chat_template)

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt.

        In a list, a prompt that is refused or fails comes back with its `error` set, and the rest complete.
        Reading its text raises that error.
        A single prompt that is not in a list raises its error.
        """
        batch, is_single = _as_batch(prompts)
        outputs = self._run(batch, lambda prompt: prompt, sampling_params, lora_request, priority, use_tqdm)
        return _raising(outputs) if is_single else outputs

    def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's last hidden state, cut to `dimensions` and scaled to length one. Errors as in `generate`."""
        params = self._front.admission.embedding_params(dimensions, truncate_prompt_tokens)
        (batch, is_single), states = _as_batch(prompts), dict[str, bytes]()
        outputs = self._run(batch, lambda prompt: prompt, params, lora_request, None, use_tqdm, embeddings=states)
        return [
            EmbeddingRequestOutput(
                request_id=output.request_id,
                prompt_token_ids=output.prompt_token_ids,
                outputs=FailedEmbedding(output.error)
                if output.error
                else EmbeddingOutput(embedding=unit_vector(states.pop(output.request_id), dimensions).tolist()),
                num_cached_tokens=output.num_cached_tokens,
                error=output.error,
            )
            for output in (_raising(outputs) if is_single else outputs)
        ]

    def chat(
        self,
        messages: _Conversation | Sequence[_Conversation],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. Errors are treated as in `generate`.

        `tools` are shown to the model, and its text comes back as it wrote it.
        """
        admission = self._front.admission
        dialect = (
            self._dialect if chat_template is None else Dialect(chat_template, admission.tokenizer("chat_template"))
        )
        offered = read_tools(tools or ())

        def render(conversation: Any) -> Any:
            return require(dialect, has_tokenizer=not self._front.args.skip_tokenizer_init).render(
                conversation,
                offered,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
            )

        is_batch = isinstance(messages, list | tuple) and any(isinstance(item, list | tuple) for item in messages)
        outputs = self._run(
            list(messages) if is_batch else [messages], render, sampling_params, lora_request, None, use_tqdm
        )
        return outputs if is_batch else _raising(outputs)

    def update_weights(self, state: Any) -> None:
        """Copy in the `nnx.state` of a model from `jaxserve.training`, once the running requests have ended."""
        self._own_core("update_weights")
        with self._changing:
            self._front.run(lambda: weights.update(self._front.replicas, state))

    def sleep(self) -> None:
        """Hand the KV cache's memory back to JAX. Running requests wait for `wake_up`, and new ones are refused."""
        self._front.run(lambda: weights.reset(self._own_core("sleep"), asleep=True))

    def wake_up(self) -> None:
        if self._own_core("wake_up").is_asleep:
            self._front.run(lambda: weights.reset(self._front.supervisor, asleep=False))

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._front.admission.tokenizer("get_tokenizer").for_callers

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._front.admission.sampling_defaults)

    def shutdown(self) -> None:
        """Free the devices. This also happens when the engine is garbage-collected or the program ends."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _own_core(self, method: str) -> Supervisor:
        if not self._front.replicas.recipe.in_process:
            raise InvalidRequestError(
                f"{method} needs the core in this process. Pass in_process=True to LLM.", "in_process"
            )
        return self._front.supervisor

    def _run(
        self,
        inputs: list[Any],
        to_prompt: Callable[[Any], Any],
        params: _Params,
        adapters: _Adapters,
        priority: Any,
        shows_progress: bool,
        *,
        embeddings: dict[str, bytes] | None = None,
    ) -> list[RequestOutput]:
        """Given `embeddings`, it puts each prompt's there, by request id."""
        all_params = _one_each(
            "sampling_params", self.get_default_sampling_params() if params is None else params, inputs
        )
        # An adapter for the whole batch is checked once, and raises. One of a list fails only its own prompt.
        is_listed = isinstance(adapters, list | tuple)
        listed = _one_each("lora_request", adapters, inputs) if is_listed else []
        common = None if is_listed else self._front.check_adapter(adapters)  # type: ignore[arg-type]
        priorities = _one_each("priority", 0 if priority is None else priority, inputs)
        for priority in priorities:
            if not isinstance(priority, Integral):
                raise InvalidRequestError.expected("priority", "an integer for each prompt", priority)
        ids = [str(next(self._ids)) for _ in inputs]
        # Only a few steps' worth is submitted at a time, so that a replay costs the same however long the batch.
        to_start, window = (
            sorted(range(len(inputs)), key=priorities.__getitem__)[::-1],
            4 * self._front.max_num_seqs,
        )
        mailbox: Mailbox[Request] = Mailbox()
        running: dict[Request, int] = {}
        outputs: dict[int, RequestOutput] = {}
        num_tokens = 0
        started_at = time.monotonic()
        try:
            with progress_bar("Generating", len(inputs), is_hidden=not shows_progress) as advance:
                while to_start or running:
                    num_done = len(outputs)
                    while to_start and len(running) < window:
                        place = to_start.pop()
                        try:
                            prompt = to_prompt(inputs[place])
                            adapter = self._front.check_adapter(listed[place]) if listed else common
                            request = self._front.admission.admit(
                                prompt,
                                all_params[place],
                                ids[place],
                                priorities[place],
                                adapter=adapter,
                                embeds=embeddings is not None,
                            )
                            request.params.output_kind = RequestOutputKind.FINAL_ONLY
                            running[request] = place
                            self._front.submit([request], mailbox)
                        except EngineUnavailableError:
                            raise
                        except Exception as error:
                            running = {request: other for request, other in running.items() if other != place}
                            outputs[place] = _refusal(ids[place], inputs[place], error)
                    for request in mailbox.wait_blocking() if running else []:
                        if output := request.take():
                            if isinstance(output.error, EngineUnavailableError):
                                raise output.error
                            outputs[running.pop(request)] = output
                            num_tokens += request.progress
                            if embeddings is not None:
                                embeddings[request.id] = request.embedding
                    speed = num_tokens / (time.monotonic() - started_at)
                    advance(len(outputs) - num_done, f"{len(outputs)}/{len(inputs)} {speed:,.0f} tokens/s")
        finally:
            for request in running:
                self._front.abort(request)
        if len(inputs) > 1 and (errors := [output.error for output in outputs.values() if output.error]):
            logger.warning(
                "%d of %d prompts failed; see each output's error. One: %s", len(errors), len(inputs), errors[0]
            )
        for output in outputs.values():
            if output.error:
                output.outputs = [FailedCompletion(choice, output.error) for choice in output.outputs]
        return [outputs[place] for place in range(len(inputs))]


def _as_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether there was just one that was not in a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts], True
    batch = list(prompts)
    return ([batch], True) if batch and all(isinstance(token, Integral) for token in batch) else (batch, False)


def _one_each(name: str, value: Any, inputs: list[Any]) -> list[Any]:
    if isinstance(value, SamplingParams | Integral):
        return [value] * len(inputs)
    if not isinstance(value, list | tuple) or len(value) != len(inputs):
        raise InvalidRequestError.expected(name, f"one value, or a list of {len(inputs)}, one for each prompt", value)
    return list(value)


def _refusal(request_id: str, prompt: Any, error: Exception) -> RequestOutput:
    return RequestOutput(
        request_id=request_id,
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=[],
        outputs=[CompletionOutput(index=0, text="", token_ids=[], finish_reason="error")],
        finished=True,
        error=error,
    )


def _raising(outputs: list[RequestOutput]) -> list[RequestOutput]:
    if outputs[0].error:
        raise outputs[0].error
    return outputs
