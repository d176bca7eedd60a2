"""Compiles a whole step of a real-sized model for absent GPUs, and prints what its HLO holds as JSON.

python -m tests.runtime.compile_step 8b|70b SM DEVICES BUCKET pallas|xla
"""

import json
import math
import re
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve import EngineArgs
from jaxserve.bench.engine_check import LLAMA_8B
from jaxserve.models.config import ModelConfig
from jaxserve.models.llama import Llama
from jaxserve.models.sharding import Layout, make_mesh
from jaxserve.pallas_kernels.attention import PallasAttention, XlaAttention
from jaxserve.pallas_kernels.attention_xla import GPU_BLOCKING
from jaxserve.runtime import sizing
from jaxserve.runtime.programs import Programs
from tests.gpu_support import absent_gpus, compiling_for

_GROWTH = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
MODELS = {"8b": LLAMA_8B, "70b": LLAMA_8B | _GROWTH}


def main(name, sm, count, bucket, backend):
    config, layout = (
        ModelConfig.from_json(MODELS[name]),
        Layout(mesh=make_mesh(absent_gpus(sm, count)), dtype=jnp.bfloat16),
    )
    shapes = sizing.initial_shapes(EngineArgs(name), config, on_cpu=False)
    shapes = replace(shapes, limits=replace(shapes.limits, num_pages=20_000))
    kernel = PallasAttention(compute_capability=sm) if backend == "pallas" else XlaAttention(blocking=GPU_BLOCKING)
    model = Llama(config, layout)
    programs = Programs(model, layout, kernel, shapes)
    shards = [array.sharding.shard_shape(array.shape) for array in jax.tree.leaves(nnx.state(model))]
    # A whole stack, or one layer of it. Norms are small enough to be mistaken for activations.
    weight_sizes = {size for shard in shards for size in (math.prod(shard), math.prod(shard[-2:])) if size > 2**23}
    report = {"pool_bytes": sizing.bytes_per_device(programs.pool)}
    variants = shapes.sampler_variants if backend == "pallas" else ()
    with compiling_for(sm):
        samplers = {variant: programs.sample(min(bucket, 256), variant) for variant in variants}
        for part, lowered in ({"forward": programs.forward(bucket)} | samplers).items():
            compiled = lowered.compile()
            text, memory = compiled.as_text(), compiled.memory_analysis()
            outside_fusions = re.sub(r"(?ms)^%(fused|wrapped|gemm_fusion)\S* .*?^}", "", text)
            made = re.findall(r"= bf16\[([\d,]+)\]\S* (?:copy|transpose|fusion|dynamic-slice)\(", outside_fusions)
            report[part] = {
                "temporary_bytes": memory.temp_size_in_bytes,
                "aliased_bytes": memory.alias_size_in_bytes,
                "copied_weights": [shape for shape in made if math.prod(map(int, shape.split(","))) in weight_sizes],
                "all_reduces": len(re.findall(r" all-reduce(?:-start)?\(", text)),
                "other_collectives": len(
                    re.findall(r" (?:all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", text)
                ),
                "matmuls": len(re.findall(r' dot\(|custom_call_target="__cublas', text)),
                "loops_of_unknown_length": sum(
                    " while(" in line and "known_trip_count" not in line for line in text.splitlines()
                ),
                "branches": len(re.findall(r" conditional\(", text)),
                "custom_calls": sorted(set(re.findall(r'custom_call_target="([^"]+)"', text))),
                "host_transfers": len(re.findall(r" (?:infeed|outfeed|send|recv)\(", text)),
            }
    print(json.dumps(report))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main(sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5])
