"""/v1/completions."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from jaxserve.api.call import Call, Json
from jaxserve.api.context import Context
from jaxserve.api.openai.constraints import blaming, read_constraint
from jaxserve.api.openai.offsets import TextOffsets
from jaxserve.api.openai.reply import OpenAIReply, length_penalty_of, sampling_params
from jaxserve.api.openai.schema import CompletionBody
from jaxserve.engine.admission.admission import Admission, Prompt, Settings
from jaxserve.engine.requests.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, Logprob
from jaxserve.text.prompt import TextPrompt

MAX_SEQUENCES = 4096
"""Prompts times n, in one call."""


def _each_prompt(admission: Admission, body: CompletionBody, settings: Settings, *, keeps_text: bool) -> list[Prompt]:
    """The field holds text or token ids, or a list of either."""
    given = body.prompt
    listed: Sequence[Any] = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    choices = settings.params.n
    if len(listed) * choices > MAX_SEQUENCES:
        problem = f"{len(listed)} prompts with n={choices} are over the limit of {MAX_SEQUENCES} choices in a call."
        raise InvalidRequestError(problem, "prompt")
    prompts = []
    for place, prompt in enumerate(listed):
        text = prompt if isinstance(prompt, str) else None
        if text is not None:
            prompt = TextPrompt(source=text, add_special_tokens=body.add_special_tokens)
        try:
            prompts.append(admission.prompt(prompt, settings, text=text if keeps_text else None))
        except InvalidRequestError as error:
            if error.param == "prompt" and len(listed) > 1:
                error.args = (f"prompt[{place}]: {error}",)
            raise
    return prompts


class CompletionReply(OpenAIReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, context: Context, body: CompletionBody) -> None:
        super().__init__(context, body)
        admission = context.admission
        options = context.admission_options(body.model, body.priority, body.cache_salt)
        options["length_penalty"] = length_penalty_of(body)
        constraint_field, constraint = read_constraint(body)
        own: Json = {"logprobs": body.logprobs, "structured_outputs": constraint}
        if body.logprob_token_ids and (body.logprobs is None or body.echo):
            raise InvalidRequestError("logprob_token_ids needs logprobs to be set, and echo off.", "logprob_token_ids")
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            own["prompt_logprobs"] = body.logprobs
        with blaming(constraint_field):
            settings = admission.settings(sampling_params(context, body, usual_max_tokens=16, **own), **options)
        prompts = _each_prompt(admission, body, settings, keeps_text=body.echo or context.keeps_prompts)
        if body.echo:
            decode = admission.tokenizer("echo").decode
            prompts = [prompt._replace(text=prompt.text or decode(prompt.token_ids.tolist())) for prompt in prompts]
        self._echoes = body.echo
        self._returns_prompt_logprobs = body.prompt_logprobs is not None
        repeats = body.echo or body.return_token_ids or self._returns_prompt_logprobs
        self.call = Call(name=self.id, settings=settings, prompts=prompts, choices_repeat_prompt=repeats)
        self._offsets: dict[tuple[int, int], TextOffsets] = {}

    def _fields(self, place: int, news: CompletionOutput) -> Json | None:
        request, key = self.call.requests[place], (place, news.index)
        is_first = key not in self._offsets
        if not (self._has_news(news) or is_first):
            return None
        fields: Json = {"text": news.text, "logprobs": None}
        if is_first:
            self._offsets[key] = TextOffsets(request.tokenizer, skips_special_tokens=request.params.skip_special_tokens)
            if self._echoes:
                fields["text"] = (request.prompt or "") + news.text
            if self._returns_prompt_logprobs:
                fields["prompt_logprobs"] = request.logprobs_of_prompt()
            if self._returns_token_ids:
                fields["prompt_token_ids"] = request.prompt_token_ids
        if request.params.logprobs is not None:
            fields["logprobs"] = self._logprobs(request, news, self._offsets[key], echoes=is_first and self._echoes)
        return fields

    def _logprobs(self, request: Request, news: CompletionOutput, offsets: TextOffsets, *, echoes: bool) -> Json:
        positions = request.positions_of(news)
        echoed = request.prompt_token_ids if echoes else []
        starts = offsets.of_prompt(echoed, request.prompt or "") if echoes else iter(())
        prompt_scores = request.prompt_scores
        scores = request.choices[news.index].scores

        def own_logprobs() -> Iterator[float | None]:
            if echoes:
                yield None
                yield from map(prompt_scores.logprob, range(len(prompt_scores)))
            yield from map(scores.logprob, positions)

        alternatives = chain(
            request.logprobs_of_prompt() if echoes else (),
            (logprobs for _, logprobs in request.logprobs_at(news.index, positions)),
        )
        return {
            "tokens": (self._spell(token)[0] for token in chain(echoed, news.token_ids)),
            "text_offset": chain(starts, offsets.of_output(news.token_ids)),
            "token_logprobs": own_logprobs(),
            "top_logprobs": (logprobs and self._top(logprobs) for logprobs in alternatives),
        }

    def _top(self, logprobs: dict[int, Logprob]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, entry in sorted(logprobs.items(), key=lambda item: item[1].rank):
            top.setdefault(self._spell(token)[0], entry.logprob)
        return top
