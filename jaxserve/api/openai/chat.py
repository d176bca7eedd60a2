"""/v1/chat/completions."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain

from jaxserve.api.openai.assistant import Assistant
from jaxserve.api.openai.constraints import blaming
from jaxserve.api.openai.reply import Json, OpenAIReply
from jaxserve.api.openai.schema import ChatBody, TokenizeBody
from jaxserve.api.openai.tool_binding import looser_uses
from jaxserve.api.service import Service
from jaxserve.engine.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.messages import ThinkingBudget
from jaxserve.outputs import CompletionOutput, Logprob, RequestOutput
from jaxserve.sampling_params import integer
from jaxserve.text.chat import text_of
from jaxserve.text.dialect import Dialect
from jaxserve.text.formats.base import Start
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tools import Tool, ToolUse, read_choice, read_tools


def render(service: Service, body: ChatBody | TokenizeBody, tools: Mapping[str, Tool]) -> TextPrompt:
    dialect, asked = service.front.admission.for_chats(service.dialect), body.add_generation_prompt
    for_effort = dialect.effort_variables(body.reasoning_effort) if body.reasoning_effort else {}
    return dialect.render(
        body.messages,
        tools,
        add_special_tokens=bool(body.add_special_tokens),
        add_generation_prompt=not body.continue_final_message if asked is None else asked,
        continue_final_message=body.continue_final_message,
        variables=service.template_defaults | for_effort | (body.chat_template_kwargs or {}),
    )


def _thinking_budget(dialect: Dialect, body: ChatBody, start: Start, max_tokens: int | None) -> ThinkingBudget | None:
    """A model that does not reason keeps within any budget."""
    tokens, param = dialect.effort_budget(body.reasoning_effort), "reasoning_effort"
    if body.thinking_token_budget is not None and body.reasoning_effort != "none":
        param = "thinking_token_budget"
        tokens = integer(param, body.thinking_token_budget, -1, 2**31)
    if tokens is None or not 0 <= tokens < (max_tokens or math.inf) or start is Start.IN_ANSWER:
        return None
    return ThinkingBudget(tokens=tokens, closer=dialect.reasoning_closer(param))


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
        if body.logprob_token_ids and not body.logprobs:
            raise InvalidRequestError("logprob_token_ids needs logprobs to be true.", "logprob_token_ids")
        own: Json = {"logprobs": self._num_top if body.logprobs else None}
        if body.max_completion_tokens is not None:
            own["max_tokens"] = integer("max_completion_tokens", body.max_completion_tokens, 0)
        params = self._sampling_params(usual_max_tokens=None, **own)
        (prompt, use), dialect = render_turn(service, body), self._admission.for_chats(service.dialect)
        continued = text_of(body.messages[-1].get("content") or "", "messages") if body.continue_final_message else None
        start = dialect.start(prompt.text, continued)
        if use and not params.ignore_eos:
            stop_ids = set(dialect.stop_ids()) - self._admission.eos_ids
            params.stop_token_ids = sorted(stop_ids.union(params.stop_token_ids or ()))
        budget = _thinking_budget(dialect, body, start, params.max_tokens)

        def admit(bound: ToolUse | None) -> Request:
            frame = partial(dialect.grammar, start, bound, always=budget is not None)
            return self._admit_prompt(prompt, params, self._engine_id, frame=frame, thinking_budget=budget)

        self.requests = [request := self._admit(service, admit, use)]
        self._assistants = []
        for choice in request.choices if dialect.needs_parser(start, use) else ():
            self._assistants.append(Assistant(dialect.parser(start, use), shows_reasoning=body.include_reasoning))
            if params.skip_special_tokens:
                choice.detokenizer = dialect.detokenizer(request.prompt_token_ids, use) or choice.detokenizer
            if choice.stops:
                choice.stops = dialect.outside_reasoning(start, choice.stops)

    def _admit(self, service: Service, admit: Callable[[ToolUse | None], Request], use: ToolUse | None) -> Request:
        """A constraint and the tools make one grammar, so each is tried alone to tell which is at fault."""
        if self._constraint_field or not use:
            with blaming(self._constraint_field):
                request = admit(None)
            if not use:
                return request
        with blaming("tools"):
            for attempt in chain([use], looser_uses(service, use)):
                try:
                    return admit(attempt)
                except InvalidRequestError as error:
                    if error.param != "structured_outputs":
                        raise
                    refusal = error
            raise refusal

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

        ranked, listed = sorted(logprobs, key=lambda token: logprobs[token].rank), self._options.logprob_token_ids
        others = [other for other in ranked if other in listed] if listed else ranked[: self._num_top]
        return describe(token) | {"top_logprobs": list(map(describe, others))}
