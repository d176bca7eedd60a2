"""The engine's metrics count what happened, under the names and labels that vLLM's dashboards ask for."""

import pytest
from prometheus_client import generate_latest

from jaxserve.api.metrics import build_registry
from jaxserve.bench.server_process import Metrics
from jaxserve.engine.stats import ReplicaStats, Stats
from jaxserve.protocol.messages import StepFinished, StepStarted
from tests.engines import greedy, random_prompts


def metrics_of(llm):
    return Metrics(generate_latest(build_registry(llm._front, "tiny")).decode())


def growth_during(llm, prompts, params):
    before = metrics_of(llm)
    for prompt in prompts:
        llm.generate([{"prompt_token_ids": prompt}], params)
    after = metrics_of(llm)
    return lambda name: after[f"vllm:{name}"] - before[f"vllm:{name}"]


def test_lengths_are_counted_for_each_request_and_outputs_for_each_choice(tiny_llm):
    growth = growth_during(tiny_llm, 2 * random_prompts(40, seed=71), greedy(5, n=3, temperature=1))
    expected = {
        "request_prompt_tokens_sum": 80,
        "request_prompt_tokens_count": 2,
        "request_prefill_kv_computed_tokens_sum": 48,
        "prompt_tokens_cached_total": 32,
        "prompt_tokens_cached_by_source_total": 32,
        "prompt_tokens_by_source_total": 80,
        "request_generation_tokens_sum": 30,
        "request_generation_tokens_count": 6,
        "request_max_num_generation_tokens_sum": 10,
        "request_params_n_sum": 6,
        "request_params_max_tokens_sum": 10,
        "request_time_per_output_token_seconds_count": 6,
    }
    assert {name: growth(name) for name in expected} == expected


def test_a_requests_phases_add_up_and_a_prompt_of_one_step_has_a_prefill(tiny_llm):
    growth = growth_during(tiny_llm, random_prompts(7, seed=72), greedy(5))
    queue, prefill, decode = (growth(f"request_{name}_time_seconds_sum") for name in ("queue", "prefill", "decode"))
    assert min(queue, prefill, decode) > 0
    assert queue + prefill == pytest.approx(growth("time_to_first_token_seconds_sum"))
    assert queue + growth("request_inference_time_seconds_sum") == pytest.approx(
        growth("e2e_request_latency_seconds_sum")
    )
    assert decode == pytest.approx(growth("inter_token_latency_seconds_sum"))
    assert decode == pytest.approx(4 * growth("request_time_per_output_token_seconds_sum"))
    assert (growth("iteration_tokens_total_sum"), growth("iteration_tokens_total_count")) == (7 + 4, 5)


def test_buckets_have_the_bounds_that_vllms_dashboards_name(tiny_llm):
    metrics = metrics_of(tiny_llm)
    assert metrics.by("vllm:time_to_first_token_seconds_bucket", "le").keys() >= {"0.1", "0.75", "1.0", "2.5", "10.0"}
    assert metrics.by("vllm:request_time_per_output_token_seconds_bucket", "le").keys() >= {"0.025", "0.15", "0.3"}
    assert list(metrics.by("vllm:request_prompt_tokens_bucket", "le"))[-3:] == ["200.0", "500.0", "+Inf"]
    assert metrics.labels("vllm:num_requests_running") == {"model_name": "tiny", "engine": "0"}


def test_drafts_that_were_kept_are_counted_by_position():
    stats, started = Stats([ReplicaStats()]), StepStarted(ids=[], num_tokens=9, bucket=16, work=1)
    stats.count_step(stats.replicas[0], started, StepFinished(ids=[], tokens=[], drafts=[(3, 2), (2, 1), (1, 0)]))
    assert dict(stats.accepted_by_position) == {0: 2, 1: 1, 2: 0}
