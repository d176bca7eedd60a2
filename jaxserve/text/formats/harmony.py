"""gpt-oss's format: a turn is several messages, and each one's header says whether it is reasoning, a call or text.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
"""

import re
from typing import Any

from jaxserve.text.formats.base import Call, CallFormat, Conversation, Expected, ReasoningFormat, Start
from jaxserve.text.formats.history import one_call_a_turn
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner, discard
from jaxserve.text.tools import NAME, Tool, ToolUse

_START, _CHANNEL, _CONSTRAIN, _BODY = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CALL_CHANNELS = '("commentary" | "analysis")'
_RECIPIENT = re.compile(rf"to=functions\.({NAME.pattern})")
_EMPTY_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*)?")


class Harmony(CallFormat, ReasoningFormat):
    markers = (_START, _CHANNEL, _CONSTRAIN, _BODY, *_ENDS)
    stops = ("<|call|>",)
    closer = "<|end|>"

    def start(self, prompt: str, continued: str | None) -> Start:
        return Start.BEFORE_REASONING if continued is None else Start.IN_ANSWER

    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        has_header = start is Start.BEFORE_REASONING and bool((yield from text.peek(_CHANNEL, _START, " to=")))
        while True:
            pieces: list[str] = []
            if has_header and not (yield from text.through([_BODY], pieces.append)):
                if not _EMPTY_HEADER.fullmatch(header := "".join(pieces)):
                    message.add_content(header)
                return
            header = "".join(pieces)
            if use and (recipient := _RECIPIENT.search(header)):
                message.open_call(recipient[1])
                yield from text.spaces()
                message.close_call(is_whole=(yield from text.json_text(message.add_arguments)))
                sink = message.add_arguments
            else:
                sink = message.add_reasoning if f"{_CHANNEL}analysis" in header else message.add_content
            if not (yield from text.through(_ENDS, sink)):
                return
            has_header = True

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        yield from self.read(text, message, Start.BEFORE_REASONING, self, use)

    def skip(self, text: Scanner, start: Start) -> Reading[None]:
        if start is Start.BEFORE_REASONING and (yield from text.peek(_CHANNEL, _START, " to=")):
            header: list[str] = []
            while (yield from text.through([_BODY], header.append)) and f"{_CHANNEL}analysis" in "".join(header):
                header.clear()
                yield from text.through(_ENDS, discard)

    def turn_grammar(self, lark: Lark, start: Start, expected: Expected) -> str:
        channel, constrain, body = map(lark.marker, (_CHANNEL, _CONSTRAIN, _BODY))
        again = f'{lark.text_through("<|end|>", self.markers)} {lark.marker(_START)} "assistant"'
        answer, calls = expected.answer, expected.calls
        if start is Start.IN_ANSWER:
            return lark.either(filter(None, (answer, calls and f"{again} {calls}")))
        final = answer and f'{channel} "final" (" " {constrain} /json|JSON/)? {body} {answer}'
        if answer and calls:  # The model may tell the user what it is about to call.
            calls = f'({channel} "commentary" {body} {again})? {calls}'
        return f'({channel} "analysis" {body} {again})? {lark.either(filter(None, (final, calls)))}'

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        """One call, since the model ends its turn after each."""
        channel, constrain, body = map(lark.marker, (_CHANNEL, _CONSTRAIN, _BODY))
        kind = lark.rule(f'(" "? {constrain} "json" | " " "json")? {body}')
        options = []
        for name, tool in use.tools.items():
            recipient = f'" " {lark.literal(f"to=functions.{name}")}'
            header = f"({channel} {_CALL_CHANNELS} {recipient} | {recipient} {channel} {_CALL_CHANNELS})"
            options.append(f"{header} {kind} {lark.json(lark.arguments(tool))}")
        return lark.either(options)

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        """Calls are messages of their own."""
        return f"{lark.prose(self.markers)}?"

    def write(self, calls: list[Call]) -> str:
        return f"<|call|>{_START}assistant".join(
            f"{_CHANNEL}commentary to=functions.{name} {_CONSTRAIN}json{_BODY}{as_json(given)}" for name, given in calls
        )

    def describe(self, tool: Tool) -> dict[str, Any]:
        return {"type": "function", "function": {"description": ""} | tool.description["function"]}

    def adapt(self, conversation: Conversation) -> Conversation:
        # The template takes reasoning as `thinking`, and refuses it beside both content and a call.
        return [
            {"thinking": message["reasoning"]} | message
            if "reasoning" in message and not message["content"]
            else message
            for message in one_call_a_turn(conversation)
        ]
