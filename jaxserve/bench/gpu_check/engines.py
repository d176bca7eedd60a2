"""Starts engines with random weights, for the parts that check the whole engine."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

from jaxserve.bench.gpu_check.cases import Case, Context, Finding
from jaxserve.bench.workloads import random_jobs
from jaxserve.engine.llm import LLM
from jaxserve.outputs import RequestOutput
from jaxserve.sampling_params import SamplingParams

type Config = dict[str, Any]
"""What config.json would hold."""

LLAMA_8B: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
}
OPTIONS: dict[str, Any] = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "max_model_len": 8192,
    "disable_log_stats": True,
}
START_SECONDS = 330
_REHEARSED_SIZES: Config = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_REHEARSED_OPTIONS = {"max_num_batched_tokens": 2, "max_num_seqs": 2, "standby_core": False}
_START = "start-up"


def scaled(context: Context, size: int) -> int:
    """A number of requests or tokens, which a rehearsal shrinks."""
    return min(size, max(size // 128, 2)) if context.is_rehearsal else size


@contextmanager
def model_folder(context: Context, config: Config) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        sizes = _REHEARSED_SIZES if context.is_rehearsal else {}
        Path(folder, "config.json").write_text(json.dumps(config | sizes))
        yield folder


@contextmanager
def open_engine(context: Context, config: Config, **options: Any) -> Iterator[LLM]:
    options = OPTIONS | options | (_REHEARSED_OPTIONS if context.is_rehearsal else {})
    with model_folder(context, config) as folder, LLM(folder, **options) as llm:
        yield llm


def on_one_engine(
    context: Context,
    open_it: Callable[[], AbstractContextManager[LLM]],
    cases: Mapping[str, Callable[[LLM], Finding]],
) -> Iterator[Case]:
    """A case that starts the engine, and then those that use it. If it will not start, there are no others."""
    starts = [finding for name, finding in context.findings.items() if name.startswith(_START)]
    if cases.keys() <= context.findings.keys() or any("error_tail" in finding for finding in starts):
        return
    engines: list[LLM] = []
    with ExitStack() as stack:

        def start() -> Finding:
            started = time.monotonic()
            engines.append(stack.enter_context(open_it()))
            return {"seconds": time.monotonic() - started} | describe(context, engines[0])

        yield Case(f"{_START} {len(starts) + 1}" if starts else _START, start, START_SECONDS)
        for name, run in cases.items() if engines else ():
            yield Case(name, partial(run, engines[0]), seconds=120)


def describe(context: Context, llm: LLM, *, needs_our_matmul: bool = False) -> Finding:
    """An engine serves on fallbacks without complaint. Here, each is a problem."""
    info, args = llm._front.info, llm._front.args
    may_use_xla = not needs_our_matmul and args.dense_matmul != "pallas"
    is_used = {
        "the best attention kernel": info.attention_backend == "pallas",
        "the best matmul kernel": info.matmul_backend == "pallas" or (may_use_xla and info.matmul_backend == "xla"),
        "CUDA graphs": info.cuda_graphs != "none" or args.enforce_eager,
    }
    unused = [] if context.is_rehearsal else [name for name, used in is_used.items() if not used]
    return {
        "attention": info.attention_backend,
        "matmul": info.matmul_backend,
        "cuda_graphs": info.cuda_graphs,
        "weights_gib": info.weight_bytes / 2**30,
        "pool_gib": info.pool_bytes / 2**30,
        "problem": f"it serves without {' or '.join(unused)}, and the log says why" if unused else None,
    }


def random_prompts(llm: LLM, lengths: list[int], *, seed: int | None = None) -> list[list[int]]:
    """Without a seed, they are new, and so in no cache."""
    (job,) = random_jobs(1, sum(lengths), 1, vocab_size=llm._front.info.vocab_size, seed=seed)
    tokens = iter(cast(list[int], job.prompt))
    return [list(islice(tokens, length)) for length in lengths]


def generate(llm: LLM, prompts: list[list[int]], tokens: int, **sampling: Any) -> list[RequestOutput]:
    """Greedily, unless `sampling` says otherwise. Each prompt has a seed of its own. Raises if any request fails."""
    options: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "max_tokens": tokens} | sampling
    params = [SamplingParams(seed=seed, **options) for seed in range(len(prompts))]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for output in outputs:
        if output.error:
            raise output.error
    return outputs


def mishaps(llm: LLM) -> str | None:
    """What has gone wrong in the engine so far, which it hides from its callers."""
    stats = llm._front.replicas.stats
    counts = {f"restarts for {cause.value}": count for cause, count in stats.restarts.items()}
    counts["compilations"] = stats.compiles_while_serving
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count) or None
