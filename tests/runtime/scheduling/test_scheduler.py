"""The scheduler, and a draft model's passes, against a model of the device."""

from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec import structs

from jaxserve.protocol.messages import Adapter, Add, Sampling, SequenceFailed, SequenceState
from jaxserve.protocol.prompt_parts import Tokens
from jaxserve.runtime.drafting.draft_model import DraftModel
from jaxserve.runtime.drafting.drafts import Speculation
from jaxserve.runtime.drafting.proposer import TargetRunner
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.plan import ON_DEVICE
from jaxserve.runtime.scheduling.scheduler import Scheduler
from jaxserve.runtime.scheduling.step_budget import Budget, StepBudget
from tests.runtime.scheduling.paper_device import PaperCopier, PaperDevice, drafted_token, next_token

PAGE, STOP = 4, 0


LOOKUP = Speculation.of(
    {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}, room=8
)
DRAFT_MODEL = Speculation.of({"method": "draft_model", "num_speculative_tokens": 3}, room=8)
DRAFTING = {"tokens_per_weight_read": 30, "slots": 8}


class Simulation:
    """With `draft`, a draft model runs too. It says which of the two models is recurrent, if there are snapshots."""

    def __init__(
        self,
        *,
        pages=16,
        slots=4,
        budget=16,
        caching=True,
        keys_per_token=20,
        windows=(None,),
        snapshots=0,
        draft=None,
        stored=0,
        in_transit=99,
        **more,
    ):
        is_draft_recurrent = bool(snapshots) and draft in ("recurrent", "both recurrent")
        if draft:
            more["speculation"] = replace(DRAFT_MODEL, cost=0.1, may_rest=None in windows and not is_draft_recurrent)
        self.limits = Limits(
            num_pages=pages,
            page_size=PAGE,
            num_slots=slots,
            token_buckets=Ladder.up_to(budget, halves_from=8),
            row_buckets=Ladder.up_to(min(max(slots, 3), budget), halves_from=8),
            tolerated_padding=1,
            prefix_caching=caching,
            keys_per_token=keys_per_token,
            windows=windows,
            num_snapshots=snapshots,
            num_adapter_slots=2,
            **more,
        )
        self.copier = PaperCopier(self.limits, entries=stored, in_transit=in_transit) if stored else None

        def start_core():
            self.scheduler = Scheduler(self.limits, self.copier and self.copier.store)
            target = PaperDevice(self.limits, windows=windows, is_recurrent=bool(snapshots) and draft != "recurrent")
            self.devices = [target]
            self.runner = TargetRunner(target)
            if draft:
                window = None if None in windows else min(windows)
                drafting = PaperDevice(self.limits, windows=(window,), is_recurrent=is_draft_recurrent, is_draft=True)
                self.devices.append(drafting)
                self.runner = DraftModel(target, drafting, SimpleNamespace(limits=self.limits), 10)

        self._start_core = start_core
        start_core()
        self._adds = {}
        self.in_flight, self.plans, self.reports = deque(), [], []
        self.requests, self.outputs, self.scores, self.ended, self.dropped = {}, {}, {}, [], set()

    def add(
        self, prompt, max_tokens=4, *, n=1, priority=0, stops=False, scoring=False, adapter=b"", parts=None, **owner
    ):
        ids = list(range(len(self.requests), len(self.requests) + n))
        sampling = Sampling(
            max_tokens=max_tokens,
            stop_ids=frozenset([STOP] * stops),
            adapter=Adapter(name="", folder="", stamp=adapter) if adapter else None,
            cache_scope=adapter,
        )
        states = [SequenceState(id=i, noise_key=i, prompt_logprobs=0 if scoring and i == ids[0] else None) for i in ids]
        request = Add(parts or [Tokens(prompt)], sampling, states, priority=priority, serial=ids[0], **owner)
        self.scheduler.add(request)
        for state in states:
            self._adds[state.id] = request
            self.requests[state.id], self.outputs[state.id] = (prompt, sampling), []
            if state.prompt_logprobs is not None:
                self.scores[state.id] = []
        return ids

    def abort(self, sequence_id):
        self.scheduler.remove(sequence_id)
        self.dropped.add(sequence_id)

    def crash(self):
        """A new core gets the sequences that were unfinished, and the same store."""
        unfinished = list(self.scheduler.sequences)
        self.in_flight.clear()
        self._start_core()
        for number in unfinished:
            request = self._adds[number]
            is_scoring = number in self.scores and len(self.scores[number]) < len(self.requests[number][0]) - 1
            if is_scoring:
                self.scores[number] = []
            scoring = 0 if is_scoring else None
            state = SequenceState(id=number, noise_key=number, output=self.outputs[number][:], prompt_logprobs=scoring)
            self.scheduler.add(structs.replace(request, sequences=[state]))

    def dispatch(self, broken=frozenset()):
        step = self.scheduler.plan()
        if transfers := step.transfers if step else self.scheduler.take_transfers():
            self.copier.run(transfers, self.devices)
        if step:
            self.plans.append(step.plan)
            self.in_flight.append((step, self._execute(step.plan, broken)))
        return step

    def finish(self):
        self._check_drafts(*self.in_flight[0])
        *failures, report = self.scheduler.finish(*self.in_flight.popleft())
        self.reports.append(report)
        for failure in failures:
            assert isinstance(failure, SequenceFailed) and "NaN" in failure.reason
            self.dropped.add(failure.id)
        for sequence_id, position, scores in report.prompt_scores:
            assert position == len(self.scores[sequence_id]) + 1
            self.scores[sequence_id] += [score.rank for score in scores]
        for sequence_id, token in zip(report.ids, report.tokens, strict=True):
            assert sequence_id not in self.dropped
            self.outputs[sequence_id].append(token)
        self.ended += [i for i in dict.fromkeys(report.ids + report.prefilled) if i not in self.scheduler.sequences]

    def drain(self):
        for _ in range(5000):
            had_step = bool(self.in_flight)
            if len(self.in_flight) < 2 and not self.dispatch() and not had_step:
                break
            if had_step:
                self.finish()
        self.scheduler.check_idle()
        assert len(set(self.ended)) == len(self.ended)
        assert set(self.ended) | self.dropped == set(self.requests)
        for sequence_id in set(self.ended):
            prompt, sampling = self.requests[sequence_id]
            expected = []
            while len(expected) < sampling.max_tokens and not set(expected) & sampling.stop_ids:
                expected.append(next_token(prompt + expected, sequence_id))
            assert self.outputs[sequence_id] == expected
            if sequence_id in self.scores:
                assert self.scores[sequence_id] == [hash((*prompt[: end + 1],)) for end in range(1, len(prompt))]

    def _execute(self, plan, broken):
        assert len(plan.token_ids) <= self.scheduler.max_step_tokens
        sample, drafts = self.runner.forward(plan)
        result = sample(None)()
        return structs.replace(result, broken=result.broken | broken, drafts=drafts())

    def _check_drafts(self, step, result):
        """Wrong drafts change no output. A draft model's must follow from the text that the sequence really had."""
        for chunk in step.chunks:
            if chunk.is_live and chunk.draft and isinstance(self.runner, DraftModel):
                text = chunk.sequence.tokens[:]
                for token in result.drafts[chunk.sequence.slot]:
                    assert token == drafted_token(text, chunk.sequence.id)
                    text.append(token)


