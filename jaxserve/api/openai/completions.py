"""/v1/completions."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxserve.api.openai.constraints import blaming
from jaxserve.api.openai.offsets import TextOffsets
from jaxserve.api.openai.reply import Json, OpenAIReply
from jaxserve.api.openai.schema import CompletionBody
from jaxserve.api.service import Service
from jaxserve.engine.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.text.prompt import TextPrompt

MAX_SEQUENCES = 4096
"""Prompts times n, in one call."""


def each_prompt(
    given: Any,
    admit: Callable[[Any, int], Request],
    *,
    add_special_tokens: bool,
    field: str = "prompt",
    choices: int = 1,
) -> list[Request]:
    """Admit a field that holds text or token ids, or a list of either."""
    prompts: Sequence[Any] = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    if len(prompts) * choices > MAX_SEQUENCES:
        problem = f"{len(prompts)} prompts with n={choices} are over the limit of {MAX_SEQUENCES} choices in a call."
        raise InvalidRequestError(problem, field)
    requests = []
    for place, prompt in enumerate(prompts):
        if isinstance(prompt, str):
            prompt = TextPrompt(source=prompt, add_special_tokens=add_special_tokens)
        try:
            requests.append(admit(prompt, place))
        except InvalidRequestError as error:
            if error.param == "prompt":
                error.param, error.args = field, (f"{field}[{place}]: {error}" if len(prompts) > 1 else str(error),)
            raise
    return requests


class CompletionReply(OpenAIReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        self._body = body
        self._offsets: dict[tuple[int, int], TextOffsets] = {}
        own: Json = {"logprobs": body.logprobs}
        if body.logprob_token_ids and (body.logprobs is None or body.echo):
            raise InvalidRequestError("logprob_token_ids needs logprobs to be set, and echo off.", "logprob_token_ids")
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            own["prompt_logprobs"] = body.logprobs
        params = self._sampling_params(usual_max_tokens=16, **own)
        if body.echo:
            self._admission.tokenizer("echo")

        def admit(prompt: Any, place: int) -> Request:
            with blaming(self._constraint_field):
                return self._admit_prompt(prompt, params, f"{self._engine_id}-{place}")

        self.requests = each_prompt(body.prompt, admit, add_special_tokens=body.add_special_tokens, choices=params.n)

    def _choice(self, place: int, output: RequestOutput, choice: CompletionOutput) -> Json | None:
        body, request, key = self._body, self.requests[place], (place, choice.index)
        is_first = key not in self._offsets
        if not (self._has_news(choice) or is_first):
            return None
        fields: Json = {"text": choice.text, "logprobs": None}
        tokens, logprobs = choice.token_ids, list[dict[int, Logprob] | None](choice.logprobs or ())
        offsets = []
        if is_first:
            self._offsets[key] = TextOffsets(request.tokenizer, skips_special_tokens=request.params.skip_special_tokens)
            if body.echo:
                prompt = request.prompt or self._admission.tokenizer("echo").decode(request.prompt_token_ids)
                fields["text"] = prompt + choice.text
                if body.logprobs is not None:
                    offsets = self._offsets[key].of_prompt(request.prompt_token_ids, prompt)
                tokens, logprobs = request.prompt_token_ids + tokens, (request.prompt_logprobs or []) + logprobs
            if body.prompt_logprobs is not None:
                fields["prompt_logprobs"] = request.prompt_logprobs
            if body.return_token_ids:
                fields["prompt_token_ids"] = request.prompt_token_ids
        if body.logprobs is not None:
            fields["logprobs"] = {
                "tokens": [self._spell(token)[0] for token in tokens],
                "text_offset": offsets + self._offsets[key].of_output(choice.token_ids),
                "token_logprobs": [
                    entry[token].logprob if entry else None for token, entry in zip(tokens, logprobs, strict=False)
                ],
                "top_logprobs": [self._top(entry) if entry else None for entry in logprobs],
            }
        return fields

    def _top(self, logprobs: dict[int, Logprob]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, entry in sorted(logprobs.items(), key=lambda item: item[1].rank):
            top.setdefault(self._spell(token)[0], entry.logprob)
        return top
