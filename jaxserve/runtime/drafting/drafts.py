"""The host's half of drafting: how many guesses at a sequence's next tokens are worth making.

A step computes the guesses beside the real token, samples each position with its usual noise, and keeps those that
match. So a guess changes how soon a token comes, and never which.
"""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pkgutil import resolve_name
from typing import Any

from jaxserve.config.speculation import METHODS
from jaxserve.runtime.scheduling.plan import ON_DEVICE

_TOKEN_BYTES = array("i").itemsize
_WORTHWHILE = 0.3
"""Even on an idle device, a guess is made only if it has this chance of being kept."""
_MEMORY = 0.8
_RECOVERY = 0.02
_SLOW_RECOVERY = 0.002
"""For a sequence that only the size of the batch keeps from drafting, since a wasted guess then costs the most."""


class Drafter:
    """One sequence's. All that it holds follows from the tokens, or only affects speed."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._most_drafts: int = config["num_speculative_tokens"]
        self.acceptance = 0.6
        """The chance that a draft is kept, if those before it are."""

    def guess(self, tokens: list[int], *, pending: list[int], most: int, least_chance: float) -> list[int]:
        """Up to `most` guesses at what follows `tokens` and the `pending` ones, which are still being sampled.

        `pending` has the drafts of the step in flight, and ON_DEVICE for the token after them.
        """
        return [ON_DEVICE] * self._worthwhile(most, least_chance)  # The proposer's take their places.

    def learn(self, *, drafted: int, accepted: int) -> None:
        self.acceptance = 1 - (1 - self.acceptance) * _MEMORY**accepted
        if accepted < drafted:
            self.acceptance *= _MEMORY

    def _worthwhile(self, most: int, least_chance: float) -> int:
        places = range(1, min(most, self._most_drafts) + 1)
        count = sum(self.acceptance**place >= least_chance for place in places)
        if not count:  # The text may have become easier, and only a guess can tell.
            recovery = _RECOVERY if self.acceptance < _WORTHWHILE else _SLOW_RECOVERY
            self.acceptance = min(self.acceptance + recovery, 1)
        return count


class Lookup(Drafter):
    """Guesses that the text goes on as it did before. It needs no device."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self._match_lengths = range(config["prompt_lookup_max"], config["prompt_lookup_min"] - 1, -1)
        self._text = bytearray()

    def guess(self, tokens: list[int], *, pending: list[int], most: int, least_chance: float) -> list[int]:
        self._text += array("i", tokens[len(self._text) // _TOKEN_BYTES :])
        matches = (self._after_match(size) for size in self._match_lengths if size < len(tokens))
        start = next(filter(None, matches), None)
        if start is None:
            return []
        count = self._worthwhile(most, least_chance)
        # Text that has begun to repeat itself may go on doing so.
        expected = list(islice(cycle(tokens[start : start + len(pending) + count]), len(pending) + count))
        # The step in flight will yield its drafts as far as they are right, and one token more.
        skipped = next((place + 1 for place, token in enumerate(pending) if token != expected[place]), 0)
        return expected[skipped : skipped + count]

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
    waits_when_alone: bool = False
    """A lone stream's next step is not planned before its drafts are judged. On a CPU, that would gain nothing."""
    cost: float = 0.0
    """The time that a drafting model takes for a token, as a share of the model's."""
    may_rest: bool = False
    """The drafting model can leave tokens out, and compute them later."""

    @classmethod
    def of(cls, config: dict[str, Any] | None, *, room: int, waits_when_alone: bool = False) -> "Speculation | None":
        if not config:
            return None
        most = config["num_speculative_tokens"]
        drafter = resolve_name(METHODS[config["method"]].drafter)
        return cls(
            most_drafts=most,
            room=max(room, most + 1),
            new_drafter=partial(drafter, config),
            waits_when_alone=waits_when_alone,
        )

    @property
    def most_behind(self) -> int:
        """Tokens that a recurrent model may be known to have to compute again, and still get drafts in that step."""
        return 2 * (self.most_drafts + 1)

    @property
    def longest_replay(self) -> int:
        """What those can come to, with the drafts in flight and the token after them."""
        return self.most_behind + self.most_drafts + 1

    @property
    def ring_size(self) -> int:
        """The latest tokens of a sequence that the device remembers: more than it can have in a step with a replay."""
        return self.longest_replay + self.most_drafts + 1

    def least_chance(self, num_sequences: int, tokens_per_weight_read: int) -> float:
        """The chance of being kept at which a draft yields as much for its time as a step without drafts does."""
        if num_sequences >= self.room:
            return math.inf
        tokens_per_time = num_sequences / (num_sequences + tokens_per_weight_read)
        return max(tokens_per_time + self.cost, _WORTHWHILE)
