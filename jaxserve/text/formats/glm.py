"""GLM-4's calls: a turn whose first line is a tool's name, and whose body is the arguments."""

import json

from jaxserve.text.formats.base import Call, CallFormat, Conversation
from jaxserve.text.formats.history import calls_of
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, ToolUse

_TURN = "<|assistant|>"


class GlmCalls(CallFormat):
    openers = markers = (_TURN,)
    stops = ("<|observation|>",)

    def bare_starts(self, use: ToolUse) -> tuple[str, ...]:
        return tuple(name + end for name in use.tools for end in ("\n", " \n"))

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        name = yield from text.run_of(NAME_LETTERS)
        if name and "\n" in (yield from text.spaces()) and (yield from text.peek("{")):
            message.open_call(name)
            message.close_call(is_whole=(yield from text.json_text(message.add_arguments)))

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = lark.either(
            f"({lark.literal(name + '\n')} | {lark.literal(name + ' \n')}) {lark.json(lark.arguments(tool))}"
            for name, tool in use.tools.items()
        )
        return f"{call} ({lark.marker(_TURN)} {call})*" if use.is_parallel else call

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        text = lark.prose(self.openers, self.bare_starts(use))
        return f"({text} ({lark.marker(_TURN)} {self.grammar(lark, use)})?)?"

    def write(self, calls: list[Call]) -> str:
        return _TURN.join(f"{name}\n{json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls)

    def adapt(self, conversation: Conversation) -> Conversation:
        adapted = []
        for message in conversation:
            calls = calls_of(message)
            if message["role"] == "tool":
                adapted.append(message | {"role": "observation"})
            elif message["content"] or not calls:
                adapted.append({key: value for key, value in message.items() if key != "tool_calls"})
            adapted += [
                {"role": "assistant", "metadata": name, "content": json.dumps(arguments, ensure_ascii=False)}
                for name, arguments in calls
            ]
        return adapted
