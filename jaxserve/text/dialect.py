"""How one model converses: its chat template, and the formats in which it calls tools and reasons."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from jaxserve.errors import InvalidRequestError
from jaxserve.text.chat import ChatTemplate, read_template
from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.formats import detection
from jaxserve.text.formats.base import Start
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.parser import MarkerDetokenizer, Parser
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.text.tool_prompt import ToolPrompt
from jaxserve.text.tools import Tool, ToolUse


class Dialect:
    """Safe to use from any thread."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        self._template, self._tokenizer = ChatTemplate(source, tokenizer.special_tokens), tokenizer
        self.source = source
        added = tokenizer.backend.get_added_tokens_decoder()
        self._token_ids = {token.content: token_id for token_id, token in added.items()}
        has_token = self._token_ids.__contains__
        self.parser_names = detection.choose_names(source, has_token, call_parser, reasoning_parser)
        self._calls = detection.call_format(self.parser_names[0], source, has_token)
        self._reasoning = detection.reasoning_format(self.parser_names[1])
        self._prompt = ToolPrompt(self._template, self._calls)
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    @classmethod
    def of(cls, tokenizer: Tokenizer, chat_template: str | None, *parser_names: str | None) -> "Dialect | None":
        """None if the model has no chat template, and the engine's option gives none."""
        source = tokenizer.chat_template if chat_template is None else read_template(chat_template)
        return cls(source, tokenizer, *parser_names) if source else None

    def render_options(self, tools: Mapping[str, Tool]) -> dict[str, Any]:
        """For `Admission.render_chat`."""
        return {"template": self._template, "arrange": partial(self._prompt.arrange, tools=tools)}

    def reads(self, variable: str) -> bool:
        return self._template.reads(variable)

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """How to tell the template of OpenAI's `reasoning_effort`."""
        variables: dict[str, Any] = {}
        if self._template.reads("enable_thinking"):
            variables["enable_thinking"] = effort != "none"
        if self._template.reads("reasoning_effort"):
            variables["reasoning_effort"] = effort
        if not variables and effort != "none":
            problem = "This model's chat template has no setting for reasoning. Leave reasoning_effort out."
            raise InvalidRequestError(problem, "reasoning_effort", code="unsupported_parameter")
        return variables

    def start(self, prompt: str, continued: str | None = None) -> Start:
        return self._reasoning.start(prompt, continued)

    def needs_parser(self, start: Start, use: ToolUse | None) -> bool:
        return use is not None or start is not Start.IN_ANSWER

    def parser(self, start: Start, use: ToolUse | None) -> Parser:
        return Parser(partial(self._reasoning.read, start=start, calls=self._calls, use=use))

    def stop_ids(self) -> list[int]:
        """The tokens that end a turn of calls, which not every checkpoint lists among its own."""
        return [self._token_ids[stop] for stop in self._calls.stops if stop in self._token_ids]

    def detokenizer(self, prompt: list[int], use: ToolUse | None) -> Detokenizer | None:
        """One that skips special tokens but for the parser's markers. None if no marker is special."""
        markers = self._reasoning.markers + (self._calls.markers if use else ())
        kept = self._special_ids.intersection(map(self._token_ids.get, markers))
        return MarkerDetokenizer(self._tokenizer, prompt, self._special_ids, kept) if kept else None

    def binds_calls(self, use: ToolUse | None, *, has_constraint: bool) -> bool:
        """Whether calls are part of the grammar."""
        return bool(use and (use.is_required or has_constraint or any(tool.is_strict for tool in use.tools.values())))

    def grammar(self, start: Start, use: ToolUse | None, constraint: str | None) -> str | None:
        """What to enforce on a whole turn, given the grammar of its answer, if there is one."""
        if not (use and self.binds_calls(use, has_constraint=constraint is not None)):
            if constraint is None or start is Start.IN_ANSWER:
                return constraint
            use = None
        lark = Lark(self._token_ids, binds_every_tool=bool(use and use.is_required))
        calls = lark.rule(self._calls.grammar(lark, use)) if use else None
        if use and use.is_required:
            answer = None
        elif use and constraint is None:
            answer = lark.prose(self._calls.openers, self._calls.bare_starts(use))
            if (between := self._calls.after_prose(lark)) is not None:
                answer = f"{answer} ({between} {calls})?"
        else:
            answer = constraint and lark.nested(constraint)
        return lark.finish(self._reasoning.turn_grammar(lark, start, answer, calls))
