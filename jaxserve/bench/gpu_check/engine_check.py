"""Times the whole engine with random weights, against the roofline. Each finding is printed as a line of JSON."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxserve.bench.load import engine_target
from jaxserve.bench.measure import core_info, measure
from jaxserve.bench.workloads import random_jobs
from jaxserve.config import EngineArgs
from jaxserve.engine.async_engine import AsyncLLMEngine

LLAMA_8B: dict[str, Any] = {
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
_REHEARSAL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
# Requests, how many at once, and tokens in and out.
_WORKLOADS = {
    "one stream": (2, 1, 32, 256),
    "offline": (1024, None, 128, 128),
    "prefill": (16, 4, 4096, 1),
    "long contexts": (8, None, 6000, 256),
}


async def _check(folder: str, *, is_rehearsal: bool) -> None:
    Path(folder, "config.json").write_text(json.dumps(LLAMA_8B | (_REHEARSAL if is_rehearsal else {})))  # noqa: ASYNC240
    args = EngineArgs(folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=8192, disable_log_stats=True)
    if is_rehearsal:
        args.max_num_batched_tokens, args.max_num_seqs, args.standby_core = 2, 2, False
    started = time.monotonic()
    target = engine_target(AsyncLLMEngine(args))
    info, shrink = await core_info(target), 64 if is_rehearsal else 1
    _say(workload="start-up", seconds=time.monotonic() - started, attention=info["attention_backend"])
    for name, (count, concurrency, *lengths) in _WORKLOADS.items():
        count, input_len, output_len = (max(size // shrink, 1) for size in (count, *lengths))
        jobs = random_jobs(count, input_len, output_len, vocab_size=int(info["vocab_size"]))
        report, metrics = await measure(target, jobs, concurrency=concurrency), await target.metrics()
        assert metrics
        counts = {
            "failed requests": report.failed,
            "restarts": metrics["jaxserve:core_restarts_total"],
            "compilations": metrics["jaxserve:compiles_while_serving_total"],
        }
        finding: dict[str, Any] = {
            "workload": f"{name}: {count} x ({input_len}, {output_len})",
            "seconds": report.seconds,
            "output_per_s": report.output_tokens_per_second,
            "prompt_per_s": report.prompt_tokens_per_second,
            "problem": ", ".join(f"{number:.0f} {what}" for what, number in counts.items() if number) or None,
        }
        if use := report.device_use:
            finding |= {"gb_per_s": use.bytes_per_second / 1e9, "tflop_per_s": use.flops_per_second / 1e12}
            finding |= {"padding": use.padding_share, "idle": use.idle_seconds / report.seconds}
        _say(**finding)


def _say(**finding: Any) -> None:
    print(json.dumps(finding), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(_check(scratch, is_rehearsal=sys.argv[1] == "rehearsal"))
