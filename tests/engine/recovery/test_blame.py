"""The search for a poison request, against a core that is only imagined."""

import math
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve import SamplingParams
from jaxserve.engine.cores import watchdog
from jaxserve.engine.recovery.blame import TRIAL_TOKENS, Blame
from jaxserve.protocol.messages import Cause, Sampling, StepStarted
from jaxserve.protocol.prompt_parts import Tokens


@dataclass(eq=False)
class FakeRequest:
    prompt_token_ids: list
    progress: int
    is_finished: bool = False
    params = SamplingParams()
    sampling = Sampling(max_tokens=9)

    @property
    def parts(self):
        return [Tokens(self.prompt_token_ids)]


def search(requests, poisons, accidents=()):
    """Returns who was blamed, and after how many crashes. `accidents` says which runs crash for no reason."""
    blame, blamed, crashes, accidents = Blame(), [], 0, list(accidents)
    while True:
        trial = blame.next_trial()
        running = trial or [request for request in requests if not request.is_finished]
        cause = Cause.CRASH if set(running) & set(poisons) else accidents.pop() if accidents else None
        if cause:
            crashes += 1
            if culprit := blame.after_crash(running, cause):
                culprit.is_finished = True
                blamed.append(culprit)
                assert blame.refuses(FakeRequest(culprit.prompt_token_ids, 0))
        elif not trial:
            assert not any(blame.refuses(request) for request in running)
            return blamed, crashes
        else:
            for request in trial:
                request.progress += TRIAL_TOKENS


@settings(max_examples=200)
@given(progress=st.lists(st.integers(0, 3), min_size=1, max_size=300), data=st.data())
def test_one_poison_is_found_within_the_promised_restarts(progress, data):
    requests = [FakeRequest([number], tokens) for number, tokens in enumerate(progress)]
    poison = data.draw(st.sampled_from(requests))
    is_usual = len(requests) <= 8 or (poison.progress == 0 and progress.count(0) <= 64)
    blamed, crashes = search(requests, [poison])
    assert blamed == [poison]
    assert 3 <= crashes <= (3 if is_usual else math.log2(len(requests)) + 3)


def test_every_place_in_a_large_crowd_is_found_quickly():
    for place in range(0, 1024, 31):
        requests = [FakeRequest([number], 5) for number in range(1024)]
        assert search(requests, [requests[place]]) in [([requests[place]], crashes) for crashes in (5, 6)]


@given(size=st.integers(1, 40), poisoned=st.sets(st.integers(0, 39), max_size=4), accidents=st.integers(0, 20))
def test_only_poisons_are_blamed_among_unrelated_crashes(size, poisoned, accidents):
    requests = [FakeRequest([number], number % 3) for number in range(size)]
    poisons = [request for number, request in enumerate(requests) if number in poisoned]
    blamed, _ = search(
        requests,
        poisons,
        [Cause.CRASH, None, Cause.HANG, Cause.CRASH, Cause.KILLED, Cause.KILLED, Cause.KILLED, None] * accidents,
    )
    assert set(blamed) == set(poisons)


def test_a_crash_beside_an_aborted_request_is_no_strike():
    blame, request = Blame(), FakeRequest([1], 0)
    for _ in range(5):
        assert blame.after_crash([request, None], Cause.CRASH) is None
        assert blame.next_trial() == [request]


def test_the_watchdogs_limit_follows_measured_steps_and_ignores_the_fronts_own_pauses(monkeypatch):
    now = 0.0
    monkeypatch.setattr(watchdog.time, "monotonic", lambda: now)
    dog = watchdog.Watchdog(None)

    def start(work):
        dog.step_started(StepStarted(ids=[], num_tokens=1, bucket=1, work=work))

    start(100)
    assert dog.step_limit == 10
    for _ in range(40):
        now += 0.1
        dog.tick()
    dog.step_finished()
    start(1000)  # Ten times the work of a step that took 4 s.
    assert 400 < dog.step_limit < 1000
    now += 3600
    assert dog.tick() < 1
    assert watchdog.Watchdog(7).step_limit == 7


@given(st.integers(1, 40), st.data())
def test_a_stored_page_that_crashes_its_reader_gets_nobody_blamed(count, data):
    requests = [FakeRequest([number], 1) for number in range(count)]
    reader, blame = data.draw(st.sampled_from(requests)), Blame()
    assert blame.after_crash(requests, Cause.CRASH) is None
    num_crashes = 0
    while trial := blame.next_trial():
        if reader in trial and blame.may_read_store:
            num_crashes += 1
            assert blame.after_crash(trial, Cause.CRASH) is None
    assert num_crashes == 1
