"""How one model converses: its chat template, and the formats in which it calls tools and reasons."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from jaxserve.errors import InvalidRequestError
from jaxserve.text.chat import ChatTemplate, read_template
from jaxserve.text.content import NO_PICTURES, PictureMarks, PictureTokens
from jaxserve.text.control_tokens import ControlTokens, Spellings
from jaxserve.text.formats import detection
from jaxserve.text.formats.base import Conversation, Expected, Start
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.parser import Parser
from jaxserve.text.formats.think import ThinkTags
from jaxserve.text.output import PLAIN_TEXT, OutputRules
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tool_prompt import ToolPrompt
from jaxserve.text.tools import Tool, ToolUse

# The tokens of reasoning that each effort allows, where the template has no setting for it. Higher ones have no limit.
_EFFORT_BUDGETS = {"minimal": 512, "low": 2048, "medium": 8192}
_THINKING_SWITCHES = "enable_thinking", "thinking"
_OUTSIDE_ROLES = "user", "tool", "function", "ipython"


class Dialect:
    """Safe to use from any thread."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        call_parser: str | None = None,
        reasoning_parser: str | None = None,
        *,
        tool_source: str | None = None,
        pictures: PictureTokens = NO_PICTURES,
    ) -> None:
        """`tool_source` is another template, for chats with tools."""
        self.source, self._tokenizer, self._pictures = source, tokenizer, pictures
        self._copy = partial(
            Dialect, source, tokenizer, call_parser, reasoning_parser, tool_source=tool_source, pictures=pictures
        )
        self._template = ChatTemplate(source, tokenizer.special_tokens)
        self._tool_template = ChatTemplate(tool_source, tokenizer.special_tokens) if tool_source else self._template
        added = tokenizer.backend.get_added_tokens_decoder()
        self._token_ids = {token.content: token_id for token_id, token in added.items()}
        has_token, both = self._token_ids.__contains__, source + (tool_source or "")
        self.parser_names = detection.choose_names(both, has_token, call_parser, reasoning_parser)
        self._calls = detection.call_format(self.parser_names[0], both, has_token)
        self._reasoning = detection.reasoning_format(self.parser_names[1], both)
        self._prompts = {each: ToolPrompt(each, self._calls) for each in (self._template, self._tool_template)}
        self._control = ControlTokens(tokenizer, both, self._calls.markers + self._reasoning.markers, pictures.reserved)
        # An application writes tags such as <think> on purpose, in its instructions and in the assistant's turns.
        think_tags = self._reasoning.markers if isinstance(self._reasoning, ThinkTags) else ()
        self._turn_tokens = Spellings(self._control.special.difference(think_tags))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._copy, ()

    def warm_up(self) -> None:
        """Build now what the first chat that spells a control token would."""
        self._control.encode(self._control.all.hide("".join(self._control.special)), add_special_tokens=False)

    def finds_control_token(self, text: str) -> bool:
        return self._control.all.pattern.search(text) is not None

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        chat_template: str | None,
        *parser_names: str | None,
        pictures: PictureTokens = NO_PICTURES,
    ) -> "Dialect | None":
        """None if the model has no chat template, and the engine's option gives none."""
        if chat_template is not None:
            return cls(read_template(chat_template), tokenizer, *parser_names, pictures=pictures)
        source = tokenizer.chat_template or tokenizer.tool_template
        if not source:
            return None
        return cls(source, tokenizer, *parser_names, tool_source=tokenizer.tool_template, pictures=pictures)

    def render(
        self,
        messages: Any,
        tools: Mapping[str, Tool],
        *,
        variables: Mapping[str, Any] | None = None,
        add_special_tokens: bool = False,
        **options: bool,
    ) -> TextPrompt:
        """`options` are those of `ChatTemplate.render`. Only the template can write the tokens that mark a turn."""
        template, hide = self._tool_template if tools else self._template, self._turn_tokens.hide
        tools = {name: tool for name, tool in tools.items() if not tool.is_deferred} or tools
        tools = {name: replace(tool, description=hide(tool.description)) for name, tool in tools.items()}

        def arrange(conversation: Conversation) -> dict[str, Any]:
            hidden = [(self._control.all.hide if m["role"] in _OUTSIDE_ROLES else hide)(m) for m in conversation]
            return self._prompts[template].arrange(hidden, tools)

        marks = PictureMarks(self._pictures)
        source = template.render(messages, variables=hide(variables), arrange=arrange, pictures=marks, **options)
        return TextPrompt(
            source=source, add_special_tokens=add_special_tokens, control_tokens=self._control, pictures=marks.shown
        )

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """How to tell the template of OpenAI's `reasoning_effort`."""
        variables = dict.fromkeys(_THINKING_SWITCHES, effort != "none") | {"reasoning_effort": effort}
        return {name: value for name, value in variables.items() if self._template.reads(name)}

    def effort_budget(self, effort: str | None) -> int | None:
        """The tokens of reasoning that an effort allows."""
        if self._reasoning.closer not in self._token_ids and any(map(self._template.reads, _THINKING_SWITCHES)):
            return None  # No budget could be kept, so the effort only turns reasoning on or off.
        if effort == "none":
            return 0
        return None if self._template.reads("reasoning_effort") else _EFFORT_BUDGETS.get(effort or "")

    def reasoning_closer(self, param: str) -> int:
        """The token that ends the reasoning. `param` is the field that needs it."""
        if (token := self._token_ids.get(self._reasoning.closer or "")) is None:
            problem = (
                f"This model has no one token that ends its reasoning, so it cannot be limited. Leave {param} out."
            )
            raise InvalidRequestError(problem, param, code="unsupported_parameter")
        return token

    def start(self, prompt: str, continued: str | None = None) -> Start:
        return self._reasoning.start(prompt, continued)

    def needs_parser(self, start: Start, use: ToolUse | None) -> bool:
        return use is not None or start is not Start.IN_ANSWER

    def parser(self, start: Start, use: ToolUse | None) -> Parser:
        return Parser(partial(self._reasoning.read, start=start, calls=self._calls, use=use))

    def stop_ids(self) -> list[int]:
        """The tokens that end a turn of calls, which not every checkpoint lists among its own."""
        return [self._token_ids[stop] for stop in self._calls.stops if stop in self._token_ids]

    def output_rules(self, start: Start, use: ToolUse | None) -> OutputRules:
        if not self.needs_parser(start, use):
            return PLAIN_TEXT
        markers = self._reasoning.markers + (self._calls.markers if use else ())
        marker_ids = self._tokenizer.special_ids.intersection(map(self._token_ids.get, markers))
        return OutputRules(marker_ids=marker_ids, skip_reasoning=partial(self._reasoning.skip, start=start))

    def grammar(self, start: Start, use: ToolUse | None, constraint: str | None, *, always: bool = False) -> str | None:
        """What to enforce on a whole turn, given the grammar of its answer, if there is one.

        With `always`, a turn that is free to say anything gets a grammar too.
        """
        if not (use or always) and (constraint is None or start is Start.IN_ANSWER):
            return constraint
        lark = Lark(self._token_ids)
        if use and use.is_required:
            answer = None
        elif constraint is not None:
            answer = lark.nested(constraint)
        else:
            answer = lark.rule(self._calls.free_grammar(lark, use) if use else f"{lark.prose(())}?")
        expected = Expected(answer)
        if use:
            mentions = self._calls.mentions(lark, [self._reasoning.closer] if self._reasoning.closer else [])
            expected = Expected(answer, lark.rule(self._calls.grammar(lark, use)), mentions, self._calls.tag)
        return lark.finish(self._reasoning.turn_grammar(lark, start, expected))


def require(dialect: Dialect | None, *, has_tokenizer: bool) -> Dialect:
    if dialect:
        return dialect
    if not has_tokenizer:
        raise InvalidRequestError("messages needs a tokenizer, and skip_tokenizer_init is set.", "messages")
    problem = "This model has no chat template. Send a plain prompt, or start the engine with chat_template."
    raise InvalidRequestError(problem, "messages")
