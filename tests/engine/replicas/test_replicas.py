"""Several cores behind one front. All but the last test use imagined cores, whose deaths cost nothing."""

import asyncio
import json
import os
import random
import signal
import threading
from contextlib import ExitStack
from itertools import count
from shutil import copytree

import pytest
from prometheus_client import generate_latest

from jaxserve import LLM, EngineUnavailableError, RequestFailedError
from jaxserve.api.metrics import build_registry
from jaxserve.bench.server_process import Metrics
from jaxserve.engine import front
from jaxserve.engine.cores import placement
from jaxserve.engine.recovery import supervisor
from jaxserve.engine.replicas import replicas
from jaxserve.engine.requests.mailbox import Mailbox
from jaxserve.errors import StartupError
from tests.engines import TINY, greedy, random_prompts, wait_until
from tests.imagined_cores import Machine, expected_tokens

POISON = [7, 7, 7]


class Fleet:
    def __init__(self, llm, machine=None):
        self.llm, self.front, self.stats = llm, llm._front, llm._front.replicas.stats
        self.supervisors, self._ids, self._machine = llm._front.replicas.supervisors, count(), machine

    def send(self, prompts, max_tokens=60, **options):
        params = greedy(max_tokens, **options)
        requests = [self.front.admission.admit(prompt, params, f"r{next(self._ids)}", 0) for prompt in prompts]
        self.front.submit(requests, Mailbox())
        return requests

    def stream(self, number, max_tokens=150, **options):
        """Requests that are all under way by the time that this returns, and that cannot end before `finish`."""
        self._machine.step_seconds = 0.05
        prompts = random_prompts(*range(20, 20 + number), seed=next(self._ids))
        self._machine.streams |= dict.fromkeys(map(tuple, prompts), max_tokens)
        self._machine.may_finish.clear()
        requests = self.send(prompts, max_tokens, **options)
        wait_until(lambda: all(request.progress for request in requests))
        return requests

    def finish(self, requests):
        """Speed the cores up, and check that these requests end with every token in its place."""
        self._machine.step_seconds = 0.001
        self._machine.may_finish.set()
        wait_until(lambda: all(request.is_finished for request in requests), seconds=60)
        for request in requests:
            assert request.error is None
            for choice in request.choices:
                assert list(choice.tokens) == expected_tokens(request.prompt_token_ids, request.sampling.max_tokens)

    def on(self, number):
        return list(self.supervisors[number].journal.requests.copy())

    def metrics(self):
        return Metrics(generate_latest(build_registry(self.front, "tiny")).decode())

    def wait_until_whole(self):
        wait_until(lambda: all(each.is_open for each in self.supervisors) and self.front.load == (0, 0))


@pytest.fixture
def machine(monkeypatch):
    machine = Machine(step_seconds=0.002).install(monkeypatch)
    yield machine
    machine.may_finish.set()


@pytest.fixture
def start(tiny_model, machine, tmp_path):
    options = {"skip_tokenizer_init": True, "standby_core": False, "incident_dir": tmp_path, "step_timeout": 600}
    with ExitStack() as stack:

        def start(size, **more):
            return Fleet(stack.enter_context(LLM(tiny_model, data_parallel_size=size, **options | more)), machine)

        yield start


def test_the_streams_of_a_killed_replica_finish_on_the_others_before_it_is_back(start, machine):
    fleet = start(3)
    requests = fleet.stream(9, n=2)
    assert [len(fleet.on(number)) for number in range(3)] == [3, 3, 3]
    machine.slow_to_start.add(1)
    machine.kill(1)
    fleet.finish(requests)
    fleet.finish(fleet.send(random_prompts(5, 6, 7), 4))
    metrics = fleet.metrics()
    assert fleet.front.is_healthy
    assert metrics.by("jaxserve:replica_up", "replica") == {"0": 1, "1": 0, "2": 1}
    assert metrics.by("jaxserve:replica_restarts_total", "replica") == {"0": 0, "1": 1, "2": 0}
    recovering = metrics.by("jaxserve:replica_recovering_seconds", "replica")
    assert recovering["0"] == 0 < recovering["1"] and metrics["jaxserve:recovery_seconds_count"] == 0
    assert metrics["jaxserve:moved_requests_total"] == 3
    assert metrics["vllm:generation_tokens_total"] == 9 * 2 * 150 + 3 * 4
    assert metrics["vllm:request_success_total"] == 9 * 2 + 3

    machine.slow_to_start.clear()
    fleet.wait_until_whole()
    metrics = fleet.metrics()
    assert (metrics["jaxserve:recovery_seconds_count"], metrics["jaxserve:replica_recovering_seconds"]) == (1, 0)
    assert metrics["jaxserve:recovery_seconds_sum"] > recovering["1"]
    requests = fleet.stream(3)
    assert len(fleet.on(1)) == 1
    fleet.finish(requests)


