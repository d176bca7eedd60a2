from jaxserve.engine.cores import oom_kills
from jaxserve.engine.recovery import step_limit


def test_steps_grow_back_after_running_out_of_memory_and_wait_longer_if_that_was_too_soon(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(step_limit, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    budget = step_limit.StepLimit(512)

    def after(seconds):
        now[0] += seconds
        budget.grow_if_calm()
        return budget.tokens

    for _ in range(3):
        budget.ran_out_of_memory(budget.tokens)
    assert [after(59), after(2), after(1)] == [128, 256, 256]
    budget.ran_out_of_memory(256)
    assert [after(61), after(61), after(121), after(1000)] == [128, 256, 512, 512]


def test_a_kill_for_memory_is_not_the_cores_if_the_core_outlived_it(monkeypatch):
    count = [0]
    monkeypatch.setattr(oom_kills, "_count", lambda: count[0])
    monkeypatch.setattr(oom_kills, "_SAMPLE_SECONDS", -1)
    kills = oom_kills.OomKills()
    count[0] += 1
    kills.core_is_alive()  # This message may have been on its way.
    assert kills.has_struck
    kills.core_is_alive()
    assert not kills.has_struck
