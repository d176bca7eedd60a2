"""Calls that are JSON objects with a name and arguments, and differ only in what stands around them."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from jaxserve.text.formats.base import Call, CallFormat, Conversation
from jaxserve.text.formats.history import calls_as_text, one_call_a_turn
from jaxserve.text.formats.lark import ANY_SPACE, ANY_TEXT, Lark
from jaxserve.text.formats.message import Message, as_json
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.formats.schemas import embedded
from jaxserve.text.tools import NAME, Tool, ToolUse

_ARGUMENT_KEYS = ("arguments", "parameters")
_UP_TO_THE_NAME = rf'{ANY_SPACE} /(\[\s*)?\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"/'
_UP_TO_THE_ARGUMENTS = r'/,[ \n]{0,32}"(arguments|parameters)": ?/'


class JsonCalls(CallFormat):
    """Reads one object, several, or a list of them, whichever the model writes."""

    BRACKETS: ClassVar[Mapping[str, str | None]] = {}
    """Each opener, and what closes it."""
    MAY_BE_BARE: ClassVar[bool] = False
    """Whether an answer may be a call with no opener. Then only an offered tool's name tells a call from other JSON."""
    KEY: ClassVar[str] = "arguments"

    def __init__(self) -> None:
        self.openers = tuple(self.BRACKETS)
        self.markers = (*self.openers, *filter(None, self.BRACKETS.values()))

    def bare_starts(self, use: ToolUse) -> tuple[str, ...]:
        return ("{", "[") if self.MAY_BE_BARE else ()

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        is_list = (opener or "").endswith("[") or (yield from text.take_after_spaces("["))
        end = text.position
        while (yield from self._read_call(text, message, use)):
            end = text.position
            yield from text.take_after_spaces(",", ";")
        text.position = end
        if is_list:
            yield from text.take_after_spaces("]")
        if opener and (closer := self.BRACKETS[opener]):
            yield from text.take_after_spaces(closer)

    def _read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        if not (yield from text.take_after_spaces("{")):
            return False
        name, arguments = None, None
        while key := (yield from _read_key(text)):
            if key in _ARGUMENT_KEYS and name and (yield from text.peek("{")):
                message.open_call(name)
                message.close_call(is_whole=(yield from text.json_text(message.add_arguments)))
                yield from _read_tail(text)
                return True
            value = yield from text.json_value()
            if key == "name" and isinstance(value, str):
                if not (value in use.tools if self.MAY_BE_BARE else NAME.fullmatch(value)):
                    return False
                name = value
            elif key in _ARGUMENT_KEYS and isinstance(value, dict | str):
                arguments = value if isinstance(value, str) else as_json(value)
            elif key not in ("id", "type") or value is None:
                return False
            yield from text.take_after_spaces(",")
        if not name or (arguments is None and self.MAY_BE_BARE) or not (yield from text.take_after_spaces("}")):
            return False
        message.open_call(name)
        message.add_arguments(arguments or "{}")
        return True

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        """For calls that may be bare. Until an offered tool has been named, JSON is text like any other."""
        openers = " | ".join(map(lark.literal, self.openers))
        first_lead = lark.terminal(f"({ANY_TEXT} ({openers}))? {_UP_TO_THE_NAME}")
        later_lead = lark.terminal(f"{ANY_TEXT} ({openers}) {_UP_TO_THE_NAME}")
        names = {name: lark.literal(f'{name}"') for name in use.tools}
        offered = lark.terminal(" | ".join(names.values()))
        text, other_text = lark.text_unlike([first_lead]), lark.text_unlike([offered, later_lead])
        past_another_name = lark.rule(lark.terminal(f"{later_lead} & ~({offered} {ANY_TEXT})"), "[lazy]")
        lead = f"{lark.rule(first_lead, '[lazy]')} {past_another_name}*"
        first = lark.either(
            f"{names[name]} {_UP_TO_THE_ARGUMENTS} {lark.json(lark.arguments(tool))}"
            for name, tool in use.tools.items()
        )
        others = rf"(/[,;][ \n]{{0,8}}|\n/ {self._one_call(lark, use)})*" if use.is_parallel else ""
        closers = [closer for closer in self.BRACKETS.values() if closer]
        spelt = " | ".join(lark.literal(closer) for closer in closers if not lark.is_token(closer))
        ending = lark.terminal(r"/\n?\]?\n?/" + (f" ({spelt})?" if spelt else ""))
        ending += "".join(f" {lark.marker(closer)}?" for closer in filter(lark.is_token, closers))
        tokens = "".join(f"({text}? {lark.marker(opener)})? " for opener in filter(lark.is_token, self.openers))
        return rf"{tokens}({text} | {lead} ({other_text} | {first} /[ \n]{{0,32}}\}}/ {others} {ending})?)?"

    def _one_call(self, lark: Lark, use: ToolUse) -> str:
        # As one schema, a call can be told from an answer in JSON however long the two run alike.
        options, definitions = [], {}
        for place, tool in enumerate(use.tools.values()):
            definitions[f"tool{place}"] = embedded(lark.arguments(tool), f"#/$defs/tool{place}")
            properties = {"name": {"const": tool.name}, self.KEY: {"$ref": f"#/$defs/tool{place}"}}
            closed = {"required": list(properties), "additionalProperties": False}
            options.append({"type": "object", "properties": properties, **closed})
        return lark.json({"anyOf": options, "$defs": definitions})

    def _list(self, lark: Lark, use: ToolUse) -> str:
        call = self._one_call(lark, use)
        return f'"[" {call} ("," " "? {call})* "]"' if use.is_parallel else f'"[" {call} "]"'

    def _objects(self, calls: list[Call]) -> list[str]:
        return [as_json({"name": name, self.KEY: arguments}) for name, arguments in calls]


