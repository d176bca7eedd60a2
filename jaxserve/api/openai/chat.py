"""/v1/chat/completions."""

from collections.abc import Mapping
from functools import partial

from jaxserve.api.openai.assistant import Assistant
from jaxserve.api.openai.constraints import blaming
from jaxserve.api.openai.reply import Json, OpenAIReply
from jaxserve.api.openai.schema import ChatBody, TokenizeBody
from jaxserve.api.service import Service
from jaxserve.engine.admission import TextPrompt
from jaxserve.engine.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.sampling_params import SamplingParams, integer
from jaxserve.text.chat import text_of
from jaxserve.text.dialect import Dialect
from jaxserve.text.formats.base import Start
from jaxserve.text.tools import Tool, ToolUse, read_choice, read_tools


def render(service: Service, body: ChatBody | TokenizeBody, tools: Mapping[str, Tool]) -> TextPrompt:
    asked, variables, dialect = body.add_generation_prompt, body.chat_template_kwargs, service.dialect
    if dialect and body.reasoning_effort:
        variables = dialect.effort_variables(body.reasoning_effort) | (variables or {})
    return service.front.admission.render_chat(
        body.messages,
        add_special_tokens=bool(body.add_special_tokens),
        add_generation_prompt=not body.continue_final_message if asked is None else asked,
        continue_final_message=body.continue_final_message,
        variables=service.template_defaults | (variables or {}),
        **dialect.render_options(tools) if dialect else {},
    )


def render_turn(service: Service, body: ChatBody) -> tuple[TextPrompt, ToolUse | None]:
    tools = read_tools(body.tools)
    use = read_choice(tools, body.tool_choice or None, is_parallel=body.parallel_tool_calls)
    if use and not (use.is_required or service.allows_auto_tool_choice):
        problem = "This server runs with --no-enable-auto-tool-choice. Set tool_choice to none, required or a tool."
        raise InvalidRequestError(problem, "tool_choice")
    return render(service, body, tools if use else {}), use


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
        (prompt, use), dialect = render_turn(service, body), service.dialect
        assert dialect, "A model without a chat template renders nothing."
        start = dialect.start(
            prompt.text, text_of(body.messages[-1]["content"], "messages") if body.continue_final_message else None
        )
        if body.reasoning_effort == "none" and start is Start.IN_REASONING:
            raise InvalidRequestError(
                "reasoning_effort is none, but the prompt opens the reasoning.", "reasoning_effort"
            )
        self.requests = [self._admit(dialect, prompt, params, start, use)]
        self._assistants = [
            Assistant(
                dialect.parser(start, use),
                is_parallel=not use or use.is_parallel,
                shows_reasoning=body.include_reasoning,
            )
            for _ in range(params.n if dialect.needs_parser(start, use) else 0)
        ]

    def _admit(
        self, dialect: Dialect, prompt: TextPrompt, params: SamplingParams, start: Start, use: ToolUse | None
    ) -> Request:
        if use and not params.ignore_eos:
            stop_ids = set(dialect.stop_ids()) - self._admission.eos_ids
            params.stop_token_ids = sorted(stop_ids.union(params.stop_token_ids or ()))
        admit = partial(self._admit_prompt, prompt, params, self._engine_id)
        culprit = self._constraint_field
        if dialect.binds_calls(use, has_constraint=bool(culprit)):
            if culprit:  # The two make one grammar, so this is the way to tell which is at fault.
                with blaming(culprit):
                    admit()
            culprit = "tools"
        with blaming(culprit):
            request = admit(frame=partial(dialect.grammar, start, use))
        if params.skip_special_tokens and dialect.needs_parser(start, use):
            for choice in request.choices:
                choice.detokenizer = dialect.detokenizer(request.prompt_token_ids, use) or choice.detokenizer
        return request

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
        if self._assistants:
            return self._parsed_choice(choice, logprobs, must_send=bool(output.prompt_logprobs))
        if self.is_stream:
            return {"delta": {"content": choice.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": choice.text, "refusal": None}, "logprobs": logprobs}

    def _parsed_choice(self, choice: CompletionOutput, logprobs: Json | None, *, must_send: bool) -> Json | None:
        assistant = self._assistants[choice.index]
        said = assistant.delta(choice) if self.is_stream else assistant.message(choice)
        choice.finish_reason = assistant.finish_reason(choice.finish_reason)
        choice.text = ""  # The parser may be holding it back, and then it is no news.
        if not (said or must_send or self._has_news(choice)):
            return None
        return {"delta" if self.is_stream else "message": said, "logprobs": logprobs}

    def _entry(self, token: int, logprobs: dict[int, Logprob]) -> Json:
        def describe(token: int) -> Json:
            name, data = self._spell(token)
            return {"token": name, "logprob": logprobs[token].logprob, "bytes": list(data)}

        likeliest = sorted(logprobs, key=lambda token: logprobs[token].rank)[: self._num_top]
        return describe(token) | {"top_logprobs": list(map(describe, likeliest))}
