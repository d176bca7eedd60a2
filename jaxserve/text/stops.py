"""Finds stop strings in text that arrives in pieces, and holds back only what may turn out to start one."""

from bisect import bisect_right
from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick, Implementation

_TAIL = 16
"""The automaton holds this much of each stop's end. Building it holds the GIL, and takes time for every byte."""


class StopStrings:
    """A call's stop strings, which all its choices share. No search costs more than its text times a bisection."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = sorted(set(stops))
        self._longest = max(map(len, self._sorted))
        tails = {stop[-_TAIL:] for stop in self._sorted}
        self._automaton = AhoCorasick(tails, implementation=Implementation.ContiguousNFA)
        self._backwards: list[str] = []
        """Those that end in no other, reversed. So of any text, only its neighbour in this order can be a prefix."""
        for backwards in sorted(stop[::-1] for stop in self._sorted):
            if not (self._backwards and backwards.startswith(self._backwards[-1])):
                self._backwards.append(backwards)

    def first_ending_after(self, text: str, start: int) -> tuple[int, str] | None:
        """Where the first stop to end beyond `start` ends, and the longest one that ends there."""
        offset = max(start - _TAIL + 1, 0)
        tails = self._automaton.find_matches_as_indexes(text[offset:], overlapping=True)
        for _, _, end in tails:
            end += offset
            if end > start and self._has_stop_ending_at(text, end):
                return end, max((stop for stop in self._sorted if text.endswith(stop, 0, end)), key=len)
        return None

    def start_of_unfinished(self, text: str) -> int:
        """Where the longest ending of the text that begins a stop, without completing it, starts."""
        for start in range(max(len(text) - self._longest + 1, 0), len(text)):
            ending = text[start:]
            place = bisect_right(self._sorted, ending)
            if place < len(self._sorted) and self._sorted[place].startswith(ending):
                return start
        return len(text)

    def _has_stop_ending_at(self, text: str, end: int) -> bool:
        backwards = text[max(end - self._longest, 0) : end][::-1]
        place = bisect_right(self._backwards, backwards)
        return place > 0 and backwards.startswith(self._backwards[place - 1])


class StopMatcher:
    """One for each choice. What it lets out is always the beginning of what it was given."""

    __slots__ = ("_held", "_include_stop", "_stops", "matched")

    def __init__(self, stops: StopStrings, *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. The stop string that ends first wins, however the text was cut."""
        text = self._held + piece
        found = self._stops.first_ending_after(text, len(self._held)) if may_stop else None
        if found:
            end, self.matched = found
            self._held = ""
            return text[: end if self._include_stop else end - len(self.matched)]
        safe = self._stops.start_of_unfinished(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
