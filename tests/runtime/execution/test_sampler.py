from functools import partial
from typing import get_args

import jax
import numpy as np
import pytest
import torch
from scipy import special, stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from jaxserve.cpu_kernels.library import open_library
from jaxserve.cpu_kernels.sampler import NativeSampler
from jaxserve.cpu_kernels.targets import runnable_targets
from jaxserve.protocol.messages import Grammar, Sampling, pack_bias
from jaxserve.runtime.execution import sampler
from jaxserve.runtime.scheduling.plan import SlotLoad
from jaxserve.sampling_params import KNOBS, LogprobsMode

VOCAB, DRAWS = 300, 20_000
FEW = range(600)
LOGITS = np.random.default_rng(0).normal(0, 2, VOCAB).astype(np.float32)
OPTIMISED = {"xla_backend_optimization_level": 3}  # These tests run for longer than they compile.
KERNEL = NativeSampler(library=open_library(runnable_targets()[0]))
run = jax.jit(
    partial(sampler.sample, max_alternatives=5, kernel=KERNEL), static_argnames="variant", compiler_options=OPTIMISED
)


def draw(
    logits=LOGITS, *, keys=range(DRAWS), positions=3, prompt=(0,), output=(), alternatives=-1, only=None, **options
):
    """With `only`, the even rows are masked to those tokens."""
    knobs = {"temperature": 0} | {name: options.pop(name) for name in KNOBS if name in options}
    load = SlotLoad(
        slot=0,
        cached_pages=[],
        snapshot=None,
        sampling=Sampling(max_tokens=9, knobs=knobs, logit_bias=pack_bias(options.pop("logit_bias", {})), **options),
        noise_key=0,
        prompt_length=len(prompt),
        tokens=[*prompt, *output],
    )
    rows = np.array([sampler.slot_options(load)] * len(keys), sampler.ROW)
    rows["key_low"], rows["position"], rows["alternatives"] = keys, positions, alternatives
    rows["is_masked"][::2] = only is not None
    mask = np.packbits(np.isin(np.arange(320), only or []), bitorder="little").view(np.int32)
    logits, masks = np.broadcast_to(logits, (len(rows), VOCAB)), np.tile(mask, (len(rows), 1))
    history, bias = sampler.slot_adjustments(load, VOCAB)
    packed, state = (
        rows.view(np.int32).reshape(len(rows), -1),
        sampler.Adjustments(history=history[None], bias=bias[None]),
    )
    on_cpu, on_gpu = (
        jax.tree.map(np.asarray, run(logits, packed, state, masks, variant=variant)[0])
        for variant in ("native", sampler.cheapest_variant(rows))
    )
    np.testing.assert_array_equal(on_cpu.tokens, on_gpu.tokens)  # So each test here holds for both.
    if alternatives >= 0:
        asked = np.s_[:, : 1 + alternatives]
        np.testing.assert_array_equal(on_cpu.ranking[asked], on_gpu.ranking[asked])
        np.testing.assert_allclose(on_cpu.logprobs[asked], on_gpu.logprobs[asked], atol=2e-6)
    return on_cpu


def exact(logits=LOGITS, temperature=1.0, min_p=0.0, top_k=VOCAB, top_p=1.0):
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in (
        TemperatureLogitsWarper(temperature),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(-1).numpy()


def assert_follows(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=VOCAB), probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, expected = ([*values[common], *[values[rare].sum()] * int(rare.any())] for values in (counts, expected))
    assert stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 8.0},
        {"temperature": 1.0, "top_k": 7},
        {"temperature": 1.3, "top_p": 0.6},
        {"temperature": 3.0, "top_p": 0.1},
        {"temperature": 1.0, "min_p": 0.05},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.02},
    ],
    ids=str,
)
def test_frequencies_match_the_exact_distribution(options):
    assert_follows(draw(**options).tokens, exact(**options))


def test_one_keys_draws_are_independent_from_position_to_position():
    tokens = draw(keys=[7] * DRAWS, positions=np.arange(DRAWS), temperature=1.0, top_k=4).tokens
    assert_follows(tokens, exact(top_k=4))
    assert stats.chi2_contingency(stats.contingency.crosstab(tokens[:-1], tokens[1:]).count).pvalue > 1e-3


def test_the_frequency_check_notices_a_slightly_wrong_temperature():
    with pytest.raises(AssertionError):
        assert_follows(draw(temperature=1.05).tokens, exact())


def test_a_draw_does_not_depend_on_its_row_or_its_neighbours():
    keys = np.arange(DRAWS)
    np.testing.assert_array_equal(
        draw(keys=keys, temperature=1.0).tokens, draw(keys=keys[::-1], temperature=1.0).tokens[::-1]
    )


