"""The whole engine against transformers, on real weights."""

import pytest

from jaxserve import LLM
from tests.engines import REAL_MODEL, TINY, greedy, stats_of
from tests.reference import Reference

STORY = "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and watched the boats come home. "
PROMPTS = [
    STORY + "One night",
    STORY + "In winter the",
    "def fibonacci(n):",
    "Paris is the capital of",
    "1, 1, 2, 3, 5,",
]


@pytest.mark.parametrize("devices", [1, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (2, 4))])
def test_the_real_model_matches_alone_batched_chunked_preempted_and_cached(real_reference, devices, quick_cores):
    options = TINY | {"max_num_batched_tokens": 8, "num_gpu_blocks_override": 8, "tensor_parallel_size": devices}
    with LLM(REAL_MODEL, **options, max_model_len="auto") as llm:
        [alone] = llm.generate(PROMPTS[0], greedy(6, logprobs=3, prompt_logprobs=2))
        batch = llm.generate(PROMPTS, greedy(30, logprobs=3))
        assert stats_of(llm).preemptions > 0
        assert stats_of(llm).compiles_while_serving == 0
    assert len(alone.prompt_token_ids) > options["max_num_batched_tokens"]
    assert batch[0].num_cached_tokens == 16
    assert alone.prompt_token_ids == real_reference.tokenizer(PROMPTS[0]).input_ids
    assert alone.outputs[0].token_ids == real_reference.generate(alone.prompt_token_ids, 6)
    for output in alone, *batch:
        real_reference.assert_greedy(output)
        assert output.outputs[0].text == real_reference.tokenizer.decode(
            output.outputs[0].token_ids, skip_special_tokens=True
        )


@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", pytest.param("HuggingFaceTB/SmolLM2-360M", marks=pytest.mark.exhaustive)]
)
def test_a_published_folder_loads_unchanged_and_matches(model, quick_cores):
    with LLM(model, **TINY, max_model_len="auto") as llm:
        outputs = llm.generate(PROMPTS[1:4], greedy(6, logprobs=3, prompt_logprobs=2))
    reference = Reference(model)
    for prompt, output in zip(PROMPTS[1:4], outputs, strict=True):
        assert output.prompt_token_ids == reference.tokenizer(prompt).input_ids
        reference.assert_greedy(output)
