"""/v1/completions."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any

from jaxserve.api.openai.constraints import blaming
from jaxserve.api.openai.reply import Json, OpenAIReply
from jaxserve.api.openai.schema import CompletionBody
from jaxserve.api.service import Service
from jaxserve.engine.admission import TextPrompt
from jaxserve.engine.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput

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
            prompt = TextPrompt(text=prompt, add_special_tokens=add_special_tokens)
        try:
            requests.append(admit(prompt, place))
        except InvalidRequestError as error:
            if error.param == "prompt":
                error.param, error.args = field, (f"{field}[{place}]: {error}" if len(prompts) > 1 else str(error),)
            raise
    return requests


class _Offsets:
    """Where each of a choice's tokens starts in its text."""

    def __init__(self) -> None:
        self._decoder, self._letters = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def advance(self, data: bytes) -> int:
        start = self._letters
        self._letters += len(self._decoder.decode(data))
        return start


class CompletionReply(OpenAIReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        self._body = body
        self._offsets: dict[tuple[int, int], _Offsets] = {}
        own: Json = {"max_tokens": 16 if body.max_tokens is None else body.max_tokens, "logprobs": body.logprobs}
        if body.echo and body.logprobs is not None and body.prompt_logprobs is None:
            own["prompt_logprobs"] = body.logprobs
        params = self._sampling_params(**own)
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
        if is_first:
            self._offsets[key] = _Offsets()
            if body.echo:
                prompt = request.prompt or self._admission.tokenizer("echo").decode(request.prompt_token_ids)
                fields["text"] = prompt + choice.text
                tokens, logprobs = request.prompt_token_ids + tokens, (request.prompt_logprobs or []) + logprobs
            if body.prompt_logprobs is not None:
                fields["prompt_logprobs"] = request.prompt_logprobs
            if body.return_token_ids:
                fields["prompt_token_ids"] = request.prompt_token_ids
        if body.logprobs is not None:
            names = list(map(self._spell, tokens))
            fields["logprobs"] = {
                "tokens": [name for name, _ in names],
                "text_offset": [self._offsets[key].advance(data) for _, data in names],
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