@settings(max_examples=300, stateful_step_count=60)
class SchedulerHistories(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 12),
        slots=st.integers(1, 6),
        budget=st.integers(1, 24),
        caching=st.booleans(),
        windows=st.sampled_from([(None,), (None,), (5,), (None, 2), (None, 8, 8)]),
        snapshots=st.sampled_from([0, 0, 1, 4]),
        stored=st.sampled_from([0, 3, 40]),
        in_transit=st.sampled_from([1, 99]),
        tokens_per_weight_read=st.sampled_from([0, 3]),
    )
    def start(self, pages, windows, **limits):
        self.sim = Simulation(pages=pages * len(windows), windows=windows, **limits)

    @rule(
        prompt=st.builds(
            lambda run, rest: [1] * run + rest, st.integers(0, 20), st.lists(st.integers(1, 2), min_size=1)
        ),
        max_tokens=st.integers(0, 20),
        n=st.integers(1, 3),
        priority=st.integers(-1, 1),
        stops=st.booleans(),
        scoring=st.booleans(),
        adapter=st.sampled_from([b"", b"", b"", b"a", b"b", b"c"]),
        tenant=st.sampled_from(["", "", "a", "b"]),
        call=st.sampled_from([None, 0, 1]),
    )
    def add(self, prompt, max_tokens, **options):
        capacity = self.sim.limits.longest_sequence(60)
        prompt = prompt[:capacity]
        self.sim.add(prompt, min(max_tokens, capacity + 1 - len(prompt)), **options)

    @precondition(lambda self: len(self.sim.in_flight) < 2)
    @rule(broken=st.sampled_from([(), (), (), (), (0,), (1,)]))
    def dispatch(self, broken):
        self.sim.dispatch(frozenset(broken))

    @precondition(lambda self: self.sim.in_flight)
    @rule()
    def finish(self):
        self.sim.finish()

    @rule(turns=st.integers(1, 8))
    def run_overlapped(self, turns):
        for _ in range(turns):
            if len(self.sim.in_flight) == 2 or (not self.sim.dispatch() and self.sim.in_flight):
                self.sim.finish()

    @rule(sequence_id=st.integers(0, 20))
    def abort(self, sequence_id):
        if sequence_id in self.sim.requests:
            self.sim.abort(sequence_id)

    @rule()
    def crash(self):
        self.sim.crash()

    @precondition(lambda self: self.sim.copier and len(self.sim.devices) == 1)
    @rule(place=st.integers(0, 9))
    def damage_the_store(self, place):
        self.sim.copier.damage(place)

    @rule(place=st.integers(0, 5))
    def miss_a_mask(self, place):
        for sequence in self.sim.scheduler.running[place : place + 1]:
            self.sim.scheduler.preempt(sequence)

    @rule(budget=st.integers(1, 24))
    def change_the_budget(self, budget):
        self.sim.scheduler.max_step_tokens = min(budget, self.sim.limits.token_buckets.sizes[-1])

    @invariant()
    def every_page_is_accounted_for(self):
        scheduler = self.sim.scheduler
        scheduler.caches.pool.check(page for sequence in scheduler.sequences.values() for page in sequence.held_pages)
        copies = [copy for step, _ in self.sim.in_flight for copy in step.plan.saves + step.plan.backups]
        scheduler.caches.snapshots.check(snapshot for _, snapshot in copies)

    def teardown(self):
        if hasattr(self, "sim"):
            self.sim.drain()


