"""Calls that stand in a frame of two markers: all of a turn's calls in one frame, or each call in its own."""

from abc import abstractmethod
from typing import Any, ClassVar

from jaxserve.text.formats.base import Call, CallFormat
from jaxserve.text.formats.lark import GAP, Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner
from jaxserve.text.tools import Tool, ToolUse


class FramedCalls(CallFormat):
    OPENER: ClassVar[str]
    CLOSER: ClassVar[str | None]
    """None if the frame ends with its call."""
    INNER_MARKERS: ClassVar[tuple[str, ...]] = ()
    SHARES_A_FRAME: ClassVar[bool] = True
    separator = ""
    """What the template writes between calls."""

    def __init__(self) -> None:
        self.tag = self.OPENER
        self.openers = (self.OPENER,)
        self.markers = (self.OPENER, *filter(None, [self.CLOSER]), *self.INNER_MARKERS)

    @abstractmethod
    def read_call(self, text: Scanner, message: Message, use: ToolUse) -> Reading[bool]:
        """Says whether there was one. If not, it may leave the position anywhere."""

    @abstractmethod
    def call_grammar(self, lark: Lark, tool: Tool) -> str: ...

    @abstractmethod
    def write_call(self, name: str, arguments: Any, place: int) -> str: ...

    def read_calls(self, text: Scanner, message: Message, use: ToolUse, opener: str | None) -> Reading[None]:
        end = text.position
        while (yield from self.read_call(text, message, use)):
            end = text.position
            if not self.SHARES_A_FRAME:
                break
        text.position = end
        if self.CLOSER:
            yield from text.take_after_spaces(self.CLOSER)

    def grammar(self, lark: Lark, use: ToolUse) -> str:
        frame = f"{lark.marker(self.OPENER)} {self._after_opener(lark, use)}"
        return f"{GAP} ({frame} {GAP})+" if use.is_parallel and not self.SHARES_A_FRAME else f"{GAP} {frame}"

    def free_grammar(self, lark: Lark, use: ToolUse) -> str:
        return self._among_text(lark, use, [self._after_opener(lark, use)])

    def _after_opener(self, lark: Lark, use: ToolUse) -> str:
        call = lark.either(self.call_grammar(lark, tool) for tool in use.tools.values())
        closer = lark.marker(self.CLOSER) if self.CLOSER else ""
        if not self.SHARES_A_FRAME:
            return f"{call} {closer}"
        return f"{GAP} ({call} {GAP}){'+' * use.is_parallel} {closer}"

    def write(self, calls: list[Call]) -> str:
        written = [self.write_call(name, arguments, place) for place, (name, arguments) in enumerate(calls)]
        framed = [self.separator.join(written)] if self.SHARES_A_FRAME else written
        return self.separator.join(self.OPENER + inside + (self.CLOSER or "") for inside in framed)