def test_penalties_bias_and_min_tokens_shift_the_distribution_as_specified():
    a, b, c, d = (int(token) for token in np.argsort(-LOGITS)[:4])
    negative = int(np.abs(LOGITS + 0.1).argmin())
    expected = LOGITS.astype(np.float64)
    expected[a] = expected[a] / 1.2  # In the prompt alone.
    expected[b] = expected[b] / 1.2 - 0.3 - 2 * 0.2
    expected[negative] = expected[negative] * 1.2 - 0.3 - 0.2
    expected[c], expected[d] = expected[c] + 1, -np.inf
    options = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2, "logit_bias": {c: 1}}
    stops = {"min_tokens": 4, "stop_ids": frozenset([d]), "positions": 4}
    assert_follows(
        draw(prompt=[a], output=[b, negative, b], temperature=1.0, **options, **stops).tokens, exact(expected)
    )


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0.0}, {"top_k": 1}, {"min_p": 1.0}, {"temperature": 0}],
    ids=str,
)
def test_the_best_token_survives_any_filter(options):
    assert set(draw(**{"temperature": 1.0} | options).tokens) == {LOGITS.argmax()}


@pytest.mark.parametrize(
    "options", [{"temperature": 1e300}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}], ids=str
)
def test_extreme_options_still_give_real_tokens(options):
    tokens = draw(prompt=range(VOCAB), **{"temperature": 1.0, "top_k": 9, "top_p": 0.9} | options).tokens
    assert set(tokens) <= set(np.argsort(-LOGITS)[:9]) | set(np.flatnonzero(LOGITS > 1))


def test_tokens_that_tie_at_the_top_k_edge_all_stay_in():
    assert set(draw(np.where(np.arange(VOCAB) < 5, 0, -1).astype(np.float32), temperature=1.0, top_k=3).tokens) == set(
        range(5)
    )


def test_a_mask_comes_before_the_filters_and_binds_only_its_own_row():
    only, options = [0, 31, 32, 63, 100, 255, 299], {"temperature": 4.0, "top_k": 50, "top_p": 0.9}
    tokens = draw(keys=FEW, alternatives=0, only=only, **options).tokens
    assert_follows(tokens[::2], exact(np.where(np.isin(np.arange(VOCAB), only), LOGITS, -np.inf), **options))
    np.testing.assert_array_equal(tokens[1::2], draw(keys=FEW, alternatives=0, **options).tokens[1::2])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e300}, {"min_p": 1.0, "top_k": 1}], ids=str)
def test_no_option_lifts_a_token_over_a_mask(options):
    tokens = draw(keys=FEW, only=[95], logit_bias={95: -100, 4: 100}, **{"temperature": 1.0} | options).tokens
    assert set(tokens[::2]) == {95}


def test_logprobs_are_taken_after_a_grammar_and_before_temperature_and_bias():
    sampled = draw(
        keys=FEW, alternatives=5, temperature=0.3, logit_bias={4: 100}, only=[4, 5], grammar=Grammar(lark="")
    )
    expected, order = special.log_softmax(LOGITS), np.argsort(-LOGITS).tolist()
    assert sampled.ranking[1].tolist() == [order.index(4) + 1, *order[:5]]  # Every other row has no mask.
    np.testing.assert_allclose(sampled.logprobs[1], expected[[4, *order[:5]]], atol=1e-5)
    allowed = special.log_softmax(LOGITS[[4, 5]])
    np.testing.assert_allclose(sampled.logprobs[0], [allowed[0], *sorted(allowed)[::-1], *[-np.inf] * 3], atol=1e-5)


@pytest.mark.parametrize("mode", get_args(LogprobsMode))
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.5}, {"temperature": 2, "top_k": 3}], ids=str)
def test_each_mode_reports_its_own_stage_of_the_logits(mode, options):
    only = [4, 5, 6, 7]
    sampled = draw(keys=FEW, alternatives=5, logit_bias={4: 3}, only=only, logprobs_mode=mode, **options)
    values = LOGITS.astype(np.float64)
    if mode.startswith("processed"):
        values[4] += 3
        values = np.where(np.isin(np.arange(VOCAB), only), values, -np.inf) / (options["temperature"] or 1)
        values[np.argsort(-values)[options.get("top_k", VOCAB) :]] = -np.inf
    expected = values if mode.endswith("logits") else special.log_softmax(values)
    best = np.sort(expected)[::-1][:5]
    np.testing.assert_allclose(sampled.logprobs[0], [expected[sampled.tokens[0]], *best], atol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_is_marked_and_harms_no_other(bad):
    logits, options = np.tile(LOGITS, (DRAWS, 1)), {"temperature": 1.0, "top_k": 9, "top_p": 0.9}
    logits[3, 17] = bad
    expected = draw(**options).tokens.copy()
    expected[3] = -1
    np.testing.assert_array_equal(draw(logits, **options).tokens, expected)