TestNoPageLeaksOrIsWronglySharedAndEveryRequestEnds = SchedulerHistories.TestCase


@settings(max_examples=200, stateful_step_count=40)
class DraftingHistories(SchedulerHistories):
    """Steps and pools are large enough for drafts, and batches grow past the size at which those pay."""

    @initialize(
        pages=st.integers(4, 30),
        slots=st.integers(4, 12),
        budget=st.integers(6, 24),
        windows=st.sampled_from([(None,), (None,), (5,), (None, 2)]),
        snapshots=st.sampled_from([0, 0, 1, 4]),
        stored=st.sampled_from([0, 3, 40]),
        tokens_per_weight_read=st.sampled_from([4, 30]),
        draft=st.sampled_from([None, None, "dense", "dense", "recurrent", "both recurrent"]),
    )
    def start(self, pages, windows, **limits):
        self.sim = Simulation(pages=pages * len(windows), windows=windows, speculation=LOOKUP, **limits)

    @rule(run=st.integers(0, 12), max_tokens=st.integers(10, 40), n=st.integers(1, 3))
    def add_a_stream(self, run, max_tokens, n):
        self.add([1] * run + [2, 1], max_tokens, n=n)

    @rule(sequence_id=st.integers(0, 20))
    def go_on_from_an_answer(self, sequence_id):
        if sequence_id in self.sim.requests:
            self.add(self.sim.requests[sequence_id][0] + self.sim.outputs[sequence_id], 12)


