"""Gemma 4's calls: `call:NAME{key:value}`, each in a frame of its own."""

from typing import Any

from jaxserve.text.formats.arguments.gemma_values import ValueGrammar, write_value
from jaxserve.text.formats.arguments.literals import GEMMA_QUOTE, read_literal
from jaxserve.text.formats.base import Conversation
from jaxserve.text.formats.calls.framed import FramedCalls
from jaxserve.text.formats.lark import Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, Tool, ToolUse


class GemmaCalls(FramedCalls):
    OPENER = "<|tool_call>"
    CLOSER = "<tool_call|>"
    INNER_MARKERS = (GEMMA_QUOTE,)
    SHARES_A_FRAME = False
    stops = ("<|tool_response>",)

    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        if not (yield from text.take_after_spaces("call:")):
            return False
        name = yield from text.run_of(NAME_LETTERS)
        if not (name and (yield from text.peek("{"))):
            return False
        message.open_call(name)
        message.close_call(is_whole=(yield from read_literal(text, message.add_arguments)))
        return True

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.literal(f'call:{tool.name}')} {ValueGrammar(lark, tool).arguments()}"

    def write_call(self, name: str, arguments: Any, place: int) -> str:
        return f"call:{name}{write_value(arguments)}"

    def adapt(self, conversation: Conversation) -> Conversation:
        """The template would put a message's text after its calls' results, and end the model's turn there."""
        adapted = []
        for message in conversation:
            if "tool_calls" in message and message["content"]:
                adapted.append({key: value for key, value in message.items() if key != "tool_calls"})
                adapted.append({"role": message["role"], "content": "", "tool_calls": message["tool_calls"]})
            else:
                adapted.append(message)
        return adapted
