"""Pictures on a model of the device, in which a placeholder stands for whatever its cell holds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from jaxserve.protocol.messages import Add, Sampling, SequenceState
from jaxserve.protocol.prompt_parts import Picture, Tokens, keys_of
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits
from jaxserve.runtime.scheduling.prompt_pictures import cells_of
from jaxserve.runtime.scheduling.scheduler import Scheduler
from jaxserve.runtime.scheduling.tower_work import Stage, TowerLimits
from tests.runtime.scheduling.paper_device import PaperDevice, next_token

STEP, SLOTS, LARGEST, TOKEN_WORK = 16, 4, 36, 40
STAGES = Stage("begin", 0, 1), Stage("advance", 0, 5, 1), Stage("advance", 1, 5, 1), Stage("merge", 0, 1)


def limits_for(*, is_two_way=False, window=None, num_pages=200):
    tower = TowerLimits(
        token_pixels=1,
        most_tokens=LARGEST,
        slices=Ladder((2, 5)),
        stages=STAGES,
        num_pages=4,
        text_token_work=TOKEN_WORK,
        is_two_way=is_two_way,
    )
    return Limits(
        num_pages=num_pages,
        page_size=4,
        num_slots=SLOTS,
        token_buckets=Ladder((4, 8, STEP, LARGEST + 6) if is_two_way else (4, 8, STEP)),
        row_buckets=Ladder((6,)),
        tolerated_padding=1,
        windows=(None, window) if window else (None,),
        tower=tower,
        usual_step_tokens=STEP,
    )


def picture(side, shade=0):
    return Picture.of(np.full((side, side, 3), shade, np.uint8), [9] * side**2, [1, 1, 1], [0, 0, 0])


class Rig:
    def __init__(self, limits):
        self.limits, self.scheduler = limits, Scheduler(limits)
        self.device = PaperDevice(limits, windows=limits.windows, is_recurrent=False)
        self.prompts, self.outputs, self.scored, self.steps, self.encoded = [], [], [], [], []
        self._cells, self._in_flight = {}, None

    def add(self, prompt, *, max_tokens=3, scores=False, tenant=""):
        state = SequenceState(id=len(self.prompts), noise_key=0, prompt_logprobs=0 if scores else None)
        self.scheduler.add(Add(prompt, Sampling(max_tokens=max_tokens), [state], tenant=tenant))
        self.prompts.append(keys_of(prompt))
        self.outputs.append([])
        self.scored.append(0)

    def step(self):
        step = self.scheduler.plan()
        following = step and (step, self._run(step))
        if self._in_flight:
            [report] = self.scheduler.finish(*self._in_flight)
            for number, token in zip(report.ids, report.tokens, strict=True):
                self.outputs[number].append(token)
            for number, position, scores in report.prompt_scores:
                assert position == self.scored[number] + 1
                self.scored[number] += len(scores)
        was_busy, self._in_flight = bool(self._in_flight), following
        return was_busy or bool(step)

    def finish(self):
        assert not all(self.step() for _ in range(5000)), "It never ends."
        self.scheduler.check_idle()
        for prompt, output in zip(self.prompts, self.outputs, strict=True):
            assert output == [next_token((*prompt, *output[:length]), 0) for length in range(len(output))]

    def _run(self, step):
        plan, tower = step.plan, self.limits.tower
        self.steps.append(step)
        for encoding in plan.encodings:
            if encoding.picture:
                self._picture, self._own, self._done = encoding.picture, cells_of(encoding.pages).tolist(), 0
                self._cells |= dict.fromkeys(self._own)
            assert encoding.first_unit == self._done
            self._done = encoding.end_unit
            if self._done == tower.num_units(self._picture.num_placeholders):
                self._cells |= dict(zip(self._own, self._picture.keys, strict=False))
                self.encoded.append(self._picture)
        token_ids = plan.token_ids[:]
        for sight in plan.sights:
            assert not tower.is_two_way or sight.picture[1] <= plan.context_lengths[sight.place]
            for index, cell in enumerate(sight.cells, sum(plan.token_counts[: sight.place])):
                token_ids[index] = token_ids[index] if cell < 0 else self._cells[cell]
        return self.device.forward(replace(plan, token_ids=token_ids))(None)()


PARTS = st.one_of(
    st.builds(picture, st.integers(1, 6), st.integers(0, 1)),
    st.builds(Tokens, st.lists(st.integers(0, 1), min_size=1, max_size=9)),
)
REQUESTS = st.tuples(st.lists(PARTS, min_size=1, max_size=4), st.booleans(), st.sampled_from("ab"), st.integers(0, 6))


@settings(max_examples=120)
@given(
    st.lists(REQUESTS, min_size=1, max_size=7),
    st.booleans(),
    st.sampled_from([None, 7]),
    st.sampled_from([3, STEP]),
    st.sets(st.integers(0, 6), max_size=2),
)
def test_every_placeholder_gets_its_own_pictures_output_in_any_crowd(requests, is_two_way, window, budget, aborted):
    rig = Rig(limits_for(is_two_way=is_two_way, window=window, num_pages=65 if window else 40))
    rig.scheduler.max_step_tokens = budget
    for number, (prompt, scores, tenant, steps) in enumerate(requests):
        rig.add(prompt, scores=scores, tenant=tenant)
        for _ in range(steps):
            rig.step()
        if number in aborted:
            rig.scheduler.remove(number)
    rig.finish()
    for number, (_, scores, _, _) in enumerate(requests):
        if number not in aborted:
            assert len(rig.outputs[number]) == 3
            assert rig.scored[number] == scores * (len(rig.prompts[number]) - 1)


def test_a_stream_gets_a_token_in_every_step_while_a_large_picture_is_encoded_in_slices():
    rig = Rig(limits_for())
    rig.add([Tokens([1])], max_tokens=60)
    rig.step()
    rig.add([picture(6)])
    rig.finish()
    encoding = [step for step in rig.steps if step.plan.encodings]
    assert len(encoding) > 8
    for step in encoding:
        assert step.chunks[0].sequence.id == 0
        assert step.tower.sequence_ids == [1]
        assert step.tower.work <= STEP * TOKEN_WORK / 2


def test_a_tenant_with_many_pictures_keeps_neither_the_tower_nor_the_steps_from_another():
    rig = Rig(limits_for())
    rig.add([Tokens([1])], max_tokens=100, tenant="light")
    rig.add([picture(2, shade) for shade in range(4)], tenant="heavy")
    rig.step()
    rig.add([picture(2, 9)], tenant="light")
    rig.finish()
    assert rig.encoded.index(picture(2, 9)) == 1
    assert max(step.tower.work for step in rig.steps) <= 5 * TOKEN_WORK


def test_a_picture_is_encoded_once_until_others_have_taken_its_room():
    rig = Rig(limits_for())
    first, second, third = (picture(5, shade) for shade in range(3))
    for number, each in enumerate([first, first, second, first, third, second]):
        rig.add([Tokens([number]), each])
        rig.finish()
    assert rig.encoded == [first, second, third, second]


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (picture(7), "at most 36"),
        (replace(picture(2), token_ids=[9] * 5), "cannot make 5 tokens"),
        (replace(picture(2), pixels=b""), "cannot make 4 tokens"),
    ],
)
def test_a_picture_that_the_tower_cannot_take_is_refused_and_leaves_nothing_behind(wrong, reason):
    rig = Rig(limits_for())
    with pytest.raises(ValueError, match=reason):
        rig.add([wrong])
    rig.finish()