def test_a_reload_reaches_every_replica_and_every_later_core_and_costs_no_token(start, machine, tiny_model, tmp_path):
    fleet, folder = start(3), str(copytree(tiny_model, tmp_path / "trained"))
    requests = fleet.stream(9)
    machine.step_seconds = 0.001
    machine.may_finish.set()
    fleet.front.reload(folder)
    assert [core.folder for core in machine.cores.values()] == [folder] * 3
    assert not fleet.stats.restarts.total()
    killed = machine.cores[1]
    machine.kill(1)
    wait_until(lambda: machine.cores[1] is not killed)
    assert machine.cores[1].folder == folder
    fleet.finish(requests)


def test_requests_that_come_during_a_reload_wait_for_it_and_can_be_aborted(start, machine, tiny_model, tmp_path):
    fleet, folder = start(2), str(copytree(tiny_model, tmp_path / "trained"))
    machine.slow_to_start.update((0, 1))
    reloading = threading.Thread(target=fleet.front.reload, args=[folder])
    reloading.start()
    wait_until(lambda: fleet.front.replicas._held is not None)
    kept, dropped = fleet.send(random_prompts(9, 9), 5)
    fleet.front.abort(dropped)
    wait_until(lambda: dropped.is_finished)
    assert not kept.progress
    machine.slow_to_start.clear()
    reloading.join()
    fleet.finish([kept])


def test_moved_streams_go_ahead_of_requests_that_have_not_begun(start, machine):
    fleet = start(2)
    streams = fleet.stream(16, 100)
    queued = fleet.send(random_prompts(*[9] * 32), 30)
    wait_until(lambda: fleet.front.load == (16, 32))
    moved = [request for request in streams if request in fleet.on(0)]
    machine.slow_to_start.add(0)
    machine.kill(0)
    wait_until(lambda: fleet.stats.restarts["killed"])
    fleet.finish(streams + queued)
    assert len(moved) == 8
    assert max(request.choices[0].last_token_at for request in moved) <= min(
        request.choices[0].last_token_at for request in queued
    )


def test_a_replica_that_comes_back_takes_over_part_of_the_queue(start, machine, monkeypatch):
    monkeypatch.setattr(replicas, "_PATIENCE_SECONDS", 0.01)
    fleet = start(2)
    machine.slow_to_start.add(1)
    machine.kill(1)
    wait_until(lambda: fleet.stats.restarts["killed"])
    requests = fleet.stream(8, 400) + fleet.send(random_prompts(*[9] * 16), 5)
    machine.slow_to_start.clear()
    wait_until(lambda: fleet.stats.replicas[1].requests >= 8)
    fleet.finish(requests)


@pytest.mark.parametrize("cause", ["crash", "step_error", "killed", "out_of_memory"])
@pytest.mark.parametrize("after_tokens", [0, 9])
@pytest.mark.parametrize("size", [2, 4])
def test_a_poison_request_fails_alone_and_reaches_two_replicas_at_most(start, machine, size, after_tokens, cause):
    fleet = start(size)
    machine.poisons[7] = cause, [after_tokens]
    innocents = fleet.stream(3 * size, 80)
    (poison,) = fleet.send([POISON])
    fleet.finish(innocents + fleet.send(random_prompts(*[9] * 4 * size), 10))
    wait_until(lambda: poison.is_finished)
    assert isinstance(poison.error, RequestFailedError)
    assert (fleet.stats.blamed_requests, fleet.stats.failed_requests) == (1, 1)
    # Nothing tells the first kill from one that came from outside. A core that survives keeps its suspects.
    assert len(machine.failures) == (2 if cause == "killed" or (size > 2 and cause != "step_error") else 1)
    with pytest.raises(ValueError, match="identical request"):
        fleet.send([POISON])
    fleet.wait_until_whole()