def _read_key(text: Scanner) -> Reading[str | None]:
    """A key and its colon. Reads nothing if there are none."""
    start = text.position
    yield from text.spaces()
    key = (yield from text.peek('"')) and (yield from text.json_value())
    if key and (yield from text.take_after_spaces(":")):
        yield from text.spaces()
        return key
    text.position = start
    return None


def _read_tail(text: Scanner) -> Reading[None]:
    """What follows the arguments in their object. Anything but an id is left to become content."""
    start = text.position
    key = (yield from text.take_after_spaces(",")) and (yield from _read_key(text))
    if key not in ("id", "type") or (yield from text.json_value()) is None:
        text.position = start
    yield from text.take_after_spaces("}")


class PlainCalls(JsonCalls):
    """For a model with no format of its own. Left to itself, such a model often adds a fence or a tag."""

    BRACKETS: ClassVar = {"```json": "```", "<tool_call>": "</tool_call>"}
    MAY_BE_BARE = True

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = self._one_call(lark, use)
        return rf'{call} ("\n" {call})*' if use.is_parallel else call

    def write(self, calls: list[Call]) -> str:
        return "\n".join(self._objects(calls))


class HermesCalls(JsonCalls):
    BRACKETS: ClassVar = {"<tool_call>": "</tool_call>"}
    tag = "<tool_call>"
    after_tag = ("{", "[")

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = lark.rule(f"{lark.marker('<tool_call>')} {self._after_opener(lark, use)}")
        return rf'{call} ("\n" {call})*' if use.is_parallel else call

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        return self._among_text(lark, use, [self._after_opener(lark, use)])

    def _after_opener(self, lark: Lark, use: ToolUse) -> str:
        return lark.rule(rf'"\n" {self._one_call(lark, use)} "\n" {lark.marker("</tool_call>")}')

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in self._objects(calls))


class LlamaCalls(JsonCalls):
    BRACKETS: ClassVar = {"<|python_tag|>": None}
    MAY_BE_BARE = True
    KEY = "parameters"
    stops = ("<|eom_id|>",)

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        call = self._one_call(lark, use)
        return f"{lark.marker('<|python_tag|>')}? {call}" + (f' (";" " "? {call})*' if use.is_parallel else "")

    def write(self, calls: list[Call]) -> str:
        return "; ".join(self._objects(calls))

    def adapt(self, conversation: Conversation) -> Conversation:
        return one_call_a_turn(conversation)


class PhiCalls(JsonCalls):
    BRACKETS: ClassVar = {"<|tool_call|>": "<|/tool_call|>", "functools[": None}
    MAY_BE_BARE = True

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        calls = lark.rule(self._list(lark, use))
        return f"({lark.marker('<|tool_call|>')} {calls} {lark.marker('<|/tool_call|>')}? | {calls})"

    def write(self, calls: list[Call]) -> str:
        return f"<|tool_call|>[{', '.join(self._objects(calls))}]<|/tool_call|>"

    def describe_in_message(self, tools: Iterable[Tool]) -> dict[str, Any]:
        return {"tools": as_json([tool.description["function"] for tool in tools])}


class GraniteCalls(JsonCalls):
    """Of Granite 3. Granite 4 writes as Hermes does."""

    BRACKETS: ClassVar = {"<|tool_call|>": None, "<tool_call>": None}
    MAY_BE_BARE = True

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        return f"{lark.marker('<|tool_call|>')}? {self._list(lark, use)}"

    def write(self, calls: list[Call]) -> str:
        return f"<|tool_call|>[{', '.join(self._objects(calls))}]"

    def adapt(self, conversation: Conversation) -> Conversation:
        """The template shows a tool's result in a turn of its own, but not the call."""
        return calls_as_text(conversation, self.write)


class NemotronCalls(JsonCalls):
    """Of Nemotron Nano 2. Nemotron 3 writes as Qwen3-Coder does."""

    BRACKETS: ClassVar = {"<TOOLCALL>": "</TOOLCALL>"}
    tag = "<TOOLCALL>"
    after_tag = ("[",)

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        return f"{lark.marker('<TOOLCALL>')} {self._after_opener(lark, use)}"

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        return self._among_text(lark, use, [self._after_opener(lark, use)])

    def _after_opener(self, lark: Lark, use: ToolUse) -> str:
        return lark.rule(f"{self._list(lark, use)} {lark.marker('</TOOLCALL>')}")

    def write(self, calls: list[Call]) -> str:
        return f"<TOOLCALL>[{', '.join(self._objects(calls))}]</TOOLCALL>"
