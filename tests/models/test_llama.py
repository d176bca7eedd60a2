"""A tiny Llama against transformers, along the paths that the other families' tests leave out."""

from jaxserve import LLM
from jaxserve.engine.cores.process import CORE_MODULE_VARIABLE
from tests.engines import TINY, greedy, random_prompts
from tests.reference import Reference
from tests.tiny_model import save_tiny_model


def test_a_sharded_checkpoint_with_biases_matches_on_more_devices_than_kv_heads(quick_cores, tmp_path):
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
    with LLM(tiny_model, **TINY | options, step_timeout=200, max_model_len="auto") as llm:
        assert llm._front.info.attention_backend == "pallas"
        outputs = llm.generate(random_prompts(15, 1), greedy(4, logprobs=2))
    for output in outputs:
        assert output.outputs[0].token_ids == tiny_reference.generate(output.prompt_token_ids, 4)
        assert tiny_reference.errors(output).max() < 0.03
