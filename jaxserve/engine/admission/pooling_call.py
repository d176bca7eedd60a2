"""Admits the inputs of one call that embeds, scores or classifies, for HTTP and Python alike."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

from jaxserve.config.pooling import PoolingParams
from jaxserve.engine.admission.admission import Admission, Prompt, Settings
from jaxserve.engine.admission.tasks import Task, require_task
from jaxserve.errors import InvalidRequestError, StartupError
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.text.inputs.cutting import encode_enough, first_tokens_of
from jaxserve.text.inputs.pairs import PairFrame
from jaxserve.text.inputs.template import QWEN3_OPENING, QWEN3_RERANKER
from jaxserve.text.prompt import TextPrompt

type Admitted = Prompt | InvalidRequestError
"""A refusal stands in its input's place, so that a caller may go on to the rest."""

_LONGEST_COMPARED = 1 << 16
"""Tokens. Of two texts that are both cut, the longer gets the odd token of the room."""


class PoolingCall:
    """Inputs are encoded a batch at a time, as they are asked for."""

    def __init__(self, admission: Admission, task: Task, params: PoolingParams, template: str | None = None) -> None:
        """`template` is used in place of the model's."""
        self._admission, self._params = admission, params
        self._model = model = admission.pooling
        require_task(task, model.tasks)
        self.readout = model.readout(task, params)
        self._is_cross_encoder = task == "score" and model.is_classifier
        self._prompt = model.prompt(params, "query" if self.readout.similarity else model.settings.default_prompt_name)
        self._limit = self._choose_limit()
        self._settings = self.settings()
        self._choose_template(template)
        for name in "max_tokens_per_query", "max_tokens_per_doc":
            if getattr(params, name) and task != "score":
                raise InvalidRequestError(f"{name} is for scoring pairs. Pass truncate_prompt_tokens.", name)
        self._is_framed = self._template is None if params.add_special_tokens is None else params.add_special_tokens
        self._keeps_end = params.truncation_side == "left" if params.truncation_side else model.cuts_left

    def settings(self, **options: Any) -> Settings:
        """`options` are those of `Admission.settings`."""
        params = SamplingParams(
            max_tokens=0, detokenize=False, truncate_prompt_tokens=self._limit, output_kind=RequestOutputKind.FINAL_ONLY
        )
        return self._admission.settings(params, embeds=True, **options)

    def inputs(self, given: Sequence[Any]) -> Iterator[Admitted]:
        """One for each text or list of token ids. Ids get no prompt, template or special tokens."""
        return self._singles(given, self._prompt)

    def pairs(self, queries: Sequence[str], documents: Sequence[str]) -> Iterator[Admitted]:
        """One for each pair if the model reads pairs. Otherwise one for each query, and then one for each document."""
        if not documents or len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"There are {len(queries):,} queries and {len(documents):,} documents. Send at least one document, "
                "with one query for all or one for each.",
                "documents",
            )
        shorten = partial(first_tokens_of, self._admission.tokenizer("documents"))
        queries = [shorten(query, self._params.max_tokens_per_query) for query in queries]
        documents = [shorten(document, self._params.max_tokens_per_doc) for document in documents]
        if not self._is_cross_encoder:
            return chain(self._singles(queries, self._prompt), self._singles(documents, self._model.document_prompt))
        if self._template is None:
            return self._joined([self._prompt + query for query in queries], documents)
        if self._template.source == QWEN3_RERANKER and all(query.startswith(QWEN3_OPENING) for query in queries):
            return self._joined(queries, documents)  # The caller has applied it, as its card says to.
        render = self._renderer(2, self._prompt)
        return (_attempt(render, *pair) for pair in zip(_one_each(queries, documents), documents, strict=True))

    def _choose_limit(self) -> int | None:
        model, asked = self._model, self._params.truncate_prompt_tokens
        if asked is None:
            return model.max_length
        if asked == -1:
            return model.max_length or model.context
        return min(asked, model.context) if model.max_length else asked

    def _choose_template(self, source: str | None) -> None:
        template = self._model.template
        if source is not None:
            try:
                template = self._model.template_from(source, self._admission.tokenizer("chat_template"))
            except StartupError as error:
                raise InvalidRequestError(str(error), "chat_template") from error
        if template and self._is_cross_encoder and not template.takes(2):
            raise InvalidRequestError("The chat template does not show a query and a document.", "chat_template")
        self._template = template if template and (self._is_cross_encoder or template.takes(1)) else None
        if self._params.chat_template_kwargs and not self._template:
            problem = "chat_template_kwargs is for a template, and this model's inputs go through none."
            raise InvalidRequestError(problem, "chat_template_kwargs")

    def _singles(self, given: Sequence[Any], prompt: str) -> Iterator[Admitted]:
        texts = [item for item in given if isinstance(item, str)]
        admitted = self._texts(texts, prompt) if texts else iter(())
        return (next(admitted) if isinstance(item, str) else _attempt(self._checked, item) for item in given)

    def _texts(self, texts: list[str], prompt: str) -> Iterator[Admitted]:
        if self._template:
            render = self._renderer(1, prompt)
            return (_attempt(render, text) for text in texts)
        texts = [prompt + text for text in texts]
        if not (self._model.pooler and self._model.has_tokenizer):
            whole = (TextPrompt(source=text, add_special_tokens=self._is_framed) for text in texts)
            return (_attempt(self._checked, text) for text in whole)
        return self._plain(texts, prompt)

    def _plain(self, texts: list[str], prompt: str) -> Iterator[Admitted]:
        assert self._model.pooler and self._limit
        tokenizer = self._admission.tokenizer("prompt")
        before, after = tokenizer.frame if self._is_framed else ([], [])
        pooled_from = 0
        if prompt and not self._model.pooler.include_prompt:
            alone = before + next(self._encode([prompt])) + after
            pooled_from = len(alone) - (bool(alone) and alone[-1] in tokenizer.special_ids)
        for token_ids in self._encode(texts):
            checked = _attempt(self._checked, before + token_ids + after)
            if pooled_from and isinstance(checked, Prompt):
                checked = checked._replace(pooled_from=min(pooled_from, len(checked.token_ids) - 1))
            yield checked

    def _joined(self, queries: Sequence[str], documents: Sequence[str]) -> Iterator[Admitted]:
        assert self._limit
        limit = self._limit
        frame = PairFrame.of(self._admission.tokenizer("documents"), add_special_tokens=self._is_framed)
        if limit < len(frame) + 2:
            raise InvalidRequestError.expected("truncate_prompt_tokens", f"at least {len(frame) + 2} for a pair", limit)
        firsts = list(self._encode(queries, _LONGEST_COMPARED))
        seconds = self._encode(documents, max(limit, *map(len, firsts)))

        def join(first: list[int], second: list[int]) -> Prompt:
            token_ids, second_segment = frame.join(first, second, limit, keeps_end=self._keeps_end)
            return self._checked(token_ids)._replace(second_segment=second_segment)

        return (_attempt(join, *pair) for pair in zip(_one_each(firsts, documents), seconds, strict=True))

    def _renderer(self, num_texts: int, prompt: str) -> Callable[..., Prompt]:
        assert self._template and self._limit
        template, limit, tokenizer = self._template, self._limit, self._admission.tokenizer("prompt")
        options = prompt, self._params.chat_template_kwargs or {}, self._is_framed
        ending = template.ending(num_texts, *options)[-limit:]

        def render(*texts: str) -> Prompt:
            token_ids, _ = template.render(texts, *options).encode_enough(tokenizer, limit, from_end=self._keeps_end)
            if len(token_ids) > limit:
                token_ids = token_ids[-limit:] if self._keeps_end else token_ids[: limit - len(ending)] + ending
            return self._checked(token_ids)

        return render

    def _encode(self, texts: Sequence[str], count: int | None = None) -> Iterator[list[int]]:
        count = count or self._limit or self._model.context
        return encode_enough(self._admission.tokenizer("prompt"), texts, count, from_end=self._keeps_end)

    def _checked(self, given: TextPrompt | Any) -> Prompt:
        return self._admission.prompt(given, self._settings, keeps_end=self._keeps_end)


def _attempt(admit: Callable[..., Prompt], *arguments: Any) -> Admitted:
    try:
        return admit(*arguments)
    except InvalidRequestError as error:
        return error


def _one_each[T](queries: Sequence[T], documents: Sequence[str]) -> Iterator[T]:
    return iter(queries) if len(queries) > 1 else repeat(queries[0], len(documents))
