"""A seeded mix of every feature in one crowded engine, against each request run alone and plainly."""

import random
from shutil import copytree, ignore_patterns

import pytest

from jaxserve import LLM, SamplingParams, StructuredOutputsParams
from jaxserve.bench.faults import Fault, FaultFolder
from tests.adapters import save_adapter
from tests.engines import TINY, stats_of
from tests.models.tiny_families import CONFIGS, save_family

CONTEXT = 96
MODELS = {
    "windowed": lambda: CONFIGS["gemma2"](),
    "hybrid": lambda: CONFIGS["qwen3.5"](num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
}
PAGES = {"windowed": 11, "hybrid": 7}
OPTIONS = TINY | {
    "max_model_len": CONTEXT,
    "max_num_batched_tokens": 4,
    "max_num_seqs": 4,
    "enable_lora": True,
    "max_loras": 1,
    "max_lora_rank": 4,
}
FEATURES = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1},
    "swap_space": 0.001,
}


def draw_request(rng, stems, adapters):
    prompt = rng.choice(stems)[: rng.choice([3, 20, 40, CONTEXT - 3])] + rng.choices(range(40, 44), k=rng.randrange(3))
    options = {
        "n": 2,
        "logprobs": 1,
        "prompt_logprobs": 1,
        "temperature": 1.0,
        "top_k": 3,
        "frequency_penalty": 0.5,
        "stop": ["FG", "HHH", "IJ"],
        "structured_outputs": StructuredOutputsParams(regex="[a-f]{5,30}"),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.25}
    usual = {"temperature": 0, "seed": rng.getrandbits(32), "max_tokens": rng.choice([1, 30, 60])}
    return prompt, SamplingParams(**usual | chosen), rng.choice([None, None, None, adapters[0], *adapters])


@pytest.mark.parametrize("kind", ["hybrid", pytest.param("windowed", marks=pytest.mark.exhaustive)])
def test_each_request_gets_what_it_would_get_alone(kind, tiny_model, tmp_path, monkeypatch):
    folder = copytree(tiny_model, tmp_path / "model", ignore=ignore_patterns("*.safetensors"))
    base, rng = save_family(MODELS[kind](), folder), random.Random(0)
    for rare in slice(40), slice(46, None):  # With few likely tokens, text repeats itself and so gets drafts.
        base.lm_head.weight.data[rare] *= 0.1
    base.save_pretrained(folder)
    adapters = [save_adapter(base, tmp_path / str(seed), seed)[0] for seed in range(2)]
    stems = [rng.choices(range(40, 44), k=CONTEXT) for _ in range(3)]
    prompts, params, chosen = zip(*(draw_request(rng, stems, adapters) for _ in range(60)), strict=True)

    options = OPTIONS | {"num_gpu_blocks_override": PAGES[kind]}
    with LLM(folder, **options, enable_prefix_caching=False) as llm:
        alone = [
            llm.generate([prompt], each, lora_request=adapter, use_tqdm=False)[0]
            for prompt, each, adapter in zip(prompts, params, chosen, strict=True)
        ]
    (tmp_path / "faults").mkdir()
    faults = FaultFolder(tmp_path / "faults")
    faults.add(Fault(action="segfault", after_tokens=25))
    for name, value in faults.environment.items():
        monkeypatch.setenv(name, value)
    with LLM(folder, **options, **FEATURES) as llm:
        stats = stats_of(llm)
        together = llm.generate(prompts, params, lora_request=chosen, priority=[rng.randrange(2) for _ in prompts])

    assert (+stats.restarts, stats.compiles_while_serving) == ({"crash": 1}, 0)
    assert stats.preemptions and stats.prefix_cache_hits and 0 < stats.accepted_tokens < stats.draft_tokens
    for got, expected in zip(together, alone, strict=True):
        assert got.error is None
        for ours, theirs in zip(got.outputs, expected.outputs, strict=True):
            assert (ours.token_ids, ours.text, ours.finish_reason) == (
                theirs.token_ids,
                theirs.text,
                theirs.finish_reason,
            )
            assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)
        assert [list(entry or ()) for entry in got.prompt_logprobs or ()] == [
            list(entry or ()) for entry in expected.prompt_logprobs or ()
        ]
