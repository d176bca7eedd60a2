"""Guesses at a sequence's next tokens: how many are worth making, and what a search of its own text suggests.

A step computes the guesses beside the real token, samples each position with its usual noise, and keeps those that
match. So a guess changes how soon a token comes, and never which.
"""

from array import array
from dataclasses import dataclass

_WIDTH = array("i").itemsize
_WORTHWHILE = 0.3
"""A guess is made only if it has this chance of being kept."""
_MEMORY, _RECOVERY = 0.8, 0.02


@dataclass(frozen=True, kw_only=True)
class Speculation:
    most_drafts: int
    room: int
    """Drafts fill a step only up to this many tokens. Beyond that, the device has no time to spare."""
    match_lengths: range | None = None
    """For lookup, longest first. Without it, a model on the device makes the guesses."""

    @property
    def longest_replay(self) -> int:
        """Tokens that a recurrent model may have to compute again, and still get drafts in the same step."""
        return 2 * (self.most_drafts + 1)


class Drafter:
    """One sequence's. All that it holds follows from the tokens, or only affects speed."""

    def __init__(self, settings: Speculation) -> None:
        self._settings, self._text, self._acceptance = settings, bytearray(), 0.6

    def propose(self, tokens: list[int], *, pending: int, most: int) -> list[int]:
        """Up to `most` guesses at what follows `tokens` and the `pending` ones that are still being sampled."""
        if not (lengths := self._settings.match_lengths):
            return [0] * self._worthwhile(most)  # The runner fills these in.
        self._text += array("i", tokens[len(self._text) // _WIDTH :])
        matches = (self._after_match(size) for size in lengths if size < len(tokens))
        if (start := next(filter(None, matches), None)) is None:
            return []
        period = len(tokens) - start  # Text that has begun to repeat itself may go on doing so.
        return [tokens[start + place % period] for place in range(pending, pending + self._worthwhile(most))]

    def learn(self, *, drafted: int, accepted: int) -> None:
        self._acceptance = 1 - (1 - self._acceptance) * _MEMORY**accepted
        if accepted < drafted:
            self._acceptance *= _MEMORY

    def _worthwhile(self, most: int) -> int:
        places = range(1, min(most, self._settings.most_drafts) + 1)
        if not (count := sum(self._acceptance**place >= _WORTHWHILE for place in places)):
            self._acceptance += _RECOVERY
        return count

    def _after_match(self, size: int) -> int | None:
        """Where the text went on after its last `size` tokens, the last time before now."""
        ending, end = self._text[-size * _WIDTH :], len(self._text) - _WIDTH
        while (found := self._text.rfind(ending, 0, end)) >= 0:
            if not found % _WIDTH:
                return found // _WIDTH + size
            end = found + len(ending) - 1
        return None
