"""Pages that outlive a real core, and that pass from one replica to another."""

import pytest

from jaxserve import LLM, EngineArgs, SamplingParams, StartupError, StructuredOutputsParams
from jaxserve.bench.chaos.faults import Fault, FaultFolder
from tests.engines import TINY, greedy, random_prompts, stats_of, wait_until

ROLES = {"data_parallel_size": 2, "replica_roles": "prefill,decode", "standby_core": True}
PAGE = 16


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return FaultFolder(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def split(tiny_model, faults, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in faults.environment.items():
            patch.setenv(name, value)
        with LLM(tiny_model, **TINY | ROLES, step_timeout=600, incident_dir=tmp_path_factory.mktemp("log")) as llm:
            yield llm
            assert stats_of(llm).compiles_while_serving == 0


@pytest.fixture
def llm(split):
    wait_until(lambda: all(each.is_open for each in split._front.replicas.supervisors))
    return split


def requests_by_replica(llm):
    return [replica.requests for replica in stats_of(llm).replicas]


def test_a_prompt_is_computed_once_on_the_prefill_replica_and_decoded_on_the_other(llm, tiny_reference):
    stats, long, short = stats_of(llm), *random_prompts(150, 20, seed=1)
    outputs = llm.generate([long, short], greedy(20, logprobs=1, prompt_logprobs=0))
    for output in outputs:
        tiny_reference.assert_greedy(output)
    assert (requests_by_replica(llm), stats.handed_over_requests, stats.replayed_tokens) == ([1, 2], 1, 0)
    assert stats.computed_tokens.total() == (150 + 150 % PAGE + 19) + (20 + 19)
    assert llm._front.replicas.page_store_bytes > 0


def test_choices_and_a_grammar_pass_through_a_hand_over(llm, tiny_llm):
    wanted = StructuredOutputsParams(regex="[a-f]{9}")
    prompt, params = random_prompts(100, seed=2), SamplingParams(n=3, seed=1, structured_outputs=wanted)
    ours, theirs = ([choice.text for choice in each.generate(prompt, params)[0].outputs] for each in (llm, tiny_llm))
    assert ours == theirs and len(set(ours)) == 3


@pytest.mark.parametrize(("replica", "after_tokens"), [(0, 0), (1, 40)], ids=["prefill", "decode"])
def test_if_either_replica_dies_the_other_finishes_from_the_store(llm, faults, tiny_reference, replica, after_tokens):
    [prompt] = random_prompts(200, seed=3 + replica)
    stats = stats_of(llm)
    before = stats.recomputed_tokens, stats.computed_tokens.total(), stats.replicas[replica].restarts
    faults.add(Fault("kill", prompt=prompt, after_tokens=after_tokens, after_prompt_tokens=160))
    [output] = llm.generate([prompt], greedy(60, logprobs=1))
    tiny_reference.assert_greedy(output)
    assert stats.replicas[replica].restarts == before[2] + 1
    assert stats.computed_tokens.total() - before[1] <= 200 + 59 + 3 * PAGE
    assert 0 < stats.recomputed_tokens - before[0] <= (2 * PAGE if replica else 200 - 160 + 3 * PAGE)


@pytest.mark.parametrize("action", ["kill_in_a_copy", "flipped_byte", "full_store"])
def test_a_fault_against_the_store_costs_only_time(llm, faults, tiny_reference, action):
    [prompt] = random_prompts(100, seed=len(action))
    stats = stats_of(llm)
    restarts, computed = stats.restarts.total(), stats.computed_tokens.total()
    faults.add(Fault(action, prompt=prompt, after_tokens=30))
    [output] = llm.generate([prompt], greedy(90, logprobs=1))
    tiny_reference.assert_greedy(output)
    assert stats.restarts.total() == restarts + 1
    if action != "kill_in_a_copy":
        assert stats.computed_tokens.total() - computed >= 100 + 89 + 2 * PAGE


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"replica_roles": "prefill,decoder"}, "must list prefill and decode"),
        ({"replica_roles": "prefill,prefill"}, "must list prefill and decode"),
        ({"replica_roles": "prefill, decode, decode"}, "names 3 replicas, and data_parallel_size is 2"),
        ({"replica_roles": "prefill,decode", "swap_space": 0}, "through the page store"),
    ],
)
def test_roles_that_cannot_work_are_refused(options, problem):
    with pytest.raises(StartupError, match=problem):
        EngineArgs("model", data_parallel_size=2, **options)
