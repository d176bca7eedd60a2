"""Reads text that arrives in pieces.

A parser is a generator that yields when it needs more text. Each method here waits until its answer can no longer
change, so whatever is built from them gives the same result however the text was cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

type Reading[T] = Generator[None, None, T]
type Sink = Callable[[str], object]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")
_OUTSIDE_STRING = re.compile(r'["{}\[\]<]')
_INSIDE_STRING = re.compile(r'["\\]')


def discard(text: str) -> None:
    """A sink for text that is not wanted."""


class Scanner:
    __slots__ = ("is_closed", "position", "text")

    def __init__(self) -> None:
        self.text, self.position, self.is_closed = "", 0, False

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of the options with which the unread text starts."""
        for option in options:
            while not self.text.startswith(option, self.position):
                if self.is_closed or not option.startswith(self.text[self.position : self.position + len(option)]):
                    break
                yield
            else:
                return option
        return None

    def take(self, *options: str) -> Reading[str | None]:
        found = yield from self.peek(*options)
        self.position += len(found or "")
        return found

    def take_after_spaces(self, *options: str) -> Reading[str | None]:
        """Reads nothing, not even the spaces, unless an option follows."""
        start = self.position
        yield from self.spaces()
        if not (found := (yield from self.take(*options))):
            self.position = start
        return found

    def spaces(self) -> Reading[str]:
        return (yield from self.run_of(_SPACES))

    def run_of(self, letters: re.Pattern[str]) -> Reading[str]:
        """The longest run that a pattern of the form `[...]*` matches."""
        start = self.position
        while True:
            self.position = match.end() if (match := letters.match(self.text, self.position)) else self.position
            if self.position < len(self.text) or self.is_closed:
                return self.text[start : self.position]
            yield

    def until(self, markers: Sequence[str], sink: Sink, *, trim: str = "") -> Reading[str | None]:
        """Pass text on up to the first marker, or the end. The marker, and any of `trim` before it, stay unread.

        No marker may be part of another.
        """
        while True:
            text, start = self.text, self.position
            found = [(place, marker) for marker in markers if (place := text.find(marker, start)) >= 0]
            if self.is_closed and not found:
                self._pass_on(len(text), sink)
                return None
            end, marker = min(found) if found else (_unsettled(text, start, markers), None)
            self._pass_on(start + len(text[start:end].rstrip(trim)), sink)
            if marker:
                return marker
            yield

    def through(self, markers: Sequence[str], sink: Sink, *, trim: str = "") -> Reading[str | None]:
        """Like `until`, but reads the marker too."""
        if marker := (yield from self.until(markers, sink, trim=trim)):
            self.position = self.text.index(marker, self.position) + len(marker)
        return marker

    def rest(self, sink: Sink) -> Reading[None]:
        self._pass_on(len(self.text), sink)
        while not self.is_closed:
            yield
            self._pass_on(len(self.text), sink)

    def json_text(self, sink: Sink) -> Reading[bool]:
        """Pass on a JSON object, array or string, and say whether it closed. A tag outside a string ends it early."""
        if not (yield from self.peek("{", "[", '"')):
            return False
        depth, is_in_string, place = 0, False, self.position
        while True:
            while not (match := (_INSIDE_STRING if is_in_string else _OUTSIDE_STRING).search(self.text, place)):
                self._pass_on(len(self.text), sink)
                place = max(place, len(self.text))  # It is past the end after a backslash.
                if self.is_closed:
                    return False
                yield
            letter, place = match[0], match.end()
            if letter == "<":
                self._pass_on(match.start(), sink)
                return False
            if letter == "\\":
                place += 1
            elif letter == '"':
                is_in_string = not is_in_string
            else:
                depth += 1 if letter in "{[" else -1
            if not depth and not is_in_string:
                self._pass_on(place, sink)
                return True

    def json_value(self) -> Reading[Any]:
        """A JSON object, array or string, or None if there is no valid one."""
        pieces: list[str] = []
        yield from self.json_text(pieces.append)
        try:
            return json.loads("".join(pieces), strict=False)
        except (ValueError, RecursionError):
            return None

    def _pass_on(self, end: int, sink: Sink) -> None:
        if end > self.position:
            sink(self.text[self.position : end])
            self.position = end


def _unsettled(text: str, start: int, markers: Sequence[str]) -> int:
    """Where the longest ending of the text that may yet become a marker starts."""
    end = len(text)
    for marker in markers:
        place = text.find(marker[0], max(len(text) - len(marker) + 1, start), end)
        while place >= 0 and not marker.startswith(text[place:]):
            place = text.find(marker[0], place + 1, end)
        end = end if place < 0 else place
    return end
