"""Times the whole engine with random weights, against the roofline."""

import os
import random
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import Any

from prometheus_client import generate_latest

from jaxserve.api.metrics import build_registry
from jaxserve.bench.gpu_check import engines
from jaxserve.bench.gpu_check.cases import Case, Context, Finding, joined
from jaxserve.bench.gpu_check.engines import LLAMA_8B, Config, on_one_engine, open_engine, random_prompts, scaled
from jaxserve.bench.report import DeviceUse
from jaxserve.bench.server_process import Metrics
from jaxserve.bench.stream import Stream
from jaxserve.bench.workloads import SHAREGPT_LONGEST
from jaxserve.config import EngineArgs
from jaxserve.engine.llm import LLM
from jaxserve.files.model_files import ModelFiles

QWEN_32B: Config = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
}
# Each one's options, and its flags for XLA.
_VARIANTS: dict[str, tuple[dict[str, Any], str]] = {
    "defaults": ({}, ""),
    "no graphs": ({"enforce_eager": True}, ""),
    "a graph for each layer": ({}, "--xla_gpu_command_buffer_unroll_loops=false"),
    "our dense matmul": ({"dense_matmul": "pallas"}, ""),
    "XLA's dense matmul": ({"dense_matmul": "xla"}, ""),
}
_SHAREGPT_OUTPUT = 198
_REHEARSED_MEMORY = 1 << 30


def speed(context: Context) -> Iterator[Case]:
    chats = [scaled(context, length) for length in sharegpt_lengths(scaled(context, 1000))]
    replies = scaled(context, _SHAREGPT_OUTPUT)
    cases = {
        "one stream": _uniform(context, 1, 32, 512),
        "offline": partial(timed, lengths=chats, tokens=replies),
        "offline, sampled": partial(timed, lengths=chats, tokens=replies, temperature=0.8, top_p=0.95),
        "offline, prompts cached": partial(timed, lengths=chats, tokens=replies, is_cached=True),
        "32 streams": _uniform(context, 32, 32, 256),
        "prefill": _uniform(context, 16, 4096, 1),
        "long contexts": _uniform(context, 8, 6000, 256),
    }
    yield from on_one_engine(context, partial(open_engine, context, LLAMA_8B), cases)


def sharegpt_lengths(count: int) -> list[int]:
    """Stands in for ShareGPT's prompts, as vLLM's benchmark picks them: most are short, and the mean is about 215."""
    lengths = random.Random(0)
    return [min(4 + round(lengths.lognormvariate(4.66, 1.3)), SHAREGPT_LONGEST) for _ in range(count)]


def options(context: Context) -> Iterator[Case]:
    """Small steps, under the options that decide their cost. One bucket keeps the compiling short."""

    usual_flags = os.environ.get("XLA_FLAGS", "")

    def run(variant: dict[str, Any], flags: str) -> Finding:
        os.environ["XLA_FLAGS"] = f"{usual_flags} {flags}".strip()
        with open_engine(context, LLAMA_8B, max_num_batched_tokens=8, max_num_seqs=8, **variant) as llm:
            started = engines.describe(context, llm)
            finding = _uniform(context, 1, 8, 512)(llm)
        return started | finding | {"problem": joined([started["problem"], finding["problem"]])}

    for name, (variant, flags) in _VARIANTS.items():
        yield Case(name, partial(run, variant, flags), engines.START_SECONDS)


def full_card(context: Context) -> Iterator[Case]:
    """A cold start of as many layers as `jaxserve plan` says fit, and then the steps that need most memory."""
    memory = _REHEARSED_MEMORY if context.is_rehearsal else context.device["memory_bytes"]
    config = QWEN_32B | {"num_hidden_layers": most_layers(context, memory)}
    cases = {
        "largest steps": _uniform(context, 2, 4000, 2, prompt_logprobs=20),
        "most rows": _uniform(context, 256, 8, 8, temperature=1, top_p=0.9, logprobs=20, presence_penalty=0.1),
        "one stream": _uniform(context, 1, 32, 64),
    }
    with tempfile.TemporaryDirectory() as empty:
        os.environ["JAXSERVE_CACHE_DIR"] = empty
        # The plan was for a context twice as long, which allows for the error in its estimates.
        yield from on_one_engine(context, partial(open_engine, context, config, max_model_len=4096), cases)


def most_layers(context: Context, memory: int) -> int:
    import jax  # Planning needs no device, and the engine's core needs all of the card.

    from jaxserve.runtime.startup.blueprint import Blueprint
    from jaxserve.runtime.startup.budget import Budget, Machine

    jax.config.update("jax_platforms", "cpu")
    with engines.model_folder(context, QWEN_32B) as folder:
        files = ModelFiles.find(folder)

        def is_too_large(layers: int) -> bool:
            args = EngineArgs(folder, hf_overrides={"num_hidden_layers": layers}, **engines.OPTIONS)
            return not Budget.of(Blueprint.read(args, files), Machine(memory=memory)).fits

        return bisect_left(range(1, 512), True, key=is_too_large)


def _uniform(context: Context, requests: int, length: int, tokens: int, **sampling: Any) -> partial[Finding]:
    lengths = [scaled(context, length)] * scaled(context, requests)
    return partial(timed, lengths=lengths, tokens=scaled(context, tokens), **sampling)


def timed(llm: LLM, *, lengths: list[int], tokens: int, is_cached: bool = False, **sampling: Any) -> Finding:
    prompts = random_prompts(llm, lengths)
    # A program's first call is slow, since it loads its kernels and records its graph.
    engines.generate(llm, prompts if is_cached else random_prompts(llm, lengths[:256]), min(tokens, 4), **sampling)
    before = _metrics(llm)
    started = time.monotonic()
    outputs = engines.generate(llm, prompts, tokens, **sampling)
    seconds = time.monotonic() - started
    streams = [
        Stream(prompt_tokens=length, cached_tokens=output.num_cached_tokens, output_tokens=tokens)
        for length, output in zip(lengths, outputs, strict=True)
    ]
    use = DeviceUse.between(before, _metrics(llm), streams, seconds)
    assert use
    return {
        "output_per_s": sum(len(output.outputs[0].token_ids) for output in outputs) / seconds,
        "prompt_per_s": sum(lengths) / seconds,
        "seconds": seconds,
        "gb_per_s": use.bytes_per_second / 1e9,
        "tflop_per_s": use.flops_per_second / 1e12,
        "padding": use.padding_share,
        "idle": use.idle_seconds / seconds,
        "buckets": [{"bucket": bucket, "steps": each.steps} for bucket, each in use.buckets.items()],
        "problem": engines.mishaps(llm),
    }


def _metrics(llm: LLM) -> Metrics:
    return Metrics(generate_latest(build_registry(llm._front, "model")).decode())