TestDraftsChangeNoTokenAndFollowTheRealText = DraftingHistories.TestCase


def computed(sim):
    return sum(len(plan.token_ids) for plan in sim.plans)


def test_the_simulation_notices_a_wrongly_shared_page():
    sim = Simulation()
    sim.add([1] * 9)
    sim.add([2] * 6)
    sim.scheduler.caches.pool.allocate = lambda allocate=sim.scheduler.caches.pool.allocate: allocate() % 2
    with pytest.raises(AssertionError):
        sim.drain()


def test_a_leaked_page_is_noticed_when_idle():
    scheduler = Simulation().scheduler
    scheduler.caches.pool.allocate()
    with pytest.raises(RuntimeError, match="do not balance"):
        scheduler.check_idle()


def test_abort_during_chunked_prefill_frees_every_page():
    sim = Simulation()
    [sequence_id] = sim.add([1] * 40)
    sim.dispatch()
    sim.abort(sequence_id)
    sim.abort(sequence_id)
    assert sim.scheduler.caches.pool.num_held == 0
    sim.drain()


each_kind_of_cache = pytest.mark.parametrize("kind", [{}, {"windows": (None, 5)}, {"snapshots": 2}], ids=str)


@each_kind_of_cache
@pytest.mark.parametrize("caching", [True, False])
def test_choices_compute_their_prompts_full_pages_once(caching, kind):
    sim = Simulation(caching=caching, **kind)
    sim.add([1] * 21, 1, n=4)
    sim.drain()
    assert computed(sim) == 21 + 3


@each_kind_of_cache
@pytest.mark.parametrize(("caching", "expected"), [(True, 21 + 1), (False, 21 + 21)])
def test_a_repeated_prompt_is_computed_again_only_without_prefix_caching(caching, expected, kind):
    sim = Simulation(caching=caching, **kind)
    for _ in range(2):
        sim.add([1] * 21, 1)
        sim.drain()
    assert computed(sim) == expected


def test_a_windowed_sequence_outgrows_the_pool_since_it_holds_only_what_it_can_see():
    sim = Simulation(pages=5, budget=4, windows=(6,))
    sim.add([1] * 100, 100)
    sim.drain()
    assert computed(sim) == 199
    assert max(report.pages_in_use for report in sim.reports[30:]) == 3


def test_a_hit_rounds_down_to_a_snapshot_and_leaves_one_where_the_prompts_part():
    sim = Simulation(pages=64, snapshots=8)
    for ending in 2, 3, 4:
        sim.add([1] * 45 + [ending] * 10, 1)
        sim.drain()
    assert [found for report in sim.reports for _, _, found in report.admitted] == [0, 32, 44]


def test_a_sequence_that_meets_nan_after_a_hit_withdraws_it_and_fails_only_if_it_does_so_by_itself_too():
    sim = Simulation(snapshots=2, stored=40)
    for broken in [], [[0]], [[0], [0]], []:
        sim.add([1] * 10, 1)
        for places in broken:
            sim.dispatch(frozenset(places))
            sim.finish()
        sim.drain()
    assert [found for report in sim.reports for _, _, found in report.admitted] == [0, 8, 8, 0]
    assert (sim.ended, sim.dropped) == ([0, 1, 3], {2})


