"""A seeded mix of every feature in one crowded engine, against each request run alone and plainly.

Tokens and logprobs must be equal to the bit, so the cores are processes that compile as users' do, with every bucket.
"""

import asyncio
import os
import random
import signal
from itertools import chain
from shutil import copytree, ignore_patterns

import pytest

from jaxserve import LLM, AsyncLLMEngine, EngineArgs, SamplingParams, StructuredOutputsParams
from tests.adapters import save_adapter
from tests.eagle import EagleHead
from tests.engines import TINY, core_pid, stats_of, wait_until
from tests.models.tiny_families import CONFIGS, save_family
from tests.mtp import MtpHead

CONTEXT = 96
MODELS = {
    "windowed": lambda: CONFIGS["gemma2"](tie_word_embeddings=False),
    "hybrid": lambda: CONFIGS["qwen3-next"](num_hidden_layers=2, layer_types=["linear_attention", "full_attention"]),
    "experts": CONFIGS["gpt-oss"],
    "dense": lambda: CONFIGS["qwen3"](tie_word_embeddings=False),
}
PAGES = {"windowed": 11, "hybrid": 7, "experts": 11, "dense": 7}
ADAPTED = dict.fromkeys(MODELS, ("q_proj", "v_proj", "o_proj")) | {"windowed": "all-linear", "dense": "all-linear"}
STORAGE = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16-tp4": {"dtype": "float16", "tensor_parallel_size": 4},
    "float32": {"dtype": "float32"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "fp8": {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8"},
}
OPTIONS = TINY | {
    "max_model_len": CONTEXT,
    "max_num_batched_tokens": 8,
    "max_num_seqs": 4,
    "enable_lora": True,
    "max_loras": 1,
    "max_lora_rank": 4,
}


def draw_request(rng, stems, adapters):
    prompt = rng.choice(stems)[: rng.choice([3, 20, 40, CONTEXT - 3])] + rng.choices(range(40, 44), k=rng.randrange(3))
    options = {
        "n": 2,
        "prompt_logprobs": 1,
        "temperature": 1.0,
        "top_k": 3,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "stop": ["FG", "HHH", "IJ"],
        "structured_outputs": StructuredOutputsParams(regex="[a-f]{5,30}"),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.25}
    usual = {"temperature": 0, "logprobs": 2, "seed": rng.getrandbits(32), "max_tokens": rng.choice([1, 30, 60])}
    return prompt, SamplingParams(**usual | chosen), rng.choice([None, None, None, adapters[0], *adapters])


def save_models(kind, tiny_model, tmp_path):
    folder = copytree(tiny_model, tmp_path / "model", ignore=ignore_patterns("*.safetensors"))
    base = save_family(MODELS[kind](), folder)
    for rare in slice(40), slice(46, None):  # With few likely tokens, text repeats itself, and guesses come true.
        base.lm_head.weight.data[rare] *= 0.1
    base.save_pretrained(folder)
    if kind == "hybrid":
        MtpHead(base).save_into(folder)
    head = EagleHead(base, [0, 1, 2], known_ids=list(range(40, 46)))
    head.save_as_speculators(tmp_path / "eagle3")
    adapters = [save_adapter(base, tmp_path / str(seed), seed, target_modules=ADAPTED[kind])[0] for seed in range(2)]
    base.model.layers[-1].self_attn.o_proj.weight.data *= 0.5
    base.save_pretrained(tmp_path / "draft")
    return str(folder), adapters


async def run_crowded(engine, requests, rng, kill):
    """Some requests are aborted, before their first token or later, and one's first token has the core killed."""
    killer = rng.choice([place for place, (_, params, _) in enumerate(requests) if params.max_tokens > 1])

    async def run(place, prompt, params, adapter):
        patience = rng.choice([0, 1, 5]) if rng.random() < 0.15 and place != killer else None
        stream = engine.generate(prompt, params, str(place), lora_request=adapter, priority=rng.randrange(2))
        aborts = [asyncio.ensure_future(engine.abort(str(place)))] if patience == 0 else []
        count = 0
        async for output in stream:  # noqa: B007
            if (count := count + 1) == patience:
                await engine.abort(str(place))
            if place == killer and count == 1:
                kill()
        await asyncio.gather(*aborts)
        return output

    return await asyncio.gather(*(run(place, *request) for place, request in enumerate(requests)))


def assert_same(got, expected):
    assert got.error is None
    for ours, theirs in zip(got.outputs, expected.outputs, strict=True):
        if ours.finish_reason == "abort":
            assert ours.token_ids == theirs.token_ids[: len(ours.token_ids)]
            continue
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert ours.logprobs == theirs.logprobs
        assert got.prompt_logprobs == expected.prompt_logprobs


@pytest.mark.parametrize(
    ("kind", "storage", "method"),
    [
        ("hybrid", "bfloat16", "mtp"),
        ("windowed", "fp8", "draft_model"),
        ("experts", "int8", "ngram"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("dense", "float16-tp4", "ngram"),
                ("dense", "int8", "draft_model"),
                ("windowed", "float32", "ngram"),
                ("experts", "bfloat16", "draft_model"),
                ("hybrid", "int8", "draft_model"),
                ("hybrid", "float16-tp4", "ngram"),
                ("windowed", "bfloat16", "eagle3"),
                ("hybrid", "fp8", "eagle3"),
            ]
        ),
    ],
)
def test_each_request_gets_the_bits_that_it_would_get_alone(kind, storage, method, optimised, tiny_model, tmp_path):
    folder, adapters = save_models(kind, tiny_model, tmp_path)
    options = OPTIONS | STORAGE[storage] | {"num_gpu_blocks_override": PAGES[kind]}
    rngs = [random.Random(seed) for seed in range(3)]
    stems = [rngs[0].choices(range(40, 44), k=CONTEXT) for _ in range(3)]
    rounds = [[draw_request(rng, stems, adapters) for _ in range(30)] for rng in rngs]
    in_one_chunk = {"max_num_batched_tokens": CONTEXT, "max_num_seqs": 1, "num_gpu_blocks_override": 32}
    with LLM(folder, **options | in_one_chunk, enable_prefix_caching=False) as llm:
        alone = [[llm.generate(*r[:2], lora_request=r[2], use_tqdm=False)[0] for r in requests] for requests in rounds]

    drafting = {
        "ngram": {"prompt_lookup_min": 1},
        "draft_model": {"model": str(tmp_path / "draft")},
        "eagle3": {"model": str(tmp_path / "eagle3")},
    }.get(method, {})
    drafting |= {"method": method, "num_speculative_tokens": 2}
    engine = AsyncLLMEngine(EngineArgs(folder, **options, speculative_config=drafting, swap_space=0.001))
    stats = stats_of(engine)

    def kill():
        os.kill(core_pid(engine), signal.SIGKILL)

    try:
        together = [
            asyncio.run(run_crowded(engine, requests, rng, kill)) for requests, rng in zip(rounds, rngs, strict=True)
        ]
        wait_until(lambda: stats.restarts.total() >= len(rounds))
    finally:
        engine.shutdown()

    assert (+stats.restarts, stats.compiles_while_serving) == ({"killed": len(rounds)}, 0)
    assert stats.preemptions and stats.prefix_cache_hits and stats.finished["abort"]
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    for got, expected in zip(chain(*together), chain(*alone), strict=True):
        assert_same(got, expected)
