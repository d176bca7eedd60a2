"""The engine for scripts and notebooks: a batch of prompts in, their outputs back in the same order."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched, count
from numbers import Integral
from typing import Any, Self

from jaxserve.config import EngineArgs
from jaxserve.config.pooling import PoolingParams
from jaxserve.engine import weights
from jaxserve.engine.admission.admission import PromptInput
from jaxserve.engine.admission.pooling_call import Admitted, PoolingCall
from jaxserve.engine.admission.tasks import Task, require_task
from jaxserve.engine.front import Front
from jaxserve.engine.recovery.supervisor import Supervisor
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Request
from jaxserve.errors import EngineUnavailableError, InvalidRequestError, brief
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    FailedClassification,
    FailedCompletion,
    FailedEmbedding,
    FailedScoring,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from jaxserve.protocol.messages import Adapter
from jaxserve.protocol.prompt_parts import Picture
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.telemetry.progress import progress_bar
from jaxserve.text.dialect import Dialect, require
from jaxserve.text.tools import read_tools

logger = logging.getLogger(__name__)

_MOST_PIXEL_BYTES = 1 << 30
"""Of the requests that a batch has running. The rest of its pictures are decoded only as those end."""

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
        args = self._front.args
        if not args.skip_tokenizer_init and "generate" in self._front.admission.pooling.tasks:
            tokenizer, pictures = self._front.admission.tokenizer("messages"), self._front.admission.picture_tokens
            self._dialect = Dialect.of(tokenizer, args.chat_template, pictures=pictures)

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
        batch, is_single = as_batch(prompts)
        outputs = self._generate(batch, lambda prompt: prompt, sampling_params, lora_request, priority, use_tqdm)
        return _raising(outputs) if is_single else outputs

    def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        **options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's embedding. Errors are treated as in `generate`.

        `options` are the fields of PoolingParams. As in vLLM, they may also come in `pooling_params` or
        `tokenization_kwargs`.
        """
        return [
            EmbeddingRequestOutput(
                outputs=FailedEmbedding(output.error) if output.error else EmbeddingOutput(embedding=values),
                **_about(output),
            )
            for output, values in self._pool_each("embed", prompts, options, lora_request, use_tqdm)
        ]

    def classify(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        use_tqdm: bool = True,
        lora_request: _Adapters = None,
        **options: Any,
    ) -> list[ClassificationRequestOutput]:
        """Each prompt's probability for each of the model's labels. Options and errors are as in `embed`."""
        return [
            ClassificationRequestOutput(
                outputs=FailedClassification(output.error) if output.error else ClassificationOutput(probs=values),
                **_about(output),
            )
            for output, values in self._pool_each("classify", prompts, options, lora_request, use_tqdm)
        ]

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        chat_template: str | None = None,
        **options: Any,
    ) -> list[ScoringRequestOutput]:
        """Each document's score, for one query or for its own. Options and errors are as in `embed`.

        A reranker reads each pair together. An embedder gives the similarity of the two embeddings.
        """
        call = PoolingCall(self._front.admission, "score", PoolingParams.gather(options), chat_template)
        firsts, seconds = _as_texts("queries", queries), _as_texts("documents", documents)
        if isinstance(lora_request, list | tuple):
            raise InvalidRequestError.expected("lora_request", "one LoRARequest", lora_request)
        num_apart = len(firsts) if call.readout.similarity else 0
        inputs = firsts[:num_apart] + seconds
        outputs, vectors = self._pool(call, inputs, call.pairs(firsts, seconds), lora_request, use_tqdm)
        if isinstance(documents, str):
            _raising(outputs)
        stand_in = bytes(4 * self._front.info.hidden_size)  # For an input that failed, whose scores are not shown.
        results = []
        for place, score in enumerate(call.readout.scores([vector or stand_in for vector in vectors], len(firsts))):
            about = _about(outputs[num_apart + place])
            if num_apart:
                query = outputs[min(place, num_apart - 1)]
                about["prompt_token_ids"] = query.prompt_token_ids + about["prompt_token_ids"]
                about["error"] = query.error or about["error"]
            result = FailedScoring(about["error"]) if about["error"] else ScoringOutput(score=score)
            results.append(ScoringRequestOutput(outputs=result, **about))
        return results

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
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. Errors are treated as in `generate`.

        `tools` are shown to the model, and its text comes back as it wrote it.
        """
        admission, dialect = self._front.admission, self._dialect
        if chat_template is not None:
            dialect = Dialect(chat_template, admission.tokenizer("chat_template"), pictures=admission.picture_tokens)
        offered = read_tools(tools or ())

        def render(conversation: Any) -> Any:
            prompt = require(dialect, has_tokenizer=not self._front.args.skip_tokenizer_init).render(
                conversation,
                offered,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs,
            )
            return {"prompt": prompt, "mm_processor_kwargs": mm_processor_kwargs}

        is_batch = isinstance(messages, list | tuple) and any(isinstance(item, list | tuple) for item in messages)
        outputs = self._generate(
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

    def _generate(
        self,
        inputs: list[Any],
        to_prompt: Callable[[Any], Any],
        params: _Params,
        adapters: _Adapters,
        priority: Any,
        shows_progress: bool,
        length_penalty: float | None = None,
    ) -> list[RequestOutput]:
        require_task("generate", self._front.admission.pooling.tasks)
        all_params = one_each(
            "sampling_params", self.get_default_sampling_params() if params is None else params, inputs
        )
        adapter_at = self._adapters(adapters, inputs)
        priorities = one_each("priority", 0 if priority is None else priority, inputs)
        for priority in priorities:
            if not isinstance(priority, Integral):
                raise InvalidRequestError.expected("priority", "an integer for each prompt", priority)

        def admit(place: int, request_id: str) -> Request:
            prompt = to_prompt(inputs[place])
            request = self._front.admission.admit(
                prompt,
                all_params[place],
                request_id,
                priorities[place],
                adapter=adapter_at(place),
                length_penalty=length_penalty,
            )
            request.params.output_kind = RequestOutputKind.FINAL_ONLY
            return request

        order = sorted(range(len(inputs)), key=priorities.__getitem__)
        outputs, _ = self._run(inputs, order, admit, "Generating", shows_progress)
        for output in outputs:
            if output.error:
                output.outputs = [FailedCompletion(choice, output.error) for choice in output.outputs]
        return outputs

    def _pool_each(
        self, task: Task, prompts: Any, options: dict[str, Any], adapters: _Adapters, shows_progress: bool
    ) -> Iterator[tuple[RequestOutput, list[float]]]:
        call = PoolingCall(self._front.admission, task, PoolingParams.gather(options))
        batch, is_single = as_batch(prompts)
        outputs, vectors = self._pool(call, batch, call.inputs(list(map(_bare, batch))), adapters, shows_progress)
        rows = (row for group in batched(filter(None, vectors), 256) for row in call.readout.values(group).tolist())
        for output, vector in zip(_raising(outputs) if is_single else outputs, vectors, strict=True):
            yield output, next(rows) if vector else []

    def _pool(
        self,
        call: PoolingCall,
        inputs: list[Any],
        admitted: Iterator[Admitted],
        adapters: _Adapters,
        shows_progress: bool,
    ) -> tuple[list[RequestOutput], list[bytes]]:
        adapter_at, usual = self._adapters(adapters, inputs), call.settings()

        def admit(place: int, request_id: str) -> Request:
            prompt = next(admitted)
            if isinstance(prompt, InvalidRequestError):
                raise prompt
            adapter = adapter_at(place)
            salt = inputs[place].get("cache_salt") if isinstance(inputs[place], Mapping) else None
            settings = call.settings(adapter=adapter, cache_salt=salt) if adapter or salt is not None else usual
            return self._front.admission.request(request_id, prompt, settings, 0)

        return self._run(inputs, range(len(inputs)), admit, "Encoding", shows_progress)

    def _adapters(self, adapters: _Adapters, inputs: list[Any]) -> Callable[[int], Adapter | None]:
        """An adapter for the whole batch is checked once, and raises. One of a list fails only its own prompt."""
        if isinstance(adapters, list | tuple):
            listed = one_each("lora_request", adapters, inputs)
            return lambda place: self._front.check_adapter(listed[place])
        common = self._front.check_adapter(adapters)  # type: ignore[arg-type]
        return lambda _: common

    def _run(
        self,
        inputs: list[Any],
        order: Sequence[int],
        admit: Callable[[int, str], Request],
        title: str,
        shows_progress: bool,
    ) -> tuple[list[RequestOutput], list[bytes]]:
        """Each input's output, and its vector if it has one. `admit` is called for each place, in `order`."""
        ids = [str(next(self._ids)) for _ in inputs]
        # Only a few steps' worth is submitted at a time, so that a replay costs the same however long the batch.
        to_start, window = list(reversed(order)), 4 * self._front.max_num_seqs
        mailbox: Mailbox[Request] = Mailbox()
        running: dict[Request, int] = {}
        outputs: dict[int, RequestOutput] = {}
        vectors = [b""] * len(inputs)
        num_tokens = pixel_bytes = 0
        started_at = time.monotonic()
        try:
            with progress_bar(title, len(inputs), is_hidden=not shows_progress) as advance:
                while to_start or running:
                    num_done = len(outputs)
                    while to_start and len(running) < window and pixel_bytes < _MOST_PIXEL_BYTES:
                        place = to_start.pop()
                        try:
                            request = admit(place, ids[place])
                            running[request] = place
                            self._front.submit([request], mailbox)
                            pixel_bytes += _pixel_bytes(request)
                        except EngineUnavailableError:
                            raise
                        except Exception as error:
                            running = {request: other for request, other in running.items() if other != place}
                            outputs[place] = _refusal(ids[place], inputs[place], error)
                    for request in mailbox.wait_blocking() if running else []:
                        if output := request.take():
                            if isinstance(output.error, EngineUnavailableError):
                                raise output.error
                            place = running.pop(request)
                            pixel_bytes -= _pixel_bytes(request)
                            outputs[place], vectors[place] = output, request.embedding
                            num_tokens += len(request.prompt_token_ids) if request.embedding else request.progress
                    speed = num_tokens / (time.monotonic() - started_at)
                    advance(len(outputs) - num_done, f"{len(outputs)}/{len(inputs)} {speed:,.0f} tokens/s")
        finally:
            for request in running:
                self._front.abort(request)
        if len(inputs) > 1 and (errors := [output.error for output in outputs.values() if output.error]):
            logger.warning(
                "%d of %d prompts failed; see each output's error. One: %s", len(errors), len(inputs), errors[0]
            )
        return [outputs[place] for place in range(len(inputs))], vectors


def _pixel_bytes(request: Request) -> int:
    return sum(len(part.pixels) for part in request.parts if isinstance(part, Picture))


def as_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether there was just one that was not in a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts], True
    batch = list(prompts)
    return ([batch], True) if batch and all(isinstance(token, Integral) for token in batch) else (batch, False)


def _as_texts(name: str, given: Any) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    for text in texts:
        if not isinstance(text, str):
            raise InvalidRequestError(f"{name} must be text or a list of texts, and has {brief(text)}.", name)
    return texts


def _bare(prompt: Any) -> Any:
    """Its text or its token ids. A mapping with other keys stays as it is, and is refused."""
    if isinstance(prompt, Mapping) and prompt.keys() <= {"prompt", "prompt_token_ids", "cache_salt"}:
        return prompt.get("prompt_token_ids", prompt.get("prompt"))
    return prompt


def _about(output: RequestOutput) -> dict[str, Any]:
    """The fields that a PoolingRequestOutput has too."""
    return {name: getattr(output, name) for name in ("request_id", "prompt_token_ids", "num_cached_tokens", "error")}


def one_each(name: str, value: Any, inputs: list[Any]) -> list[Any]:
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
    for output in outputs:
        if output.error:
            raise output.error
    return outputs