def test_a_poison_that_passes_its_trial_and_strikes_again_still_goes_no_further(start, machine):
    fleet, strikes = start(4), iter([5, 15, 25, 35, 45])

    class Fickle:
        point = next(strikes)

        def __contains__(self, tokens):
            if is_due := tokens == self.point:
                self.point = next(strikes, None)
            return is_due

    machine.poisons[7] = "crash", Fickle()
    fleet.finish(fleet.stream(8) + fleet.send([POISON]))
    assert sorted(machine.failures.values()) == [1, 4]


def test_a_request_that_hangs_its_core_is_not_handed_to_idle_replicas(start, machine, monkeypatch):
    fleet = start(2, step_timeout=0.7)
    machine.poisons[7] = "hang", [0]
    (poison,) = fleet.send([POISON])
    wait_until(lambda: machine.failures)  # Until its step has begun it is only queued, and may rightly be taken.
    monkeypatch.setattr(replicas, "_PATIENCE_SECONDS", -1)
    wait_until(lambda: poison.is_finished)
    assert isinstance(poison.error, RequestFailedError)
    assert list(machine.failures.values()) == [3]


def test_suspects_all_move_to_one_replica(start, machine):
    fleet = start(4)
    requests = fleet.stream(12)
    before = [replica.requests for replica in fleet.stats.replicas]
    machine.slow_to_start.add(0)
    machine.kill(0, "crash")
    fleet.finish(requests)
    assert sorted(now.requests - then for now, then in zip(fleet.stats.replicas, before, strict=True)) == [0, 0, 0, 3]


def test_those_who_pass_their_trial_leave_while_the_culprit_is_still_being_tried(start, machine):
    fleet = start(2)

    class SecondCrashIsSlow:
        def __contains__(self, tokens):
            if machine.failures:
                machine.slow_to_start.update(machine.failures)
            return True

    machine.poisons[7] = "crash", SecondCrashIsSlow()
    innocents = fleet.stream(6)
    (poison,) = fleet.send([POISON])
    fleet.finish(innocents)
    assert not poison.is_finished and machine.failures.total() == 2


def test_a_replica_that_lost_its_gpu_gives_up_its_suspects_and_keeps_trying(start, machine, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "_REVIVAL_SECONDS", 0.05)
    fleet = start(2)
    requests = fleet.stream(6)
    machine.broken.add(0)
    machine.kill(0, "crash")
    fleet.finish(requests)
    assert "found 1 x cpu" in str(wait_until(lambda: fleet.supervisors[0].failure))
    assert fleet.front.is_healthy and fleet.front.replicas.failure is None
    report = json.loads(max(tmp_path.iterdir()).read_text())
    assert (report["replica"], len(report["requests"])) == (0, 3)
    machine.broken.clear()
    fleet.wait_until_whole()


def test_the_engine_fails_only_when_every_replica_has_and_works_again_once_one_does(start, machine):
    fleet = start(2)
    requests = fleet.stream(4, 400)
    machine.broken.update({0, 1})
    machine.kill(0)
    machine.kill(1)
    wait_until(lambda: all(request.is_finished for request in requests) and fleet.front.replicas.failure)
    assert all(isinstance(request.error, EngineUnavailableError) for request in requests)
    assert not fleet.front.is_healthy
    machine.broken.remove(1)
    machine.slow_to_start.add(0)
    fleet.finish(fleet.send(random_prompts(4, 5), 5))
    assert fleet.front.is_healthy


def test_a_replica_that_does_not_find_its_devices_stops_the_start(start, machine):
    machine.broken.add(2)
    with pytest.raises(StartupError, match=r"Replica 2, on GPU 2, did not start\. This core found 1 x cpu"):
        start(3)


