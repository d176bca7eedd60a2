"""Wrong drafts change no output, so these tests look at the drafts themselves."""

import dataclasses
from itertools import accumulate

import pytest
from msgspec.structs import replace

from jaxserve import LLM, EngineArgs, SamplingParams, StartupError, StructuredOutputsParams
from jaxserve.config.speculation import METHODS, Method
from jaxserve.runtime.drafting.draft_model import DraftModel
from jaxserve.runtime.drafting.drafts import Drafter, Speculation
from jaxserve.runtime.drafting.proposer import Proposer, TargetRunner
from jaxserve.runtime.drafting.speculator import Speculator
from jaxserve.runtime.scheduling.plan import ON_DEVICE
from jaxserve.runtime.startup.kernel_choice import KernelChooser
from jaxserve.runtime.structured.matching import Matcher
from tests.engines import TINY, greedy, random_prompts, stats_of, tokens_of
from tests.models.tiny_families import CONFIGS, save_family
from tests.mtp import MtpHead
from tests.reference import Reference

OPTIONS = TINY | {"skip_tokenizer_init": True, "max_model_len": 256}
SHALLOW = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def judged(quick_cores, monkeypatch):
    """Each sequence's text and the drafts that it was given, which go on however often they are wrong."""
    seen, judge = [], Speculator.judge

    def recording(self, chunk, result):
        seen.append((chunk.sequence.tokens[:], result.drafts[chunk.sequence.slot]))
        return judge(self, chunk, result)

    monkeypatch.setattr(Speculator, "judge", recording)
    monkeypatch.setattr(Drafter, "_worthwhile", lambda self, most, least_chance: min(most, self._most_drafts))
    monkeypatch.setattr(Speculation, "least_chance", lambda *_: 0)
    return seen


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("qwen3-next", 1),
        pytest.param("deepseek-v3", 1, marks=exhaustive),
        pytest.param("qwen3.5", 2, marks=exhaustive),
        pytest.param("qwen3.5-moe", 4, marks=exhaustive),
        pytest.param("deepseek-v3", 2, marks=exhaustive),
        pytest.param("glm4.5", 2, marks=exhaustive),
    ],
)
def test_mtp_drafts_are_transformers_while_a_long_prompt_is_prefilled_in_chunks(family, devices, judged, tmp_path):
    model = save_family(CONFIGS[family](), tmp_path)
    (head := MtpHead(model)).save_into(tmp_path)
    method = {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}
    with LLM(tmp_path, **OPTIONS, speculative_config=method, tensor_parallel_size=devices) as llm:
        prompts = random_prompts(1, 100)
        outputs = llm.generate(prompts, [greedy(20, logprobs=1), greedy(5, logprobs=1)])
        first_of_the_long = next(place for place, (text, _) in enumerate(judged) if len(text) > 100)
        outputs += llm.generate([[*prompts[1][:70], 5]], greedy(5, logprobs=1))
        outputs += llm.generate([prompts[1]], greedy(5, logprobs=1))
        assert stats_of(llm).prefix_cache_hits and not stats_of(llm).restarts.total()
    assert first_of_the_long > 3
    for output in outputs:
        Reference(model).assert_greedy(output)
    for text, drafts in judged:
        assert drafts == head.drafts(text, len(drafts))


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("llama", "qwen3.5"),
        pytest.param("qwen3.5", "gemma2", marks=exhaustive),
        pytest.param("mistral", "mistral", marks=exhaustive),
        pytest.param("gemma2", "gpt2", marks=exhaustive),
    ],
)
def test_a_draft_models_guesses_are_its_own_greedy_tokens_through_preemption_and_swap(target, draft, judged, tmp_path):
    models = [save_family(CONFIGS[name](), tmp_path / role) for name, role in ((target, "target"), (draft, "draft"))]
    method = {"model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    prompts = random_prompts(6, 5, 7, 40)  # Only short ones outgrow the pool when a window gives pages back.
    small = {"num_gpu_blocks_override": 10 if target == "gemma2" else 5, "max_model_len": 72, "swap_space": 0.001}
    with LLM(tmp_path / "target", **OPTIONS | small, speculative_config=method) as llm:
        outputs = llm.generate([*prompts, prompts[-1]], greedy(26, logprobs=1))
        assert stats_of(llm).preemptions and not stats_of(llm).restarts.total()
    for output in outputs:
        Reference(models[0]).assert_greedy(output)
    assert len(judged) > 20
    for text, drafts in judged:
        assert drafts == Reference(models[1]).logprobs(text + drafts)[len(text) - 1 : -1].argmax(-1).tolist()


def test_a_model_that_drafts_for_itself_is_always_right_even_at_temperature_one(tiny_model, tiny_llm, quick_cores):
    params = SamplingParams(temperature=1, top_k=50, seed=3, max_tokens=40, n=2, ignore_eos=True)
    with LLM(tiny_model, **TINY, speculative_config={"model": tiny_model}) as llm:
        [output] = llm.generate(random_prompts(20), params)
        assert stats_of(llm).accepted_tokens == stats_of(llm).draft_tokens > 40
    assert output.outputs == tiny_llm.generate(random_prompts(20), params)[0].outputs


def constrained(**constraint):
    return {"structured_outputs": StructuredOutputsParams(**constraint)}


FEW = {"logit_bias": dict.fromkeys(range(50, 54), 6.0)}
FLAGS = {"type": "array", "items": {"type": "boolean"}, "minItems": 6}
DEMANDING = [
    SamplingParams(temperature=0.7, seed=seed, max_tokens=40, **options)
    for seed, options in enumerate(
        [
            FEW | {"frequency_penalty": 0.3},
            FEW | {"presence_penalty": 2.0, "repetition_penalty": 1.1},
            {"min_tokens": 11, "stop_token_ids": [50], "logit_bias": {50: 100.0}},
            constrained(regex="[a-z ]{20,30}[0-9]{2}"),
            constrained(regex="[a-z]+") | {"min_tokens": 9, "frequency_penalty": 1.0},
            constrained(grammar='start: text "!"\ntext[stop="."]: /[a-z ]{9,}/'),
            constrained(json=FLAGS),
        ]
    )
]


@pytest.mark.parametrize(
    ("method", "sampler"),
    [
        ("draft_model", "native"),
        ("ngram", "xla"),
        pytest.param("draft_model", "xla", marks=exhaustive),
        pytest.param("ngram", "native", marks=exhaustive),
    ],
)
def test_penalties_and_grammars_see_the_drafts_before_each_row_and_forget_those_rejected(
    method, sampler, tiny_model, tiny_llm, judged, monkeypatch
):
    if sampler == "xla":
        backend = KernelChooser.backend
        monkeypatch.setattr(KernelChooser, "backend", lambda *args: dataclasses.replace(backend(*args), sampler=None))
    keys = {"model": tiny_model} if method == "draft_model" else {"prompt_lookup_min": 1}
    prompt = list(range(300))  # A lookup has a guess after any token.
    expected = [output.outputs for output in tiny_llm.generate([prompt] * len(DEMANDING), DEMANDING)]
    with LLM(tiny_model, **TINY, speculative_config={"method": method, "num_speculative_tokens": 3} | keys) as llm:
        stats = stats_of(llm)
        for params, outputs in zip(DEMANDING, expected, strict=True):
            rejected = stats.draft_tokens - stats.accepted_tokens
            assert llm.generate(prompt, params)[0].outputs == outputs
            assert stats.draft_tokens - stats.accepted_tokens > rejected
        for first in range(
            len(DEMANDING) - 1
        ):  # In pairs, each step is planned before the last one's drafts are judged.
            together = llm.generate([prompt] * 2, DEMANDING[first : first + 2])
            assert [output.outputs for output in together] == expected[first : first + 2]
        assert stats.accepted_tokens > 30 and not stats.restarts.total()


def test_a_draft_that_has_no_mask_after_it_is_not_kept_even_if_it_is_right(tiny_model, tiny_llm, judged, monkeypatch):
    fill = Matcher._fill_after_drafts
    monkeypatch.setattr(Matcher, "_fill_after_drafts", lambda self, bits, drafts: fill(self, bits, drafts[:1]))
    params = SamplingParams(seed=1, n=2, max_tokens=30, frequency_penalty=0.1, **constrained(regex="(?s:.){200}"))
    with LLM(tiny_model, **TINY, speculative_config={"model": tiny_model, "num_speculative_tokens": 3}) as llm:
        assert llm.generate("the", params)[0].outputs == tiny_llm.generate("the", params)[0].outputs
        assert 5 < stats_of(llm).accepted_tokens <= stats_of(llm).drafts


def test_a_draft_model_that_rested_in_a_large_batch_is_right_again_once_it_shrinks(
    tiny_model, tiny_llm, quick_cores, monkeypatch
):
    plans, forward = [], DraftModel.forward
    monkeypatch.setattr(DraftModel, "forward", lambda self, plan: plans.append(plan) or forward(self, plan))
    prompts = random_prompts(*[3] * 8)
    params = [*[greedy(20)] * 7, greedy(100)]
    with LLM(tiny_model, **TINY, speculative_config={"model": tiny_model}) as llm:
        outputs = llm.generate(prompts, params)
        assert stats_of(llm).accepted_tokens == stats_of(llm).draft_tokens > 40
    assert any(plan.catch_ups for plan in plans)
    assert tokens_of(outputs) == tokens_of(tiny_llm.generate(prompts, params))


FAVOURITE = 50


class AlwaysTheFavourite(Proposer):
    """Has a drafting model loaded and compiled, as a real one would, and never asks it."""

    @staticmethod
    def draft_blueprint(target, files):
        return target

    def forward(self, plan):
        token_ids = plan.token_ids[:]
        for slot, end in zip(plan.slots, accumulate(plan.token_counts), strict=True):
            count = plan.draft_counts.get(slot, 0)
            token_ids[end - count : end] = [FAVOURITE] * count
        return TargetRunner.forward(self, replace(plan, token_ids=token_ids))


class OnlyEverTwo(Drafter):
    def guess(self, tokens, *, pending, most, least_chance):
        return [ON_DEVICE] * min(most, 2)


def test_a_new_method_is_its_two_halves_and_one_line(tiny_model, tiny_llm, judged, monkeypatch):
    toy = Method(drafts=3, drafter=f"{__name__}:OnlyEverTwo", proposer=f"{__name__}:AlwaysTheFavourite")
    monkeypatch.setitem(METHODS, "toy", toy)
    params = SamplingParams(temperature=1, seed=1, max_tokens=60, ignore_eos=True, logit_bias={FAVOURITE: 6.0})
    with LLM(tiny_model, **TINY, speculative_config={"method": "toy"}) as llm:
        [output] = llm.generate(random_prompts(20), params)
        assert 0 < stats_of(llm).accepted_tokens < stats_of(llm).draft_tokens
        assert not stats_of(llm).restarts.total()
    assert output.outputs == tiny_llm.generate(random_prompts(20), params)[0].outputs
    assert {tuple(drafts) for _, drafts in judged} - {(FAVOURITE,)} == {(FAVOURITE, FAVOURITE)}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"method": "medusa", "model": "a/b"}, "Supported: ngram, draft_model, mtp"),
        ({"method": "draft_model"}, "no model"),
        ({"method": "mtp", "prompt_lookup_max": 3}, "mtp takes num_speculative_tokens"),
        ({"method": ["mtp"]}, "Supported"),
        ({"model": 3}, "must be text"),
        ({"method": "mtp", "num_speculative_tokens": 0}, "from 1 to 64"),
    ],
)
def test_a_faulty_speculative_config_is_refused(given, problem):
    with pytest.raises(StartupError, match=problem):
        EngineArgs("model", speculative_config=given)


def test_a_draft_that_the_model_cannot_use_is_refused(tiny_model, tmp_path, quick_cores):
    save_family(CONFIGS["qwen3.5"](**SHALLOW, vocab_size=200), tmp_path)
    for model, method, problem in [
        (tiny_model, {"method": "mtp"}, "LlamaForCausalLM has none"),
        (tiny_model, {"model": str(tmp_path)}, "share a tokenizer"),
        (tmp_path, {"method": "mtp"}, "no mtp tensors"),
    ]:
        with pytest.raises(StartupError, match=problem):
            LLM(model, **OPTIONS, speculative_config=method)