each_way_to_draft = pytest.mark.parametrize(
    "method", [{"speculation": LOOKUP}, {"draft": "dense"}], ids=["ngram", "model"]
)


def drafted_and_accepted(sim):
    counts = [draft for report in sim.reports for draft in report.drafts]
    return sum(drafted for drafted, _ in counts), sum(accepted for _, accepted in counts)


def run_overlapped(sim, count):
    """Each step is planned while the one before is in flight."""
    if not sim.in_flight:
        sim.dispatch()
    for _ in range(count):
        assert sim.dispatch()
        sim.finish()


@each_way_to_draft
@each_kind_of_cache
def test_drafts_are_both_kept_and_rejected_and_save_steps(kind, method):
    sim = Simulation(pages=64, **DRAFTING, **kind, **method)
    sim.add([1, 2, 1], 100)
    sim.drain()
    drafted, accepted = drafted_and_accepted(sim)
    assert 0 < accepted < drafted
    assert len(sim.plans) == 100 - accepted
    assert any(plan.rollbacks for plan in sim.plans) == ("snapshots" in kind)


@each_way_to_draft
@each_kind_of_cache
def test_steps_with_drafts_overlap_and_no_stream_sits_one_out(kind, method):
    sim = Simulation(pages=200, **DRAFTING | {"slots": 16}, **kind, **method)
    sim.add([1, 2, 1], 200)
    [plain] = sim.add([3], 200)
    sim.scheduler.sequences[plain].drafter = None
    run_overlapped(sim, 40)
    assert all(len(plan.slots) == 2 for plan in sim.plans)
    assert sum(bool(plan.unsettled and plan.draft_counts) for plan in sim.plans) > 5
    sim.drain()


def test_a_step_that_is_corrected_for_drafts_counts_as_having_them():
    sim = Simulation(pages=64, draft="dense", **DRAFTING)
    [stream] = sim.add([1], 50)
    run_overlapped(sim, 1)
    sim.scheduler.sequences[stream].drafter = None
    step = sim.dispatch()
    assert (step.plan.draft_counts, step.drafting_ids()) == ({}, [stream])
    sim.finish()
    assert sim.dispatch().drafting_ids() == []


def test_a_lone_stream_waits_for_its_drafts_only_on_a_device_that_says_so():
    sim = Simulation(pages=64, speculation=replace(LOOKUP, waits_when_alone=True), **DRAFTING)
    sim.add([1, 2, 1], 60)
    sim.drain()
    assert drafted_and_accepted(sim)[0] and not any(plan.unsettled for plan in sim.plans)
    sim.add([1, 2, 1], 60, n=2)
    sim.drain()
    assert any(plan.unsettled for plan in sim.plans)


@each_kind_of_cache
def test_drafts_share_steps_with_a_long_prompt_and_leave_it_half_of_each(kind):
    sim = Simulation(pages=64, keys_per_token=1000, speculation=LOOKUP, **DRAFTING, **kind)
    sim.add([1, 2, 1], 100)
    sim.add([3] * 90, 1)
    sim.drain()
    shared = [plan for plan in sim.plans if plan.draft_counts and len(plan.slots) == 2]
    assert len(shared) > 2 and all(plan.token_counts[1] <= 8 for plan in shared)


@each_way_to_draft
@pytest.mark.parametrize(("crowd", "tokens_per_weight_read"), [(7, 30), (4, 2)], ids=["no room", "no gain"])
def test_drafts_stop_in_a_large_batch_and_come_back_when_it_shrinks(crowd, tokens_per_weight_read, method):
    sim = Simulation(pages=200, slots=8, tokens_per_weight_read=tokens_per_weight_read, **method)
    [stream] = sim.add([1, 2], 100)
    others = sim.add([1, 2], 100, n=crowd)
    run_overlapped(sim, 30)
    assert drafted_and_accepted(sim) == (0, 0)
    assert "draft" not in method or sim.runner.draft.num_computed == 0
    for other in others:
        sim.abort(other)
    sim.drain()
    assert drafted_and_accepted(sim)[1] > 3 and len(sim.outputs[stream]) == 100


