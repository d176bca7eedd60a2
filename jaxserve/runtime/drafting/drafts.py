"""The host's half of drafting: how many guesses at a sequence's next tokens are worth making.

A step computes the guesses beside the real token, samples each position with its usual noise, and keeps those that
match. So a guess changes how soon a token comes, and never which.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

from jaxserve.config.speculation import METHODS

_TOKEN_BYTES = array("i").itemsize
_WORTHWHILE = 0.3
"""A guess is made only if it has this chance of being kept."""
_MEMORY = 0.8
_RECOVERY = 0.02


class Drafter:
    """One sequence's. All that it holds follows from the tokens, or only affects speed."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._most_drafts: int = config["num_speculative_tokens"]
        self._acceptance = 0.6

    def guess(self, tokens: list[int], *, pending: int, most: int) -> list[int]:
        """Up to `most` guesses at what follows `tokens` and the `pending` ones that are still being sampled."""
        return [0] * self._worthwhile(most)  # These only hold places for the proposer's.

    def learn(self, *, drafted: int, accepted: int) -> None:
        self._acceptance = 1 - (1 - self._acceptance) * _MEMORY**accepted
        if accepted < drafted:
            self._acceptance *= _MEMORY

    def _worthwhile(self, most: int) -> int:
        places = range(1, min(most, self._most_drafts) + 1)
        count = sum(self._acceptance**place >= _WORTHWHILE for place in places)
        if not count:
            self._acceptance += _RECOVERY
        return count


class Lookup(Drafter):
    """Guesses that the text goes on as it did before. It needs no device."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._match_lengths = range(config["prompt_lookup_max"], config["prompt_lookup_min"] - 1, -1)
        self._text = bytearray()

    def guess(self, tokens: list[int], *, pending: int, most: int) -> list[int]:
        self._text += array("i", tokens[len(self._text) // _TOKEN_BYTES :])
        matches = (self._after_match(size) for size in self._match_lengths if size < len(tokens))
        start = next(filter(None, matches), None)
        if start is None:
            return []
        period = len(tokens) - start  # Text that has begun to repeat itself may go on doing so.
        return [tokens[start + place % period] for place in range(pending, pending + self._worthwhile(most))]

    def _after_match(self, size: int) -> int | None:
        """Where the text went on after its last `size` tokens, the last time before now."""
        ending = self._text[-size * _TOKEN_BYTES :]
        end = len(self._text) - _TOKEN_BYTES
        while (found := self._text.rfind(ending, 0, end)) >= 0:
            if not found % _TOKEN_BYTES:
                return found // _TOKEN_BYTES + size
            end = found + len(ending) - 1
        return None


@dataclass(frozen=True, kw_only=True)
class Speculation:
    most_drafts: int
    room: int
    """Drafts fill a step only up to this many tokens. Beyond that, the device has no time to spare."""
    new_drafter: Callable[[], Drafter]

    @classmethod
    def of(cls, config: dict[str, Any] | None, *, room: int) -> "Speculation | None":
        if not config:
            return None
        most = config["num_speculative_tokens"]
        drafter = resolve_name(METHODS[config["method"]].drafter)
        return cls(most_drafts=most, room=max(room, most + 1), new_drafter=partial(drafter, config))

    @property
    def longest_replay(self) -> int:
        """Tokens that a recurrent model may have to compute again, and still get drafts in the same step."""
        return 2 * (self.most_drafts + 1)