@pytest.mark.parametrize("seed", range(4))
def test_no_token_is_lost_or_repeated_among_random_deaths_and_aborts(start, machine, seed):
    rng, fleet, kept, size = random.Random(seed), start(2 + seed % 2), [], 2 + seed % 2

    def kill(gpu, cause):
        # A request that dies twice alone, at one token, is rightly blamed. The engine's thread knows who has died once.
        if not any(trial.strikes for trial in fleet.supervisors[gpu].blame._trials):
            machine.cores[gpu].die(cause)

    for turn in range(12):
        *batch, doomed = fleet.send(random_prompts(*rng.choices(range(1, 60), k=5), seed=turn), 25, n=1 + turn % 2)
        kept += batch
        wait_until(lambda batch=batch: batch[0].progress)
        for gpu in rng.sample(range(size), rng.randint(1, 2)):
            fleet.front._loop.call_soon_threadsafe(kill, gpu, rng.choice(["killed", "crash"]))
        fleet.front.abort(doomed)
    fleet.finish(kept)
    fleet.wait_until_whole()
    wait_until(lambda: fleet.stats.pages_in_use == 0)
    assert fleet.stats.moved_requests and not fleet.front._open
    assert not fleet.front.replicas._suspects._records


def test_prompts_return_to_the_replica_that_has_their_prefix(start):
    fleet, prefixes = start(3), random_prompts(*[320] * 12)  # A pool holds six.
    order = [*prefixes, *random.Random(0).choices(prefixes, k=24)]
    outputs = [fleet.llm.generate([*p, 40 + n], greedy(1), use_tqdm=False)[0] for n, p in enumerate(order)]
    assert [output.num_cached_tokens for output in outputs] == [0] * 12 + [320] * 24


def test_the_log_line_and_the_gauges_cover_every_replica(start, machine, monkeypatch, caplog):
    monkeypatch.setattr(front, "_LOG_SECONDS", 0.02)
    caplog.set_level("INFO", "jaxserve")
    monkeypatch.setattr(front.logger, "handlers", [caplog.handler])
    fleet = start(2)
    fleet.stream(6, 400)
    metrics = fleet.metrics()
    assert metrics["vllm:num_requests_running"] == 6
    assert metrics.by("jaxserve:replica_running", "replica") == {"0": 3, "1": 3}
    assert metrics.by("jaxserve:core_pid", "replica") == {"0": 1000, "1": 1001}
    assert 6 * 2 / 256 <= metrics["vllm:kv_cache_usage_perc"] < 0.9
    machine.slow_to_start.add(0)
    machine.kill(0)
    wait_until(lambda: "restarts 1, sequences by replica 0 (down) / 6" in caplog.text)


def test_real_replicas_agree_with_transformers_across_a_kill(tiny_model, tiny_reference, monkeypatch):
    monkeypatch.setattr(placement, "_cpus", lambda root: [])  # Pinned cores would compile programs of their own.
    with LLM(tiny_model, **TINY, data_parallel_size=2) as llm:
        fleet = Fleet(llm)
        pids = [each.launcher.core.pid for each in fleet.supervisors]
        journal = fleet.supervisors[1].journal

        def record_and_kill(step, began_at):
            type(journal).record(journal, step, began_at)
            if step.tokens:
                del journal.record
                os.kill(pids[1], signal.SIGKILL)

        journal.record = record_and_kill
        for output in llm.generate(random_prompts(3, 40, 17, 25), greedy(60, logprobs=1, prompt_logprobs=1)):
            tiny_reference.assert_greedy(output)
        assert fleet.stats.moved_requests and fleet.stats.replayed_tokens
        assert fleet.supervisors[0].launcher.core.pid == pids[0]
        wait_until(lambda: fleet.stats.restarts["killed"])
        assert (fleet.stats.restarts.total(), fleet.stats.compiles_while_serving) == (1, 0)


def test_kills_in_quick_succession_add_no_wait_to_a_recovery(start, machine, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(supervisor, "_INCIDENTS_BEFORE_BACKING_OFF", -100)  # Any back-off is now the longest.
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(waits.append(seconds) or seconds))
    fleet = start(2)
    requests = fleet.stream(2)
    machine.kill(0)
    wait_until(lambda: fleet.metrics()["jaxserve:recovery_seconds_count"])
    fleet.finish(requests)
    assert waits and 2 not in waits
