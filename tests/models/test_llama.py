"""The whole engine against transformers."""

import pytest

from jaxserve import LLM
from jaxserve.engine.core_process import CORE_MODULE_VARIABLE
from tests.engines import REAL_MODEL, TINY, greedy, random_prompts, stats_of
from tests.reference import Reference
from tests.tiny_model import save_tiny_model

STORY = "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and watched the boats come home. "
PROMPTS = [
    STORY + "One night",
    STORY + "In winter the",
    "def fibonacci(n):",
    "Paris is the capital of",
    "1, 1, 2, 3, 5,",
]


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_the_real_model_matches_alone_batched_chunked_preempted_and_cached(real_reference, devices):
    options = TINY | {"max_num_batched_tokens": 8, "num_gpu_blocks_override": 8, "tensor_parallel_size": devices}
    with LLM(REAL_MODEL, **options) as llm:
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


def test_a_sharded_checkpoint_with_biases_matches_on_more_devices_than_kv_heads(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
    folder = save_tiny_model(tmp_path, shard_size="40KB", attention_bias=True, mlp_bias=True, rope_parameters=rope)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with LLM(folder, **TINY | {"max_num_batched_tokens": 4, "tensor_parallel_size": 4, "block_size": 32}) as llm:
        outputs = llm.generate(random_prompts(1, 33, 150), greedy(logprobs=2, prompt_logprobs=0))
    reference = Reference(folder)
    for output in outputs:
        reference.assert_greedy(output)


def test_generation_through_the_gpu_kernel_in_the_interpreter(tiny_model, tiny_reference, monkeypatch):
    monkeypatch.setenv(CORE_MODULE_VARIABLE, "tests.interpreted_core")
    options = {"dtype": "float16", "max_num_batched_tokens": 2, "max_num_seqs": 2, "num_gpu_blocks_override": 4}
    with LLM(tiny_model, **TINY | options, step_timeout=200) as llm:
        assert llm._front.info.attention_backend == "pallas"
        outputs = llm.generate(random_prompts(15, 1), greedy(4, logprobs=2))
    for output in outputs:
        assert output.outputs[0].token_ids == tiny_reference.generate(output.prompt_token_ids, 4)
        assert tiny_reference.errors(output).max() < 0.03