def test_a_batch_that_is_too_large_for_poor_drafts_still_gets_good_ones():
    sim = Simulation(pages=200, slots=8, tokens_per_weight_read=2, draft="dense")
    good, *_ = sim.add([1, 2], 100, n=5)
    sim.scheduler.sequences[good].drafter.learn(drafted=9, accepted=9)
    run_overlapped(sim, 2)
    slot = sim.scheduler.sequences[good].slot
    assert list(sim.plans[-1].draft_counts) == [slot]
    assert sorted([slot, *sim.plans[-1].left_out]) == list(range(5))
    sim.drain()


def guess(drafter, tokens, pending=()):
    return drafter.guess(tokens, pending=list(pending), most=9, least_chance=0.3)


def test_drafts_follow_the_longest_match_and_shrink_as_they_are_rejected():
    drafter, tokens, lengths = LOOKUP.new_drafter(), [1 << 8, 0, 5, 1, 7, 8, 9, 1, 6, 5, 1], []
    assert guess(drafter, tokens, [ON_DEVICE]) == [8, 9]
    for _ in range(5):
        lengths.append(len(guess(drafter, tokens)))
        drafter.learn(drafted=1, accepted=0)
    assert lengths == [2, 1, 1, 1, 0]
    assert guess(LOOKUP.new_drafter(), [1 << 8, 0, 1]) == []  # The bytes of 1 span two tokens.


@pytest.mark.parametrize(("in_flight", "expected"), [([2, 3], [5, 6]), ([2, 9], [4, 5]), ([9, 3], [3, 4])])
def test_a_lookup_goes_on_from_where_it_expects_the_drafts_in_flight_to_end(in_flight, expected):
    assert guess(LOOKUP.new_drafter(), [1, 2, 3, 4, 5, 6, 7, 1], [*in_flight, ON_DEVICE]) == expected


@pytest.mark.parametrize(("host_pages", "found"), [(0, 0), (40, 28)])
def test_a_prompt_that_was_pushed_out_of_the_pool_comes_back_from_the_host(host_pages, found):
    sim = Simulation(pages=8, stored=host_pages)
    for token in 1, 2, 3, 1:
        sim.add([token] * 30, 1)
        sim.drain()
    assert [hit for report in sim.reports for _, _, hit in report.admitted] == [0, 0, 0, found]


@each_kind_of_cache
@pytest.mark.parametrize("caching", [True, False])
def test_a_new_core_computes_only_each_sequences_last_part(caching, kind):
    sim = Simulation(pages=200, stored=400, caching=caching, **kind)
    for token in 1, 2, 3:
        sim.add([token] * 50, 30)
    run_overlapped(sim, 30)
    sim.crash()
    sim.reports.clear()
    sim.drain()
    admitted = [entry for report in sim.reports for entry in report.admitted]
    assert len(admitted) == 3
    assert all(length - found <= (32 if "snapshots" in kind else 2 * PAGE) for _, length, found in admitted)


@each_way_to_draft
def test_a_recurrent_models_output_is_stored_now_and_then_even_with_drafts(method):
    sim = Simulation(pages=200, stored=400, snapshots=4, budget=200, **DRAFTING, **method)
    [stream] = sim.add([1, 2, 1], 330)
    while len(sim.outputs[stream]) < 300:
        run_overlapped(sim, 1)
    sim.crash()
    sim.drain()
    assert drafted_and_accepted(sim)[1] > 30
    assert [found for report in sim.reports for _, _, found in report.admitted] == [0, 256]


