"""An assistant's message or delta on the wire, when its text has to be parsed for reasoning and tool calls."""

import uuid

from jaxserve.api.call import Json
from jaxserve.outputs import CompletionOutput
from jaxserve.text.formats.message import CallDelta
from jaxserve.text.formats.parser import Parser


class Assistant:
    """One for each choice."""

    def __init__(self, parser: Parser, *, shows_reasoning: bool) -> None:
        self._parser, self._shows_reasoning = parser, shows_reasoning

    def delta(self, choice: CompletionOutput) -> Json:
        parsed = self._parser.add(choice.text, is_last=choice.finish_reason is not None)
        delta: Json = {"content": parsed.content} if parsed.content else {}
        if parsed.reasoning and self._shows_reasoning:
            delta["reasoning"] = delta["reasoning_content"] = parsed.reasoning
        if parsed.calls:
            delta["tool_calls"] = list(map(_call, parsed.calls))
        return delta

    def message(self, choice: CompletionOutput) -> Json:
        delta = self.delta(choice)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return {"role": "assistant", "content": None if delta else "", "refusal": None} | delta

    def finish_reason(self, reason: str | None) -> str | None:
        return "tool_calls" if reason == "stop" and self._parser.has_whole_calls else reason


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
