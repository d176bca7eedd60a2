"""Logprobs, packed until somebody reads them. As Python objects they would take twenty times the room."""

from array import array

from jaxserve.protocol.messages import TokenScores

LOWEST_LOGPROB = -9999.0
"""Stands for anything lower, since JSON has no infinity."""


def bytes_per_position(num_alternatives: int) -> int:
    return 4 + 8 * (1 + num_alternatives)


class Scores:
    """For a run of positions. One thread may append while another reads those that are there."""

    __slots__ = ("_ends", "_logprobs", "_ranking")

    def __init__(self) -> None:
        self._logprobs = array("f")
        """For each position: the token's, then each alternative's."""
        self._ranking = array("i")
        """For each position: the token's rank, then each alternative's id."""
        self._ends = array("I")

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, position: int) -> TokenScores:
        start = self._ends[position - 1] if position else 0
        end = self._ends[position]
        logprob, *top_logprobs = self._logprobs[start:end]
        rank, *top_ids = self._ranking[start:end]
        return TokenScores(logprob, rank, top_ids, top_logprobs)

    def logprob(self, position: int) -> float:
        """That of the token itself."""
        return max(self._logprobs[self._ends[position - 1] if position else 0], LOWEST_LOGPROB)

    def copy(self) -> "Scores":
        other = Scores()
        other._logprobs, other._ranking, other._ends = self._logprobs[:], self._ranking[:], self._ends[:]
        return other

    def append(self, scores: TokenScores) -> None:
        self._logprobs.fromlist([scores.logprob, *scores.top_logprobs])
        self._ranking.fromlist([scores.rank, *scores.top_ids])
        self._ends.append(len(self._ranking))
