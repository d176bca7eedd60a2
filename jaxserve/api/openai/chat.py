"""/v1/chat/completions."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from jaxserve.api.call import Call, Json
from jaxserve.api.context import Context
from jaxserve.api.openai.assistant import Assistant
from jaxserve.api.openai.constraints import blaming, read_constraint
from jaxserve.api.openai.reply import OpenAIReply, length_penalty_of, sampling_params
from jaxserve.api.openai.schema import ChatBody, TokenizeBody
from jaxserve.api.openai.tool_binding import looser_uses
from jaxserve.engine.admission.admission import Settings
from jaxserve.engine.admission.pictures.prompt import PicturePrompt
from jaxserve.errors import InvalidRequestError
from jaxserve.outputs import CompletionOutput, Logprob
from jaxserve.protocol.messages import ThinkingBudget
from jaxserve.sampling_params import integer
from jaxserve.text.content import parts_of
from jaxserve.text.dialect import Dialect
from jaxserve.text.formats.base import Start
from jaxserve.text.grammars.constraints import to_lark
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tools import Tool, ToolUse, read_choice, read_tools


def render(context: Context, body: ChatBody | TokenizeBody, tools: Mapping[str, Tool]) -> TextPrompt | PicturePrompt:
    dialect, asked = context.chat_dialect, body.add_generation_prompt
    for_effort = dialect.effort_variables(body.reasoning_effort) if body.reasoning_effort else {}
    prompt = dialect.render(
        body.messages,
        tools,
        add_special_tokens=bool(body.add_special_tokens),
        add_generation_prompt=not body.continue_final_message if asked is None else asked,
        continue_final_message=body.continue_final_message,
        variables=(context.args.default_chat_template_kwargs or {}) | for_effort | (body.chat_template_kwargs or {}),
    )
    return context.with_pictures(prompt, body.mm_processor_kwargs)


def _thinking_budget(dialect: Dialect, body: ChatBody, start: Start, max_tokens: int | None) -> ThinkingBudget | None:
    """A model that does not reason keeps within any budget."""
    tokens, param = dialect.effort_budget(body.reasoning_effort), "reasoning_effort"
    if body.thinking_token_budget is not None and body.reasoning_effort != "none":
        param = "thinking_token_budget"
        tokens = integer(param, body.thinking_token_budget, -1, 2**31)
    if tokens is None or not 0 <= tokens < (max_tokens or math.inf) or start is Start.IN_ANSWER:
        return None
    return ThinkingBudget(tokens=tokens, closer=dialect.reasoning_closer(param))


def render_turn(context: Context, body: ChatBody) -> tuple[TextPrompt | PicturePrompt, ToolUse | None]:
    tools = read_tools(body.tools)
    use = read_choice(tools, body.tool_choice or None, is_parallel=body.parallel_tool_calls)
    if use and not (use.is_required or context.args.enable_auto_tool_choice):
        problem = "This server runs with --no-enable-auto-tool-choice. Set tool_choice to none, required or a tool."
        raise InvalidRequestError(problem, "tool_choice")
    return render(context, body, tools if use else {}), use


def _settings_with_tools(
    context: Context, settings_for: Callable[[ToolUse | None], Settings], use: ToolUse | None, field: str | None
) -> Settings:
    """A constraint, from `field`, and the tools make one grammar, so each is tried alone to tell which is at fault."""
    if field or not use:
        with blaming(field):
            settings = settings_for(None)
        if not use:
            return settings
    with blaming("tools"):
        for attempt in chain([use], looser_uses(context, use)):
            try:
                return settings_for(attempt)
            except InvalidRequestError as error:
                if error.param != "structured_outputs":
                    raise
                refusal = error
        raise refusal


class ChatReply(OpenAIReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody) -> None:
        super().__init__(context, body)
        admission = context.admission
        options = context.admission_options(body.model, body.priority, body.cache_salt)
        constraint_field, constraint = read_constraint(body)
        self._num_top = integer("top_logprobs", body.top_logprobs or 0, 0, admission.max_logprobs)
        if self._num_top and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.logprob_token_ids and not body.logprobs:
            raise InvalidRequestError("logprob_token_ids needs logprobs to be true.", "logprob_token_ids")
        own: Json = {"logprobs": self._num_top if body.logprobs else None, "structured_outputs": constraint}
        if body.max_completion_tokens is not None:
            own["max_tokens"] = integer("max_completion_tokens", body.max_completion_tokens, 0)
        params = sampling_params(context, body, usual_max_tokens=None, **own)
        prompt, use = render_turn(context, body)
        dialect = context.chat_dialect
        continued = None
        if body.continue_final_message:
            parts = parts_of(body.messages[-1].get("content") or "", "messages")
            continued = "".join(part for part in parts if isinstance(part, str))
        start = dialect.start(prompt.text, continued)
        if use and not params.ignore_eos:
            stop_ids = set(dialect.stop_ids()) - admission.eos_ids
            params.stop_token_ids = sorted(stop_ids.union(params.stop_token_ids or ()))
        budget = _thinking_budget(dialect, body, start, params.max_tokens)
        options |= {"thinking_budget": budget, "output_rules": dialect.output_rules(start, use)}
        options["length_penalty"] = length_penalty_of(body)
        with blaming(constraint_field):
            answer = to_lark(constraint) if constraint else None

        def settings_for(bound: ToolUse | None) -> Settings:
            lark = dialect.grammar(start, bound, answer, always=budget is not None)
            return admission.settings(params, lark=lark, **options)

        settings = _settings_with_tools(context, settings_for, use, constraint_field)
        checked = admission.prompt(prompt, settings, text=prompt.text if context.keeps_prompts else None)
        self.call = Call(name=self.id, settings=settings, prompts=[checked])
        self._dialect = dialect
        self._start = start
        self._use = use and replace(
            use, tools={name: replace(tool, description={}) for name, tool in use.tools.items()}
        )
        self._needs_parser = dialect.needs_parser(start, use)
        self._shows_reasoning = body.include_reasoning
        self._assistants: dict[int, Assistant] = {}
        """For the choices that have begun and not ended."""
        self._owes_prompt_logprobs = body.prompt_logprobs is not None

    def whole(self) -> Json:
        return super().whole() | self._about_prompt()

    def first_events(self) -> Iterator[Json]:
        request = self.call.requests[0]
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for choice in request.choices:
            event = self._chunk({"index": choice.index, **opening})
            if self._returns_token_ids and not choice.index:
                event["prompt_token_ids"] = request.prompt_token_ids
            yield event

    def events(self, place: int, news: CompletionOutput) -> list[Json]:
        events = super().events(place, news)
        if self._owes_prompt_logprobs:
            events[0] |= self._about_prompt()
        return events

    def _about_prompt(self) -> Json:
        request = self.call.requests[0]
        fields: Json = {}
        if self._owes_prompt_logprobs:
            fields["prompt_logprobs"] = request.logprobs_of_prompt()
            self._owes_prompt_logprobs = False
        if self._returns_token_ids:
            fields["prompt_token_ids"] = request.prompt_token_ids
        return fields

    def logprob_entries(self, index: int, positions: range) -> Iterator[Json]:
        for token, logprobs in self.call.requests[0].logprobs_at(index, positions):
            yield self._entry(token, logprobs)

    def _fields(self, place: int, news: CompletionOutput) -> Json | None:
        if not (self._has_news(news) or self._owes_prompt_logprobs):
            return None
        logprobs = None
        if self.call.settings.params.logprobs is not None:
            logprobs = {"content": self.logprob_entries(news.index, self.call.requests[0].positions_of(news))}
        if self._needs_parser:
            return self._parsed_fields(news, logprobs)
        if self.is_stream:
            return {"delta": {"content": news.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": news.text, "refusal": None}, "logprobs": logprobs}

    def _parsed_fields(self, news: CompletionOutput, logprobs: Json | None) -> Json | None:
        assistant = self._assistants.pop(news.index, None)
        if assistant is None:
            assistant = Assistant(self._dialect.parser(self._start, self._use), shows_reasoning=self._shows_reasoning)
        if news.finish_reason is None:
            self._assistants[news.index] = assistant
        said = assistant.delta(news) if self.is_stream else assistant.message(news)
        news.finish_reason = assistant.finish_reason(news.finish_reason)
        news.text = ""  # The parser may be holding it back, and then it is no news.
        if not (said or self._owes_prompt_logprobs or self._has_news(news)):
            return None
        return {"delta" if self.is_stream else "message": said, "logprobs": logprobs}

    def _entry(self, token: int, logprobs: dict[int, Logprob]) -> Json:
        def describe(token: int) -> Json:
            name, data = self._spell(token)
            return {"token": name, "logprob": logprobs[token].logprob, "bytes": list(data)}

        ranked = sorted(logprobs, key=lambda token: logprobs[token].rank)
        listed = self.call.settings.params.logprob_token_ids
        others = [other for other in ranked if other in listed] if listed else ranked[: self._num_top]
        return describe(token) | {"top_logprobs": list(map(describe, others))}
