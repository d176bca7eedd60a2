"""One model over several processes, joined by gloo, against transformers."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from jaxserve import SamplingParams, StructuredOutputsParams
from jaxserve.bench.chaos.faults import Fault
from tests.adapters import save_adapter
from tests.engines import TINY, core_pid, greedy, random_prompts, stats_of, tokens_of, wait_until
from tests.models.tiny_families import CONFIGS, save_family
from tests.mtp import MtpHead
from tests.reference import Reference
from tests.runtime.multihost.groups import group_of

exhaustive = pytest.mark.exhaustive
SMALL = TINY | {"max_num_batched_tokens": 2, "max_num_seqs": 2, "max_model_len": 96}
FEATURES = {
    "num_gpu_blocks_override": 6,
    "swap_space": 0.001,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 1},
    "enable_lora": True,
    "max_loras": 1,
    "max_lora_rank": 4,
}
SCORED = {"logprobs": 2, "prompt_logprobs": 2}
POISON = 7


@pytest.fixture(scope="module")
def group(tiny_model, tiny_reference, tmp_path_factory):
    with group_of(tiny_model, tmp_path_factory.mktemp("group"), **SMALL | FEATURES) as group:
        group.reference = tiny_reference
        yield group
        assert stats_of(group.llm).compiles_while_serving == 0


def restarts_during(group, strike):
    """Strike in the middle of two streams, and check them. Returns the restarts by cause."""
    stats = stats_of(group.llm)
    restarts, tokens, blamed = stats.restarts.copy(), stats.generation_tokens, stats.blamed_requests
    group.faults.add(Fault(action="slow", seconds=0.1, once=False))
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(group.llm.generate, random_prompts(3, 5), greedy(30, **SCORED))
        wait_until(lambda: stats.generation_tokens >= tokens + 4)
        strike()
        group.faults.clear()
        for output in outputs.result():
            assert len(output.outputs[0].token_ids) == 30
            group.reference.assert_greedy(output)
    assert stats.blamed_requests == blamed
    return stats.restarts - restarts


def test_tokens_and_logprobs_are_those_of_transformers(group):
    for output in group.llm.generate(random_prompts(1, 19, 40), greedy(12, **SCORED)):
        group.reference.assert_greedy(output)


def test_hosts_sample_alike_under_a_grammar_and_penalties(group, tiny_llm):
    grammar = StructuredOutputsParams(regex="[a-f]{12}")
    params = SamplingParams(seed=1, n=2, top_p=0.9, frequency_penalty=0.5, logprobs=1, structured_outputs=grammar)
    (output,) = group.llm.generate(random_prompts(4), params)
    assert all(re.fullmatch("[a-f]{12}", choice.text) for choice in output.outputs)
    expected, first = group.reference.logprobs(output.prompt_token_ids)[-1], output.outputs[0].logprobs[0]
    alone = tiny_llm.generate(random_prompts(4), params)[0].outputs[0].logprobs[0]
    assert all(
        expected[token] < entry.logprob == pytest.approx(alone[token].logprob, abs=1e-3)
        for token, entry in first.items()
    )


def test_an_embedding_is_that_of_transformers(group):
    (prompt,) = random_prompts(9)
    expected = group.reference.model.model(torch.tensor([prompt])).last_hidden_state[0, -1].detach()
    (output,) = group.llm.embed([prompt])
    assert output.outputs.embedding == pytest.approx((expected / expected.norm()).tolist(), abs=1e-4)


def test_drafts_are_kept_and_rejected(group):
    stats = stats_of(group.llm)
    drafted, kept = stats.draft_tokens, stats.accepted_tokens
    for output in group.llm.generate(random_prompts(2, 3, 4), greedy(80, logprobs=1)):
        group.reference.assert_greedy(output)
    assert 0 < stats.accepted_tokens - kept < stats.draft_tokens - drafted


def test_each_host_brings_its_own_share_of_a_page_back_from_swap(group):
    first, second = random_prompts(70, 90, seed=1)  # The second takes the whole pool.
    *_, again = (group.llm.generate([prompt], greedy(3, logprobs=2))[0] for prompt in (first, second, first))
    assert again.num_cached_tokens == 64
    group.reference.assert_greedy(again)


def test_adapters_travel_to_the_other_hosts(group, tmp_path):
    requests, references = zip(
        *(save_adapter(group.reference.model, tmp_path / str(n), n) for n in range(2)), strict=True
    )
    outputs = group.llm.generate(random_prompts(5, 6, 7), greedy(**SCORED), lora_request=[*requests, requests[0]])
    for output, reference in zip(outputs, [*references, references[0]], strict=True):
        reference.assert_greedy(output)
    assert len(list(group.agents[0].folder.glob("*/*/adapter_model.safetensors"))) == 2


def test_an_error_in_the_scheduler_resets_every_host_in_place(group):
    follower = group.agents[0].follower

    def strike():
        fault = group.faults.add(Fault("scheduler_error"))
        wait_until(lambda: not fault.exists())

    assert restarts_during(group, strike) == {"scheduler_error": 1}
    assert follower.is_running()


def test_streams_carry_on_when_a_follower_is_killed(group):
    assert restarts_during(group, lambda: group.agents[0].follower.kill()) == {"host_lost": 1}


@exhaustive
def test_streams_carry_on_when_a_whole_host_freezes(group):
    (agent,), stats = group.agents, stats_of(group.llm)

    def freeze():
        before = stats.restarts.total()
        agent.follower.suspend()
        agent.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: stats.restarts.total() > before)
        agent.process.send_signal(signal.SIGCONT)

    assert restarts_during(group, freeze) == {"host_lost": 1}


@exhaustive
def test_streams_carry_on_when_a_follower_is_stopped(group):
    assert restarts_during(group, lambda: group.agents[0].follower.suspend()) == {"host_lost": 1}


@exhaustive
def test_streams_carry_on_when_a_host_reboots(group):
    assert restarts_during(group, lambda: (group.agents[0].close(), group.agents[0].start())) == {"host_lost": 1}


@exhaustive
def test_streams_carry_on_when_the_first_hosts_core_is_killed(group):
    assert restarts_during(group, lambda: os.kill(core_pid(group.llm), signal.SIGKILL)) == {"killed": 1}


@exhaustive
@pytest.mark.parametrize(
    ("fault", "cause"), [("hang", "hang"), ("out_of_memory", "out_of_memory"), ("other_tokens", "host_lost")]
)
def test_a_fault_in_a_followers_step_is_known_by_its_cause(group, fault, cause):
    before = stats_of(group.llm).restarts.copy()
    (group.agents[0].folder / fault).write_text(str(POISON))
    group.reference.assert_greedy(group.llm.generate([[POISON]], greedy(**SCORED))[0])
    assert stats_of(group.llm).restarts - before == {cause: 1}


@exhaustive
def test_a_request_that_crashes_only_a_follower_is_still_found(group):
    (trigger := group.agents[0].folder / "segfault").write_text("299")
    innocent, poison = group.llm.generate([[60, 61], [299]], greedy(**SCORED))
    trigger.unlink()
    group.reference.assert_greedy(innocent)
    assert "On host 1" in str(poison.error)


@exhaustive
def test_recurrent_state_its_snapshots_and_an_mtp_head_work_on_two_devices_a_host(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    reference = Reference(save_family(CONFIGS["qwen3-next"](**layers), tmp_path / "model"))
    MtpHead(reference.model).save_into(tmp_path / "model")
    options = {"tensor_parallel_size": 4, "enable_expert_parallel": True, "skip_tokenizer_init": True}
    options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    with group_of(tmp_path / "model", tmp_path, **SMALL | options) as group:
        outputs = [group.llm.generate([[50, 51, 52] * 13], greedy(20, logprobs=2))[0] for _ in range(2)]
        assert outputs[1].num_cached_tokens == 32
        assert stats_of(group.llm).draft_tokens
    for output in outputs:
        reference.assert_greedy(output)


@exhaustive
def test_the_loss_of_one_of_three_hosts_is_not_taken_for_the_errors_that_follow(tiny_model, tiny_reference, tmp_path):
    with group_of(tiny_model, tmp_path, nnodes=3, **SMALL | {"num_gpu_blocks_override": None}) as group:
        group.reference = tiny_reference
        assert restarts_during(group, lambda: group.agents[1].follower.kill()) == {"host_lost": 1}


@exhaustive
def test_made_up_weights_and_a_draft_model_are_the_same_after_a_restart(tiny_model, tmp_path):
    drafting = {"model": tiny_model, "num_speculative_tokens": 1, "quantization": "int8"}
    options = {"load_format": "dummy", "quantization": "int8", "speculative_config": drafting}
    with group_of(tiny_model, tmp_path, **SMALL | options) as group:
        before = tokens_of(group.llm.generate([[50]], greedy()))
        group.agents[0].follower.kill()
        assert tokens_of(group.llm.generate([[50]], greedy())) == before
        assert stats_of(group.llm).accepted_tokens


@exhaustive
def test_every_host_reloads_and_comes_back_with_the_new_weights(tiny_model, tmp_path):
    reference = Reference(tiny_model)
    reference.model.model.layers[0].mlp.up_proj.weight.data *= -1
    reference.model.save_pretrained(tmp_path / "trained")
    with group_of(tiny_model, tmp_path, **SMALL) as group:
        group.reference = reference
        group.llm._front.reload(str(tmp_path / "trained"))
        assert restarts_during(group, lambda: group.agents[0].follower.kill()) == {"host_lost": 1}
