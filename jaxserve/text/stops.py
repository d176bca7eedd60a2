"""Finds stop strings in text that arrives in pieces, and holds back only what may turn out to start one."""


class StopMatcher:
    __slots__ = ("_held", "_include_stop", "_stops", "matched")

    def __init__(self, stops: list[str], *, include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to send. The stop string that ends first wins, however the text was cut."""
        text = self._held + piece
        if may_stop:
            found = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
            if matches := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, self.matched = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start]
        safe = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop`, without completing it, starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
