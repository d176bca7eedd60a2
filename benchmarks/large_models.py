"""Two figures of docs/models.md that need a model larger than the tests', which is made up for the purpose.

python benchmarks/large_models.py loading|experts
"""

import json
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

MIB = 1 << 20
OPTIONS: dict[str, Any] = {"skip_tokenizer_init": True, "standby_core": False, "max_model_len": 64}


def write_dense_model(folder: Path, layers: int = 8, hidden: int = 4096, inner: int = 14336) -> None:
    """Some layers of Llama-3.1-8B's shape, two to a file."""
    shapes = {f"self_attn.{name}_proj": (hidden if name in "qo" else hidden // 4, hidden) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    layer = shapes | {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    files: list[dict[str, Any]] = [{"model.embed_tokens": (128256, hidden), "model.norm": (hidden,)}]
    for first in range(0, layers, 2):
        files.append({f"model.layers.{n}.{name}": shape for n in (first, first + 1) for name, shape in layer.items()})
    index = {}
    for number, tensors in enumerate(files):
        arrays = {f"{name}.weight": np.full(shape, 0.001, ml_dtypes.bfloat16) for name, shape in tensors.items()}
        save_file(arrays, folder / f"{number}.safetensors")
        index |= dict.fromkeys(arrays, f"{number}.safetensors")
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": 128256}
    rest = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(sizes | rest))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def loading(folder: Path) -> None:
    """The core's resident memory at its peak, mapped files included, from its start until it serves."""
    write_dense_model(folder)
    largest = max(path.stat().st_size for path in folder.iterdir())
    for options in {}, {"tensor_parallel_size": 2}, {"quantization": "int8"}:
        started = time.monotonic()
        with LLM(str(folder), **OPTIONS | options, max_num_batched_tokens=1, max_num_seqs=1) as llm:
            [core] = psutil.Process().children()
            peak = int(Path(f"/proc/{core.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
            weights = llm._front.info.weight_bytes
        print(
            f"{options}: {weights / MIB:,.0f} MiB of weights in {time.monotonic() - started:.0f} s; the peak was "
            f"{(peak - weights) / MIB:,.0f} MiB above them, and the largest file has {largest / MIB:,.0f} MiB"
        )


def experts(folder: Path) -> None:
    """A decode step of four layers of Qwen3-30B-A3B's shape, as the experts grow in number and in use."""
    config = {"model_type": "qwen3_moe", "vocab_size": 512, "hidden_size": 2048, "num_hidden_layers": 4}
    config |= {"intermediate_size": 6144, "moe_intermediate_size": 768, "num_attention_heads": 4, "head_dim": 128}
    for count, active in (16, 8), (128, 8), (128, 16):
        (folder / "config.json").write_text(json.dumps(config | {"num_experts": count, "num_experts_per_tok": active}))
        with LLM(str(folder), **OPTIONS, load_format="dummy", max_num_batched_tokens=1, max_num_seqs=1) as llm:
            times = []
            for _ in range(5):
                started = time.monotonic()
                llm.generate([1], SamplingParams(max_tokens=20, ignore_eos=True), use_tqdm=False)
                times.append((time.monotonic() - started) / 20)
        print(f"{active} of {count} experts: {1e3 * median(times):.1f} ms a step")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"loading": loading, "experts": experts}[sys.argv[1]](Path(scratch))