def test_a_long_streams_first_pages_stay_in_a_store_that_others_fill_many_times():
    sim = Simulation(pages=200, stored=60)
    [stream] = sim.add([1] * 40, 100)
    for token in range(2, 30):
        sim.add([token] * 20, 1)
        run_overlapped(sim, 2)
    sim.crash()
    sim.drain()
    length, found = [entry[1:] for report in sim.reports for entry in report.admitted if entry[0] == stream][-1]
    assert length - found <= 2 * PAGE


def test_a_damaged_page_costs_its_sequences_a_recomputation_and_no_token():
    sim = Simulation(pages=64, stored=40)
    sim.add([1] * 30, 20, n=2)
    run_overlapped(sim, 9)
    sim.crash()
    sim.copier.damage(2)
    sim.drain()
    assert sorted(sim.ended) == [0, 1] and sum(report.preemptions for report in sim.reports) == 2


def test_a_sequence_on_trial_reads_nothing_from_the_store():
    sim = Simulation(stored=40)
    for reads_store in True, False, True:
        sim.add([1] * 30, 1, reads_store=reads_store)
        sim.drain()
        sim.crash()
    assert [found for report in sim.reports for _, _, found in report.admitted] == [0, 0, 28]


def test_beside_a_stream_a_prompt_is_restored_a_quarter_of_a_steps_worth_at_a_time():
    sim = Simulation(pages=64, stored=60)
    sim.add([1] * 61, 1)
    sim.drain()
    sim.crash()
    sim.add([2], 30)
    run_overlapped(sim, 2)
    sim.add([1] * 61, 1)
    restored = []
    for _ in range(15):
        step = sim.dispatch()
        restored.append((len(step.transfers.pages.restores), step.plan.token_counts))
        sim.finish()
    assert restored == [(1, [1])] * 14 + [(1, [1, 1])]
    sim.drain()


@pytest.mark.parametrize("stored", [0, 40])
def test_pages_of_a_sequence_that_met_nan_leave_the_prefix_cache(stored):
    sim = Simulation(stored=stored)
    sim.add([1] * 30, 1)
    sim.dispatch()
    sim.finish()
    sim.dispatch(broken=frozenset([0]))
    sim.drain()
    sim.add([1] * 30, 1)
    sim.drain()
    assert [entry for report in sim.reports for entry in report.admitted] == [(0, 30, 0), (1, 30, 0)]


def test_decodes_go_first_and_a_step_ends_on_a_buckets_edge():
    sim = Simulation(budget=32)
    sim.add([1], 9)
    sim.dispatch()
    sim.add([2] * 19)
    assert sim.dispatch().plan.token_counts == [1, 15]
    sim.drain()


def test_a_new_budget_holds_back_only_the_prompts_that_spend_it(monkeypatch):
    class Sevens(Budget):
        def affordable(self, sequence, num_tokens):
            return min(num_tokens, self.left) if sequence.tokens[0] == 7 else num_tokens

        def spend(self, sequence, num_tokens):
            self.left -= num_tokens if sequence.tokens[0] == 7 else 0

    def with_sevens(self, *arguments, init=StepBudget.__init__):
        init(self, *arguments)
        self._budgets.append(Sevens(3))

    monkeypatch.setattr(StepBudget, "__init__", with_sevens)
    sim = Simulation()
    for prompt in [7] * 6, [7] * 4, [2] * 6:
        sim.add(prompt)
    plan = sim.dispatch().plan
    assert plan.token_ids == [7] * 3 + [2] * 6
    sim.drain()


def test_a_lower_priority_value_overtakes_both_waiting_and_running_sequences():
    sim = Simulation(slots=1)
    [running], [waiting] = sim.add([1], 9), sim.add([2], 9)
    sim.dispatch()
    [urgent] = sim.add([3], 9, priority=-1)
    sim.drain()
    assert sim.ended == [urgent, running, waiting]


