"""Real faults, in a real core, under the library."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from jaxserve import LLM, EngineUnavailableError, RequestFailedError, SamplingParams, StartupError
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from jaxserve.engine.cores import launcher
from jaxserve.engine.cores.watchdog import Watchdog
from jaxserve.text.detokenizer import Detokenizer
from tests.engines import TINY, core_pid, greedy, random_prompts, stats_of, tokens_of, wait_until

PROMPTS = random_prompts(3, 40, 17, 70, 5, 33)
OPTIONS = {"max_tokens": 30, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 1}
PARAMS = [
    SamplingParams(seed=seed, n=1 + seed % 2, frequency_penalty=seed / 5, top_p=1 - seed / 20, **OPTIONS)
    for seed in range(6)
]


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    faults, incidents = FaultFolder(tmp_path_factory.mktemp("faults")), tmp_path_factory.mktemp("incidents")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in faults.environment.items():
            patch.setenv(name, value)
        with LLM(tiny_model, **TINY | {"standby_core": True}, step_timeout=600, incident_dir=incidents) as llm:
            yield Rig(llm, faults, incidents)
            assert stats_of(llm).compiles_while_serving == 0


class Rig:
    def __init__(self, llm, faults, incidents):
        self.llm, self.faults, self.incidents, self.stats = llm, faults, incidents, stats_of(llm)
        self.expected = llm.generate(PROMPTS, PARAMS)

    def run(self, *faults, extra=None):
        """Run the usual batch under faults, and check it. Returns the restarts by cause, and the extra output."""
        before = self.stats.restarts.copy()
        for fault in faults:
            self.faults.add(fault)
        try:
            *outputs, last = self.llm.generate([*PROMPTS, extra or [45]], [*PARAMS, greedy(20)])
        finally:
            self.faults.clear()
        assert tokens_of(outputs) == tokens_of(self.expected)
        for output, expected in zip(outputs, self.expected, strict=True):
            assert [(c.text, len(c.logprobs)) for c in output.outputs] == [(c.text, 30) for c in expected.outputs]
            assert [list(entry or ()) for entry in output.prompt_logprobs] == [
                list(e or ()) for e in expected.prompt_logprobs
            ]
        return self.stats.restarts - before, last

    def be_impatient(self, monkeypatch):
        """With the core that runs now, once it has taken its fault. No honest step is ever timed."""
        supervisor = self.llm._front.supervisor
        core = supervisor.launcher.core
        limit = property(lambda _: 0.5 if supervisor.launcher.core is core and not self.faults.read() else 600)
        monkeypatch.setattr(Watchdog, "step_limit", limit)

    def last_incident(self):
        return json.loads(max(self.incidents.iterdir()).read_text())


def test_a_killed_standby_is_reaped_and_replaced(rig):
    launcher = rig.llm._front.supervisor.launcher
    killed = wait_until(lambda: launcher._standby)
    os.kill(killed.pid, signal.SIGKILL)
    wait_until(lambda: launcher._standby not in (None, killed))
    assert not psutil.pid_exists(killed.pid)


@pytest.mark.parametrize(
    ("action", "cause", "keeps_process"),
    [
        ("step_error", "step_error", True),
        ("scheduler_error", "scheduler_error", True),
        ("device_error", "device_error", False),
        ("hang", "hang", False),
    ],
)
def test_every_stream_carries_on_after_a_fault_that_is_nobodys(rig, monkeypatch, action, cause, keeps_process):
    pid = core_pid(rig.llm)
    rig.faults.add(Fault(action, prompt=PROMPTS[1], after_tokens=7))
    if action == "hang":
        rig.be_impatient(monkeypatch)
    restarts, last = rig.run()
    assert (restarts, last.error) == ({cause: 1}, None)
    assert (core_pid(rig.llm) == pid) == keeps_process


def test_a_fault_in_the_middle_of_scoring_a_prompt_neither_loses_nor_repeats_a_score(rig):
    restarts, _ = rig.run(Fault("step_error", prompt=PROMPTS[3]), Fault("step_error", prompt=PROMPTS[5]))
    assert restarts == {"step_error": 2}


def test_scenario_a_segfault_surfaces_in_the_sampler_and_nothing_stays_running(rig):
    restarts, _ = rig.run(Fault("segfault", after_tokens=9))
    assert restarts == {"crash": 1}
    wait_until(lambda: rig.llm._front.load == (0, 0) and rig.stats.pages_in_use == 0)
    report = rig.last_incident()
    assert (report["version"], report["cause"], report["blamed"]) == (1, "crash", None)
    assert "Segmentation fault" in report["details"][0]
    assert report["steps_in_flight"][0]["bucket"] >= report["steps_in_flight"][0]["tokens"] > 0
    assert all(set(request) == {"id", "prompt_tokens", "output_tokens"} for request in report["requests"])


def test_scenario_32_clients_ask_for_several_choices_of_prompts_that_end_mid_page(rig):
    before, prompts = rig.stats.restarts.total(), random_prompts(21, 37, 16, 47)
    expected = tokens_of(rig.llm.generate(prompts, greedy(4)))

    def client(number):
        return tokens_of(rig.llm.generate([prompts[number % 4]], greedy(4, n=3), use_tqdm=False))

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(client, range(320))) == [[expected[number % 4] * 3] for number in range(320)]
    assert rig.stats.restarts.total() == before


@pytest.mark.parametrize("length", [511, 512, 513, 5000])
def test_scenario_an_over_long_prompt_meets_chunked_prefill_and_overlap(rig, length):
    restarts, last = rig.run(extra=[60] * length)
    assert not restarts
    assert last.outputs[0].finish_reason == ("length" if length == 511 else "error")


@pytest.mark.parametrize(
    ("action", "after_tokens"), [("segfault", 0), ("step_error", 6), ("scheduler_error", 0), ("step_error", 19)]
)
def test_a_poison_request_alone_fails_within_three_restarts_and_its_retry_is_refused(rig, action, after_tokens):
    poison = [7, after_tokens, len(action)]
    restarts, last = rig.run(Fault(action, prompt=poison, after_tokens=after_tokens, once=False), extra=poison)
    assert restarts.total() == 3
    assert isinstance(last.error, RequestFailedError) and last.outputs[0].finish_reason == "error"
    assert rig.last_incident()["blamed"] == last.request_id
    with pytest.raises(ValueError, match="identical request"):
        rig.llm.generate(poison, greedy(20))
    assert rig.llm.generate(poison, greedy(19))[0].error is None


@pytest.mark.parametrize(("action", "cause"), [("nan", "NaN"), ("add_error", "injected while adding")])
def test_a_requests_own_fault_fails_it_without_a_restart_and_its_pages_harm_nobody(rig, tiny_reference, action, cause):
    prompt = [9, len(action)] * 24  # Whole pages, so that the spoilt one would be cached.
    restarts, last = rig.run(Fault(action, prompt=prompt), extra=prompt)
    assert not restarts
    assert isinstance(last.error, RequestFailedError) and cause in str(last.error)
    tiny_reference.assert_greedy(rig.llm.generate([*prompt, 50], greedy(logprobs=0))[0])
    rig.run()


def test_an_exception_in_the_front_fails_only_the_request_being_handled(rig, monkeypatch):
    def fragile(self, tokenizer, prompt, original=Detokenizer.__init__, **options):
        original(self, tokenizer, prompt, **options)
        if prompt == [11]:
            self._fixed_text = lambda *_: 1 / 0

    monkeypatch.setattr(Detokenizer, "__init__", fragile)
    restarts, last = rig.run(extra=[11])
    assert not restarts and "ZeroDivisionError" in str(last.error)


def test_a_bug_in_the_journal_costs_a_restart_and_no_request(rig, monkeypatch):
    def once(*_):
        monkeypatch.undo()
        raise KeyError("a bug")

    monkeypatch.setattr(rig.llm._front.supervisor.journal, "record", once)
    assert rig.run()[0] == {"front_error": 1}


def test_a_lone_request_is_not_blamed_for_kills_and_stops_from_outside(rig, monkeypatch):
    before, expected = rig.stats.restarts.copy(), tokens_of(rig.llm.generate([46], greedy(20)))
    with ThreadPoolExecutor() as pool:
        hang = rig.faults.add(Fault("hang", after_tokens=5))
        result = pool.submit(rig.llm.generate, [46], greedy(20))
        for number, sent in enumerate([signal.SIGKILL] * 4 + [signal.SIGSTOP]):  # Always at the same token.
            wait_until(lambda hang=hang: not hang.exists())
            pid = core_pid(rig.llm)
            os.kill(pid, signal.SIGSTOP)
            wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            if sent == signal.SIGKILL:
                hang = rig.faults.add(Fault("hang", after_tokens=5))  # For the next core, since this one cannot read.
                os.kill(pid, sent)
            else:
                rig.be_impatient(monkeypatch)
            wait_until(lambda number=number: (rig.stats.restarts - before).total() > number)
        assert tokens_of(result.result()) == expected
    assert rig.stats.restarts - before == {"killed": 4, "stopped": 1}


def test_in_a_batch_of_ten_thousand_one_fails_and_the_rest_complete(rig):
    prompts = [[40 + number % 50] for number in range(10_000)]
    prompts[7777] = [13]
    rig.faults.add(Fault("step_error", prompt=[13], once=False))
    outputs = rig.llm.generate(prompts, greedy(2))
    rig.faults.clear()
    assert [place for place, output in enumerate(outputs) if output.error] == [7777]
    assert all(
        tokens_of([output]) == tokens_of([outputs[place % 50]]) for place, output in enumerate(outputs) if place != 7777
    )


def test_the_library_raises_while_no_core_can_start_and_works_again_afterwards(rig, monkeypatch):
    monkeypatch.setattr(launcher, "_RETRY_DELAYS", (0, 0))
    with pytest.raises(EngineUnavailableError, match="found no device"):
        rig.run(Fault("no_device", once=False), Fault("device_error"))
    assert not rig.llm._front.is_healthy
    rig.run()
    assert rig.llm._front.is_healthy


def test_repeated_out_of_memory_shrinks_the_step_until_it_fits(tiny_model, rig):
    with LLM(tiny_model, **TINY | {"max_num_batched_tokens": 32}) as llm:
        rig.faults.add(Fault("out_of_memory", step_tokens=17, once=False))
        outputs = llm.generate(PROMPTS, PARAMS)
        rig.faults.clear()
        assert tokens_of(outputs) == tokens_of(rig.expected)
        assert stats_of(llm).restarts["out_of_memory"] == 2


def test_a_request_whose_drafts_crash_the_core_finishes_without_them_and_so_does_its_repeat(tiny_model, rig):
    prompt, params = [44] * 12, greedy(30, logit_bias={44: 100})
    with LLM(tiny_model, **TINY, speculative_config={"method": "ngram"}) as llm:
        rig.faults.add(Fault("step_error", prompt=prompt, with_drafts=True, once=False))
        outputs = [llm.generate(prompt, params)[0] for _ in range(2)]
        rig.faults.clear()
        assert tokens_of(outputs) == [[[44] * 30]] * 2
        assert +stats_of(llm).restarts == {"step_error": 1}


def test_a_first_start_that_hangs_is_given_up(tiny_model, rig, monkeypatch):
    monkeypatch.setattr(launcher, "_FIRST_START_SECONDS", 1)
    rig.faults.add(Fault("hang_at_start"))
    with pytest.raises(StartupError, match="no progress for 1 s while starting"):
        LLM(tiny_model, **TINY, step_timeout=1)
    rig.faults.clear()
