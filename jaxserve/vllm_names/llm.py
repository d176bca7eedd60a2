"""`LLM`, with the methods and keywords that only programs written for vLLM ask for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import batched
from typing import Any, Self

from jaxserve.config import EngineArgs
from jaxserve.engine import llm
from jaxserve.engine.admission.admission import PromptInput
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import RequestOutput
from jaxserve.sampling_params import BeamSearchParams, integer
from jaxserve.vllm_keywords import Keywords, refuse_unless_idle
from jaxserve.vllm_names.beams import BeamSearchOutput
from jaxserve.vllm_names.engines import LLMEngine
from jaxserve.vllm_names.metrics import Metric
from jaxserve.vllm_names.model_config import ModelConfig
from jaxserve.vllm_names.prompts import Tokenization

_OF_A_CHAT: Keywords = {
    "chat_template_content_format": (("auto", "string", "openai"), "Use auto, string or openai."),
    "add_special_tokens": ((False,), "A chat template writes its own."),
}


class LLM(llm.LLM):
    __doc__ = llm.LLM.__doc__

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**asdict(engine_args))

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: Any = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> list[RequestOutput]:
        how = Tokenization.read(tokenization_kwargs)
        batch, is_single = llm.as_batch(prompts)
        batch = list(map(how.prompt, batch))
        return super().generate(batch[0] if is_single else batch, self._params(sampling_params, how), **options)

    def chat(
        self,
        messages: Any,
        sampling_params: Any = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        **options: Any,
    ) -> list[RequestOutput]:
        how = Tokenization.read(tokenization_kwargs)
        given = {"chat_template_content_format": chat_template_content_format}
        refuse_unless_idle(given | {"add_special_tokens": how.add_special_tokens}, _OF_A_CHAT)
        return super().chat(messages, self._params(sampling_params, how), **options)

    def beam_search(
        self,
        prompts: Iterable[PromptInput],
        params: BeamSearchParams,
        lora_request: Any = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. Errors are treated as in `generate`."""
        if not isinstance(params, BeamSearchParams):
            raise InvalidRequestError.expected("params", "a BeamSearchParams", params)
        each_beam = params.for_each_beam()
        self._front.admission.settings(each_beam, length_penalty=params.length_penalty)  # Bad ones raise at once.
        batch, is_single = llm.as_batch(prompts)
        adapters = llm.one_each("lora_request", lora_request, batch) if isinstance(lora_request, list | tuple) else None
        priorities = llm.one_each("priority", 0 if priority is None else priority, batch)
        limit = len(batch) or 1 if concurrency_limit is None else integer("concurrency_limit", concurrency_limit, 1)
        outputs = []
        for places in batched(range(len(batch)), limit):
            part = slice(places[0], places[-1] + 1)
            outputs += self._generate(
                batch[part],
                lambda prompt: prompt,
                each_beam,
                adapters[part] if adapters else lora_request,
                priorities[part],
                use_tqdm,
                length_penalty=params.length_penalty,
            )
        if is_single and outputs[0].error:
            raise outputs[0].error
        decode = None
        if not self._front.args.skip_tokenizer_init:
            tokenizer = self._front.admission.tokenizer("beam_search")
            decode = partial(tokenizer.decode, skip_special_tokens=params.skip_special_tokens)
        return [BeamSearchOutput(output, decode) for output in outputs]

    @cached_property
    def llm_engine(self) -> LLMEngine:
        return LLMEngine(self._front)

    @property
    def model_config(self) -> ModelConfig:
        return self.llm_engine.model_config

    def get_metrics(self) -> list[Metric]:
        return self.llm_engine.get_metrics()

    def get_world_size(self, include_dp: bool = True) -> int:
        args = self._front.args
        return args.tensor_parallel_size * (args.data_parallel_size if include_dp else 1)

    def reset_prefix_cache(self, **others: Any) -> bool:
        return self.llm_engine.reset_prefix_cache(**others)

    def _params(self, given: Any, how: Tokenization) -> Any:
        return how.params(self.get_default_sampling_params() if given is None else given)
