"""Reasoning between two tags at the start of a turn, and models that do not reason at all."""

from jaxserve.text.formats.base import CallFormat, Expected, ReasoningFormat, Start
from jaxserve.text.formats.lark import GAP, Lark
from jaxserve.text.formats.message import Message
from jaxserve.text.formats.scanner import Reading, Scanner, Sink, discard
from jaxserve.text.tools import ToolUse


class NoReasoning(ReasoningFormat):
    def start(self, prompt: str, continued: str | None) -> Start:
        return Start.IN_ANSWER

    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        yield from calls.read_answer(text, message, use) if use else text.rest(message.add_content)

    def skip(self, text: Scanner, start: Start) -> Reading[None]:
        yield from ()

    def turn_grammar(self, lark: Lark, start: Start, expected: Expected) -> str:
        return lark.either(filter(None, (expected.answer, expected.calls)))


class ThinkTags(NoReasoning):
    """`label` is a word that follows the opener, and is no part of the reasoning."""

    closer: str

    def __init__(self, opener: str, closer: str, *, label: str = "") -> None:
        self.markers = self._opener, self.closer = opener, closer
        self._label = label

    def start(self, prompt: str, continued: str | None) -> Start:
        if continued is not None:
            return (
                Start.IN_REASONING if continued.rfind(self._opener) > continued.rfind(self.closer) else Start.IN_ANSWER
            )
        if (prompt := prompt.rstrip()).endswith(self._opener + self._label):
            return Start.IN_REASONING
        return Start.IN_ANSWER if prompt.endswith(self.closer) else Start.BEFORE_REASONING

    def read(
        self, text: Scanner, message: Message, start: Start, calls: CallFormat, use: ToolUse | None
    ) -> Reading[None]:
        if (yield from self._enter(text, start)):
            yield from self._read_thought(text, message, calls if use else None)
        yield from super().read(text, message, start, calls, use)

    def _read_thought(self, text: Scanner, message: Message, calls: CallFormat | None) -> Reading[None]:
        """From after the opener to where the answer begins."""
        yield from text.take("\n")
        if (yield from self._read_reasoning(text, message.add_reasoning, calls)):
            yield from self._leave(text)

    def skip(self, text: Scanner, start: Start) -> Reading[None]:
        if (yield from self._enter(text, start)):
            yield from self._leave(text)

    def _enter(self, text: Scanner, start: Start) -> Reading[bool]:
        """Whether the turn begins with reasoning."""
        if start is Start.IN_ANSWER:
            return False
        if (yield from text.take_after_spaces(self._opener)):
            yield from text.take(self._label)
            return True
        return start is Start.IN_REASONING

    def _leave(self, text: Scanner) -> Reading[None]:
        yield from text.through([self.closer], discard)
        yield from text.take("\n\n", "\n")

    def _read_reasoning(self, text: Scanner, sink: Sink, calls: CallFormat | None) -> Reading[bool]:
        """Stops before the closer, and says so, or before calls that no closer follows.

        A call before the closer was only rehearsed, so text is held back from a call on until that is known.
        """
        markers = [self.closer, calls.tag] if calls and calls.tag else [self.closer]
        while marker := (yield from text.until(markers, sink, trim="\n")):
            if marker == self.closer:
                return True
            assert calls
            start = text.position
            yield from text.through([marker], discard)
            after_tag = text.position
            is_call = not calls.after_tag or (yield from text.take_after_spaces(*calls.after_tag))
            text.position = after_tag
            if is_call and not (yield from text.until([self.closer], discard, trim="\n")):
                text.position = start
                return False
            sink(text.text[start : text.position])
        return False

    def turn_grammar(self, lark: Lark, start: Start, expected: Expected) -> str:
        body = super().turn_grammar(lark, start, expected)
        if start is Start.IN_ANSWER:
            return body
        answered = rf"/\n\n?/? {body}"
        if expected.tag and expected.mentions is not None and lark.is_token(self.closer):
            musing = f"{lark.prose([self.closer, expected.tag])}?"
            if expected.mentions:
                musing = lark.rule(f"{musing} {lark.either(expected.mentions)}*")
            rehearsals = f"({expected.calls} {musing})*"
            rest = f"{musing} ({rehearsals} {lark.marker(self.closer)} {answered} | {expected.calls})"
        else:
            rest = f"{lark.text_through(self.closer)} {answered}"
        if start is Start.IN_REASONING:
            return rest
        # GLM-4.5 writes a newline first. Before an opener that is text, a greedy lexer would take it for the answer's.
        gap = GAP if lark.is_token(self._opener) else ""
        return f"({gap} {lark.marker(self._opener)} {rest} | {body})"


class ThinkTagsInContent(ThinkTags):
    """The reasoning stays in the content, with its tags, so that any client sends it back."""

    def _read_thought(self, text: Scanner, message: Message, calls: CallFormat | None) -> Reading[None]:
        message.add_content(self._opener)
        if (yield from self._read_reasoning(text, message.add_content, calls)):
            start = text.position
            yield from self._leave(text)
            message.add_content(text.text[start : text.position])


class ThinkAndResponseTags(ThinkTags):
    """After its reasoning, Granite 3.3 puts the answer in tags too."""

    def _read_thought(self, text: Scanner, message: Message, calls: CallFormat | None) -> Reading[None]:
        yield from super()._read_thought(text, message, calls)
        if (yield from text.take_after_spaces("<response>")):
            ends = ["</response>", *(calls.openers if calls else ())]
            yield from text.until(ends, message.add_content)
            yield from text.take("</response>")
