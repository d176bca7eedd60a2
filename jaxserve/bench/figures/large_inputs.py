"""Figures that need a large model or a large file, which is made up for the purpose."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np
import psutil
from safetensors.numpy import save_file

from jaxserve import LLM, SamplingParams
from jaxserve.bench import standin_core
from jaxserve.bench.figures.harness import MIB, QUIET, Rows, Setup, timed

_SIZES = {"max_model_len": 64, "max_num_batched_tokens": 1, "max_num_seqs": 1}
_OPTIONS: dict[str, Any] = QUIET | _SIZES | {"skip_tokenizer_init": True}


def _peak_bytes(pid: int) -> int:
    """Linux's high-water mark of resident memory, or 0 for a process that has just ended."""
    words = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()
    return int(words[0]) << 10 if words else 0


def _write_dense_model(folder: Path, layers: int = 8, hidden: int = 4096, inner: int = 14336) -> None:
    """Some layers of Llama-3.1-8B's shape, two to a file."""
    shapes = {f"self_attn.{name}_proj": (hidden if name in "qo" else hidden // 4, hidden) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    layer = shapes | {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    files: list[dict[str, Any]] = [{"model.embed_tokens": (128256, hidden), "model.norm": (hidden,)}]
    for first in range(0, layers, 2):
        files.append({f"model.layers.{n}.{name}": shape for n in (first, first + 1) for name, shape in layer.items()})
    index: dict[str, str] = {}
    for number, tensors in enumerate(files):
        arrays = {f"{name}.weight": np.full(shape, 0.001, ml_dtypes.bfloat16) for name, shape in tensors.items()}
        save_file(arrays, folder / f"{number}.safetensors")
        index |= dict.fromkeys(arrays, f"{number}.safetensors")
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 128256}
    rest = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(sizes | rest))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def loading(_: Setup) -> Rows:
    variants: list[dict[str, Any]] = [{}, {"tensor_parallel_size": 2}, {"quantization": "int8"}]
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        _write_dense_model(Path(folder))
        for options in variants:
            with LLM(folder, **_OPTIONS, **options) as llm:
                peak = max(_peak_bytes(child.pid) for child in psutil.Process().children())
                peaks.append(f"{(peak - llm._front.info.weight_bytes) / MIB:,.0f}")
    title = "The core's peak memory above its weights, loading 4,330 MiB: plain; on two devices; as int8. One run"
    return {title: f"{'; '.join(peaks)} MiB"}


def experts(_: Setup) -> Rows:
    config = {"model_type": "qwen3_moe", "vocab_size": 512, "hidden_size": 2048, "num_hidden_layers": 4}
    config |= {"intermediate_size": 6144, "moe_intermediate_size": 768, "num_attention_heads": 4, "head_dim": 128}
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    steps = []
    with tempfile.TemporaryDirectory() as folder:
        for count, active in (16, 8), (128, 8), (128, 16):
            routing = {"num_experts": count, "num_experts_per_tok": active}
            Path(folder, "config.json").write_text(json.dumps(config | routing))
            with LLM(folder, **_OPTIONS, load_format="dummy") as llm:
                seconds = median(timed(llm.generate, [1], params, use_tqdm=False)[0] for _ in range(5))
            steps.append(f"{1e3 * seconds / 20:.0f}")
    title = "A step of four layers of Qwen3-30B-A3B's shape: 8 of 16 experts; 8 of 128; 16 of 128; five rounds"
    return {title: f"{'; '.join(steps)} ms"}


def _write_requests(path: Path, num_lines: int) -> None:
    with path.open("w") as file:
        for number in range(num_lines):
            messages = [{"role": "user", "content": f"Describe item {number} of the catalogue in a sentence."}]
            body = {"messages": messages, "max_tokens": 1 + number % 4, "ignore_eos": True}
            line = {"custom_id": f"{number:036}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def _peak_of_job(command: list[str], output: Path, *, kill_at: int | None = None) -> int:
    """The front's alone. The core is another process, and never sees the file."""
    peak = num_results = 0
    with output.open("rb") as results, subprocess.Popen(command, env=os.environ | standin_core.environment(1)) as job:
        while job.poll() is None:
            peak = max(peak, _peak_bytes(job.pid))
            num_results += results.read().count(b"\n")
            if kill_at and num_results >= kill_at:
                job.kill()
            time.sleep(0.02)
    if job.returncode != (-signal.SIGKILL if kill_at else 0):
        raise SystemExit(f"The job ended with status {job.returncode}.")
    return peak


def batch_memory(setup: Setup) -> Rows:
    peaks = []
    for num_lines in 5_000, 50_000, 200_000:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "in.jsonl")
            output = Path(folder, "out.jsonl")
            _write_requests(source, num_lines)
            output.touch()
            command = [sys.executable, "-m", "jaxserve", "run-batch", "-i", str(source), "-o", str(output)]
            command += ["--model", setup.model, "--no-standby-core", "--disable-log-stats"]
            killed = _peak_of_job(command, output, kill_at=num_lines // 2)
            resumed = _peak_of_job(command, output)
            with output.open() as results:
                answered = [int(result["custom_id"]) for result in map(json.loads, results) if not result["error"]]
        if answered != list(range(num_lines)):
            raise SystemExit("The output does not answer each custom_id once, in order.")
        peaks.append(f"{max(killed, resumed) / MIB:,.0f}")
    title = "The front's peak memory in `run-batch`, killed halfway and resumed: 5,000; 50,000; 200,000 lines. One run"
    return {title: f"{'; '.join(peaks)} MiB"}
