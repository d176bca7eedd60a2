"""Beam search, as rounds of ordinary requests. Each round asks for the likeliest tokens after each beam.

A round's choices come with their beams' tokens, as they would to a replay. So the cache has all of a beam but its last
page, a grammar follows it, and a fault costs a search no more than it does any request.
"""

import time
from array import array
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

from msgspec import structs

from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.engine.requests.request import Choice, Request
from jaxserve.engine.requests.scores import Scores
from jaxserve.protocol.messages import TokenScores
from jaxserve.sampling_params import RequestOutputKind

CANDIDATES_PER_BEAM = 2
"""Times the width. Some may be stop tokens, and there must still be enough to go on with."""


@dataclass(frozen=True, kw_only=True)
class _Beam:
    tokens: array[int] = field(default_factory=lambda: array("i"))
    scores: Scores = field(default_factory=Scores)
    """Empty unless the caller asked for logprobs."""
    logprob: float = 0.0


class BeamSearch:
    """It fills the choices of `request`, best first, when it ends. Only the engine's thread touches it."""

    def __init__(self, request: Request) -> None:
        assert request.length_penalty is not None
        self.request = request
        self._length_penalty = request.length_penalty
        self._width = len(request.choices)
        self._live = [_Beam()]
        self._ended: list[_Beam] = []
        self.round = self._next_round()
        """The request that stands for it in the engine."""

    def advance(self) -> bool:
        """Once `round` is finished. Returns whether there is a new one."""
        request, done = self.request, self.round
        request.num_cached_tokens, request.first_turn_at = done.num_cached_tokens, done.first_turn_at
        request.first_token_at = done.first_token_at
        if done.error:
            self.end("error", done.error)
            return False
        self._extend_beams()
        if not self._live or self._is_hopeless():
            self._deliver()
            return False
        self.round = self._next_round()
        return True

    def end(self, reason: str, error: Exception | None = None) -> None:
        """With no output."""
        with self.request.lock:
            self.request.error = error
            for choice in self.request.choices:
                self.request.finish(choice, reason)
        self._tell_the_caller()

    def _next_round(self) -> Request:
        request = self.request
        sampling = structs.replace(
            request.sampling,
            max_tokens=len(self._live[0].tokens) + 1,
            logprobs=max(CANDIDATES_PER_BEAM * self._width, request.params.logprobs or 0),
            logprobs_mode="processed_logprobs",
        )
        now = time.monotonic() if self._live[0].tokens else 0.0
        choices = [
            Choice(index=index, noise_key=0, detokenizer=None, stops=None, tokens=beam.tokens[:], last_token_at=now)
            for index, beam in enumerate(self._live)
        ]
        params = replace(request.params, output_kind=RequestOutputKind.FINAL_ONLY)
        return replace(
            request, params=params, sampling=sampling, choices=choices, is_round=True, mailbox=None, changed=set()
        )

    def _extend_beams(self) -> None:
        candidates = []
        for beam, choice in zip(self._live, self.round.choices, strict=True):
            scores = choice.scores[0]
            candidates += [(beam.logprob + own, beam, scores, place) for place, own in enumerate(scores.top_logprobs)]
        candidates.sort(key=lambda candidate: -candidate[0])
        sampling, self._live = self.request.sampling, []
        for rank, (_, beam, scores, place) in enumerate(candidates):
            is_last = scores.top_ids[place] in sampling.stop_ids or len(beam.tokens) + 1 == sampling.max_tokens
            if is_last and rank < self._width:
                self._ended.append(self._extended(beam, scores, place))
            elif not is_last and len(self._live) < self._width:
                self._live.append(self._extended(beam, scores, place))
        self._ended = sorted(self._ended, key=self._score, reverse=True)[: self._width]

    def _extended(self, beam: _Beam, scores: TokenScores, place: int) -> _Beam:
        logprob, wanted = scores.top_logprobs[place], self.request.params.logprobs
        kept = beam.scores.copy()
        if wanted is not None:
            kept.append(TokenScores(logprob, place + 1, scores.top_ids[:wanted], scores.top_logprobs[:wanted]))
        tokens = beam.tokens + array("i", [scores.top_ids[place]])
        return _Beam(tokens=tokens, scores=kept, logprob=beam.logprob + logprob)

    def _score(self, beam: _Beam) -> float:
        return beam.logprob / len(beam.tokens) ** self._length_penalty

    def _is_hopeless(self) -> bool:
        """Whether the best live beam, if it ended now, would be no better than any of a full set that have ended."""
        return len(self._ended) == self._width and self._score(self._live[0]) <= self._score(self._ended[-1])

    def _deliver(self) -> None:
        """A constraint may allow fewer outputs than there are choices. The last is then repeated."""
        request = self.request
        with request.lock:
            for choice, beam in zip(request.choices, chain(self._ended, repeat(self._ended[-1])), strict=False):
                for position, token in enumerate(beam.tokens):
                    request.append(choice, token, beam.scores[position] if beam.scores else None)
        self._tell_the_caller()

    def _tell_the_caller(self) -> None:
        if mailbox := self.request.mailbox:
            Mailbox.post_all([(mailbox, self.request)])