def run_steps(sim, count):
    for _ in range(count):
        sim.dispatch()
        sim.finish()


def test_a_key_gets_its_share_of_the_slots_at_once_from_one_that_has_them_all():
    sim = Simulation(pages=200, slots=4, tokens_per_weight_read=9)
    for _ in range(20):
        sim.add([1], 30, tenant="flood")
    run_steps(sim, 2)
    for _ in range(3):
        sim.add([2], 30, tenant="other")
    run_steps(sim, 9)
    assert sorted(sequence.tenant for sequence in sim.scheduler.running) == ["flood", "flood", "other", "other"]
    assert sum(report.preemptions for report in sim.reports) == 2
    sim.drain()


def test_another_keys_flood_at_most_doubles_the_length_of_a_streams_steps_and_all_of_it_moves():
    sim = Simulation(pages=400, slots=12, budget=64, tokens_per_weight_read=3, keys_per_token=1000)
    [stream] = sim.add([1], 90, tenant="other")
    flood = sim.add([2], 90, n=8, tenant="flood")
    [long] = sim.add([3] * 200, 1, tenant="flood")
    run_steps(sim, 60)
    assert len(sim.outputs[stream]) == 60
    assert max(3 + len(plan.token_ids) for plan in sim.plans) == 2 * (3 + 1)
    assert min(len(sim.outputs[each]) for each in flood) > 15 and sim.scheduler.sequences[long].num_dispatched > 15
    sim.drain()


def test_a_stream_that_has_stepped_back_does_not_shorten_another_keys_steps():
    sim = Simulation(pages=400, budget=64, tokens_per_weight_read=3, keys_per_token=10**9)
    sim.add([1], 9, tenant="background", priority=1)
    sim.add([3] * 200, 1, tenant="other")
    assert len(sim.dispatch().plan.token_ids) == 64
    sim.drain()


def test_a_call_that_has_most_slots_makes_way_for_others_and_plain_calls_keep_their_order():
    sim = Simulation(pages=200, slots=4)
    sim.add([1], 30, n=40, call=0)
    run_steps(sim, 2)
    later = [sim.add([2], 3, call=call)[0] for call in range(1, 6)]
    run_steps(sim, 12)
    assert sim.ended == later
    sim.drain()


def test_the_choices_of_a_request_share_its_prompt_until_they_run():
    sim = Simulation(pages=200, slots=2)
    sim.add([1] * 40, n=30)
    run_steps(sim, 4)
    assert len({id(sequence.tokens) for sequence in sim.scheduler.sequences.values()}) == 2 + 1
    sim.drain()


def test_a_new_kind_of_part_shares_pages_by_its_keys_and_not_by_its_tokens():
    sim = Simulation(pages=64)
    for pixels in -1, -2, -1:
        picture = SimpleNamespace(token_ids=[9] * 8, keys=[pixels] * 8)
        sim.add([1] * 4 + [9] * 8 + [2], 1, parts=[Tokens([1] * 4), picture, Tokens([2])])
        sim.drain()
    assert [hit for report in sim.reports for _, _, hit in report.admitted] == [0, 4, 12]


def test_a_request_that_could_never_finish_is_refused():
    with pytest.raises(ValueError, match="could never finish"):
        Simulation(pages=2).add([1] * 8, 2)


@pytest.mark.parametrize(("streams", "chunks"), [(0, [16] * 4), (1, [15, 6, 3, 3, 3])])
def test_chunks_shrink_deep_in_a_prompt_but_only_while_a_stream_waits_for_them(streams, chunks):
    simulation = Simulation(pages=64, keys_per_token=10)
    for _ in range(streams):
        simulation.add([1], max_tokens=60)
    simulation.dispatch()
    simulation.add([2] * 64, max_tokens=1)
    simulation.drain()
    assert [plan.token_counts[-1] for plan in simulation.plans[streams:]][: len(chunks)] == chunks
