"""Compares whole engines, on their kernels, with float32 XLA on the CPU. Both make up the same weights."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

from jaxserve.bench.gpu_check import engines
from jaxserve.bench.gpu_check.cases import Case, Context, Finding, joined
from jaxserve.bench.gpu_check.engines import LLAMA_8B, Config, generate, open_engine
from jaxserve.config.machine import usable_processors
from jaxserve.engine.llm import LLM
from jaxserve.outputs import RequestOutput

_DENSE: Config = LLAMA_8B | {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
_EXPERTS: Config = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
_DELTA_NET: Config = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MODELS: dict[str, Config] = {
    "dense": _DENSE,
    "experts": _DENSE | _EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"},
    "hybrid": _DENSE | _DELTA_NET | {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"},
    "int4": _DENSE | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
    "nvfp4": _DENSE | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
    "fp8": _DENSE | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
TOLERANCE = 0.1
"""For the mean error of a logprob, as a share of the mean difference between those of two random tokens."""

_SMALL: dict[str, Any] = {"max_model_len": 1024, "enable_prefix_caching": False, "standby_core": False}
CHECKED = _SMALL | {"max_num_batched_tokens": 256, "max_num_seqs": 8, "gpu_memory_utilization": 0.12}
_REFERENCE = _SMALL | {"max_num_batched_tokens": 8, "device": "cpu", "dtype": "float32", "cpu_kernels": "xla"}
_LENGTHS = [300, 17, 33, 64, 130, 700]
_TOKENS = 32


def accuracy(context: Context) -> Iterator[Case]:
    """The time goes on compiling, and nothing is timed, so the models are checked side by side."""
    models = {name: config for name, config in MODELS.items() if name not in context.findings}
    with ThreadPoolExecutor(max(usable_processors() // 2, 1)) as pool:
        comparisons = {name: pool.submit(compare, context, config) for name, config in models.items()}
        for name, comparison in comparisons.items():
            yield Case(name, comparison.result, engines.START_SECONDS)


def compare(context: Context, config: Config) -> Finding:
    lengths = _LENGTHS[1:3] if context.is_rehearsal else _LENGTHS
    # With this much noise, the tokens are as good as random, and so their logprobs differ widely.
    sampling = {"temperature": 2, "logprobs": 0, "prompt_logprobs": 0}
    with open_engine(context, config, **CHECKED) as llm:
        needs_our_matmul = "num_experts" in config or "quantization_config" in config
        finding = engines.describe(context, llm, needs_our_matmul=needs_our_matmul)
        prompts = engines.random_prompts(llm, lengths, seed=0)
        outputs = generate(llm, prompts, _TOKENS, **sampling)
        (alone,) = generate(llm, prompts[:1], _TOKENS, **sampling)
        problems = [finding["problem"], engines.mishaps(llm)]
        info = llm._front.info
    has_equal_bits = logprobs_of(alone) == logprobs_of(outputs[0])
    if info.has_equal_bits and not has_equal_bits:
        problems.append("it claims equal bits in any batch, and a request's logprobs differ when it runs alone")

    with open_engine(context, config, **_REFERENCE) as reference:
        sequences = [tokens_of(output) for output in outputs]
        expected = score(reference, sequences)
        misled = score(reference, [[0] * 4 + sequences[1][4:]])
    got = [logprobs_of(output) for output in outputs]
    errors = {
        "prefill_error": relative_error(got, expected, slice(None, -_TOKENS)),
        "decode_error": relative_error(got, expected, slice(-_TOKENS, None)),
    }
    problems += [f"its {name} is {error:.3g}" for name, error in errors.items() if not error <= TOLERANCE]
    sensitivity = relative_error(misled, expected[1:2], slice(-_TOKENS, None))
    if not sensitivity > TOLERANCE:
        problems.append("these random weights all but ignore the context, so a wrong cache would pass")
    finding |= errors | {"with_a_wrong_context": sensitivity, "equal_bits": has_equal_bits}
    return finding | {"problem": joined(problems)}


def relative_error(got: list[list[float]], expected: list[list[float]], tokens: slice) -> float:
    """Of the worst sequence. It is a mean, since rounding now and then sends a token to another expert."""
    scale = np.abs(np.diff(np.concatenate(expected))).mean()
    errors = [np.abs(np.subtract(ours, theirs))[tokens].mean() for ours, theirs in zip(got, expected, strict=True)]
    return float(np.max(errors) / scale)


def score(llm: LLM, sequences: list[list[int]]) -> list[list[float]]:
    return [logprobs_of(output) for output in generate(llm, sequences, 1, prompt_logprobs=0)]


def tokens_of(output: RequestOutput) -> list[int]:
    return output.prompt_token_ids + output.outputs[0].token_ids


def logprobs_of(output: RequestOutput) -> list[float]:
    """Of each token that it has one for."""
    choice = output.outputs[0]
    of_prompt = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
    of_output = zip(choice.token_ids, choice.logprobs or (), strict=False)
    return [scores[token].logprob for token, scores in chain(of_prompt, of_output) if scores]
