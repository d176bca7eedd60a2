"""/v1/chat/completions."""

from jaxserve.api.openai.reply import Json, OpenAIReply
from jaxserve.api.openai.schema import ChatBody, TokenizeBody
from jaxserve.api.service import Service
from jaxserve.engine.admission import Admission, TextPrompt
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.sampling_params import integer


def render(admission: Admission, body: ChatBody | TokenizeBody) -> TextPrompt:
    asked = body.add_generation_prompt
    return admission.render_chat(
        body.messages,
        add_special_tokens=bool(body.add_special_tokens),
        add_generation_prompt=not body.continue_final_message if asked is None else asked,
        continue_final_message=body.continue_final_message,
        variables=body.chat_template_kwargs,
    )


class ChatReply(OpenAIReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        self._num_top = integer("top_logprobs", body.top_logprobs or 0, 0, self._admission.max_logprobs)
        if self._num_top and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit = body.max_completion_tokens
        params = self._sampling_params(
            max_tokens=body.max_tokens if limit is None else integer("max_completion_tokens", limit, 0),
            logprobs=self._num_top if body.logprobs else None,
        )
        self.requests = [self._admission.admit(render(self._admission, body), params, self.id, body.priority)]

    def whole(self, outputs: list[RequestOutput]) -> Json:
        return super().whole(outputs) | self._about_prompt(outputs[0])

    def first_events(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        events = [self._chunk({"index": choice.index, **opening}) for choice in self.requests[0].choices]
        if self._options.return_token_ids:
            events[0]["prompt_token_ids"] = self.requests[0].prompt_token_ids
        return events

    def events(self, place: int, output: RequestOutput) -> list[Json]:
        events = super().events(place, output)
        if output.prompt_logprobs:
            events[0] |= self._about_prompt(output)
        return events

    def _about_prompt(self, output: RequestOutput) -> Json:
        fields: Json = {"prompt_logprobs": output.prompt_logprobs} if output.prompt_logprobs else {}
        return fields | ({"prompt_token_ids": output.prompt_token_ids} if self._options.return_token_ids else {})

    def _choice(self, place: int, output: RequestOutput, choice: CompletionOutput) -> Json | None:
        if not (self._has_news(choice) or output.prompt_logprobs):
            return None
        logprobs = (
            None if choice.logprobs is None else {"content": list(map(self._entry, choice.token_ids, choice.logprobs))}
        )
        if self.is_stream:
            return {"delta": {"content": choice.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": choice.text, "refusal": None}, "logprobs": logprobs}

    def _entry(self, token: int, logprobs: dict[int, Logprob]) -> Json:
        def describe(token: int) -> Json:
            name, data = self._spell(token)
            return {"token": name, "logprob": logprobs[token].logprob, "bytes": list(data)}

        likeliest = sorted(logprobs, key=lambda token: logprobs[token].rank)[: self._num_top]
        return describe(token) | {"top_logprobs": list(map(describe, likeliest))}
