"""Finds the request that kills every core it touches, and never blames another.

After a crash, those that were in flight go on trial: group by group, each with the core to itself and overlap
off, until it has got past the point of the crash. A group that crashes is split. A request is blamed once it
has crashed twice alone, in the same way and at the same token. Only its first trial restores pages from the
store, so the crash that convicts it has been computed from its own tokens.

A trial is too short for drafts, so a crash that they cause would never come back in one. Instead, whoever had drafts
in a step that crashed goes on without them.
"""

import hashlib
import time
from collections import OrderedDict
from dataclasses import dataclass

import msgspec

from jaxserve.engine.requests.request import Request
from jaxserve.errors import InvalidRequestError
from jaxserve.protocol.messages import Cause
from jaxserve.protocol.prompt_parts import keys_of

TRIAL_TOKENS = 2
"""Two steps may have been in flight, so a crash lies within this many tokens of the last one delivered."""
REFUSAL_SECONDS = 600

_GROUPS = 8
_STRIKES, _OUTSIDE_STRIKES = 2, 6
_MOST_REFUSED = 4096


@dataclass
class _Trial:
    requests: list[Request]
    last_crash: tuple[Cause, int] | None = None
    strikes: int = 0
    is_retrial: bool = False
    """Its requests have crashed in a trial before."""


class _Recent:
    """Remembers requests for REFUSAL_SECONDS, and so any that are identical."""

    def __init__(self) -> None:
        self._until: OrderedDict[bytes, float] = OrderedDict()

    def add(self, request: Request) -> None:
        self._until[_fingerprint(request)] = time.monotonic() + REFUSAL_SECONDS
        if len(self._until) > _MOST_REFUSED:
            self._until.popitem(last=False)

    def __contains__(self, request: Request) -> bool:
        return bool(self._until) and self._until.get(_fingerprint(request), 0) > time.monotonic()


class Blame:
    def __init__(self, *, innocent_first: bool = False) -> None:
        """With `innocent_first`, the likeliest culprit is tried last, for the sake of those who can go elsewhere."""
        self._innocent_first = innocent_first
        self._trials: list[_Trial] = []
        self._has_begun = False
        self._last_suspects: set[tuple[int, int]] = set()
        self._refused, self._kept_from_drafts = _Recent(), _Recent()

    @property
    def accused(self) -> set[Request]:
        """Those who are on trial, or waiting for one."""
        return {request for trial in self._trials for request in trial.requests}

    @property
    def may_read_store(self) -> bool:
        """Whether the present trial may. A page of the store could be what crashes, and must get nobody blamed."""
        return not (self._has_begun and self._trials[0].is_retrial)

    def dismiss(self, requests: set[Request]) -> None:
        for trial in self._trials:
            trial.requests = [request for request in trial.requests if request not in requests]

    def next_trial(self) -> list[Request]:
        """Whom to run now, given that the core has nothing to do. None at all means that everyone may run."""
        if self._has_begun:
            self._trials.pop(0)
        while self._trials and all(request.is_finished for request in self._trials[0].requests):
            self._trials.pop(0)
        self._has_begun = bool(self._trials)
        return [request for request in self._trials[0].requests if not request.is_finished] if self._trials else []

    def after_crash(self, present: list[Request | None], cause: Cause, *, may_strike: bool = True) -> Request | None:
        """Returns the culprit, if this crash proves one. None in `present` stands for a request that has ended."""
        suspects = [request for request in present if request]
        was_trying, self._has_begun = self._has_begun, False
        if cause is Cause.HOST_LOST:  # A trial that it cut short begins again.
            return None
        marks = {(id(request), request.progress) for request in suspects}
        repeats, self._last_suspects = bool(marks & self._last_suspects), marks
        if not was_trying:
            if not cause.is_from_outside or repeats:
                self._schedule(_split(suspects))
            return None
        trial = self._trials[0]
        trial.is_retrial = True
        if len(trial.requests) > 1:
            if suspects:
                self._trials.pop(0)
                self._schedule(_split(suspects, is_retrial=True))
        elif present == trial.requests and may_strike:
            crash = cause, suspects[0].progress
            trial.strikes, trial.last_crash = trial.strikes + 1 if crash == trial.last_crash else 1, crash
            self._trials.pop(0)
            if trial.strikes >= (_OUTSIDE_STRIKES if cause.is_from_outside else _STRIKES):
                self._refused.add(suspects[0])
                return suspects[0]
            self._schedule([trial])
        return None

    def refuses(self, request: Request) -> bool:
        """Whether an identical request was blamed lately. Safe to call from any thread."""
        return request in self._refused

    def after_crash_with_drafts(self, drafting: list[Request], cause: Cause) -> None:
        if not (cause.is_from_outside or cause is Cause.HOST_LOST):
            for request in drafting:
                request.may_draft = False
                self._kept_from_drafts.add(request)

    def distrusts_drafts(self, request: Request) -> bool:
        """Whether an identical request's drafts were in a crash lately."""
        return request in self._kept_from_drafts

    def _schedule(self, trials: list[_Trial]) -> None:
        self._trials = self._trials + trials[::-1] if self._innocent_first else trials + self._trials


def _split(suspects: list[Request], *, is_retrial: bool = False) -> list[_Trial]:
    """The culprit is usually a newcomer, so each of those is tried alone, and first."""
    newcomers = [request for request in suspects if request.progress == 0]
    if len(newcomers) > _GROUPS**2:
        newcomers = []
    others = [request for request in suspects if request not in newcomers]
    groups = [[request] for request in newcomers] + [others[start::_GROUPS] for start in range(_GROUPS)]
    return [_Trial(group, is_retrial=is_retrial) for group in groups if group]


def blamed_before() -> InvalidRequestError:
    problem = "An identical request brought the engine's core down a moment ago. Change the prompt or its options."
    return InvalidRequestError(problem, "prompt", code="request_blamed")


def _fingerprint(request: Request) -> bytes:
    identity = (
        keys_of(request.parts),
        request.sampling,
        request.params.n,
        request.params.seed,
        request.params.prompt_logprobs,
    )
    return hashlib.sha256(msgspec.msgpack.encode(identity)).digest()
