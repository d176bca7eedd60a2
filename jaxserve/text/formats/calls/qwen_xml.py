"""The calls of Qwen3-Coder, Qwen3.5 and Nemotron 3: a tag for the function, and within it one for each parameter."""

from typing import Any

from jaxserve.text.formats.arguments.qwen_tags import parameters_grammar, read_parameters
from jaxserve.text.formats.arguments.raw_values import write_raw
from jaxserve.text.formats.base import Call, CallFormat
from jaxserve.text.formats.lark import GAP, Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import NAME_LETTERS, ToolUse


class XmlCalls(CallFormat):
    openers = ("<tool_call>", "<function=")  # These models sometimes leave the outer tag out.
    markers = ("<tool_call>", "</tool_call>")
    tag = "<tool_call>"
    after_tag = ("<function=",)

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        if opener == "<tool_call>" and not (yield from text.take_after_spaces("<function=")):
            return
        name = yield from text.run_of(NAME_LETTERS)
        if not (name and (yield from text.take(">"))):
            return
        message.open_call(name)
        yield from text.spaces()
        if (yield from text.peek("{")):
            message.close_call(is_whole=(yield from text.json_text(message.add_arguments)))
            yield from text.take_after_spaces("</function>")
        else:
            message.close_call(is_whole=(yield from read_parameters(text, message, use.parameters_of(name))))
        yield from text.take_after_spaces("</tool_call>")

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = lark.rule(rf'{lark.marker("<tool_call>")} "\n<function=" {_function(lark, use)}')
        # Nemotron ends its last call with a newline too, which must not bind it to make another.
        return rf'{call} ("\n" {call})* {GAP}' if use.is_parallel else call

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        function = _function(lark, use)
        return self._among_text(lark, use, [rf'"\n<function=" {function}', function])

    def write(self, calls: list[Call]) -> str:
        def parameters(arguments: Any) -> str:
            if not isinstance(arguments, dict):
                return f"{as_json(arguments)}\n"
            return "".join(f"<parameter={key}>\n{write_raw(value)}\n</parameter>\n" for key, value in arguments.items())

        return "\n".join(
            f"<tool_call>\n<function={name}>\n{parameters(given)}</function>\n</tool_call>" for name, given in calls
        )


def _function(lark: Lark, use: ToolUse) -> str:
    """All of a call that follows `<function=`."""
    return lark.either(
        f"{lark.literal(f'{name}>')} {parameters_grammar(lark, tool)}" for name, tool in use.tools.items()
    )
