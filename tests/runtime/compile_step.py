"""Compiles a whole step of a real-sized model for absent GPUs, and prints what its HLO holds as JSON.

python -m tests.runtime.compile_step CONFIG_FILE SM GPU_NAME BUCKET PROGRAMS [flags of jaxserve serve]

The pool has the size that `jaxserve plan` gives it. PROGRAMS is a list such as forward,draft,plain,full,copy_state.
"""

import argparse
import json
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jax

from jaxserve import EngineArgs
from jaxserve.cli.flags import add_flags, engine_args
from jaxserve.cli.plan import read_card
from jaxserve.files.model_files import ModelFiles
from jaxserve.models.backend import GPU, Backend
from jaxserve.models.flops import weights_of
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from jaxserve.runtime.execution.sampler import XLA_VARIANTS
from jaxserve.runtime.startup import compiling, sizing
from jaxserve.runtime.startup.blueprint import Blueprint
from jaxserve.runtime.startup.budget import Budget, Machine
from jaxserve.runtime.startup.gpu_checks import pallas_matmul
from jaxserve.runtime.startup.served_models import LoadedModel, ServedModels
from tests.gpu_support import absent_gpus, compiling_for


def main(args, sm, memory, bucket, names):
    blueprint = Blueprint.read(args, ModelFiles.find(args.model))
    budget, mesh = Budget.of(blueprint, Machine(memory=memory)), make_mesh(absent_gpus(sm, args.tensor_parallel_size))
    kernels = {"attention": PallasAttention(compute_capability=sm), "matmul": pallas_matmul(sm, args.dense_matmul)}
    backend = Backend.of(GPU, **{name: k for name, k in kernels.items() if getattr(args, f"{name}_backend") != "xla"})
    model = blueprint.build(mesh, backend)
    draft = blueprint.draft and LoadedModel(blueprint.draft, blueprint.draft.build(mesh, backend))
    programs, *drafting = ServedModels(LoadedModel(blueprint, model), draft).programs(budget.shapes)
    shards = [array.sharding.shard_shape(array.shape) for array in weights_of(model)]
    # A whole stack, or one layer of it. Smaller weights could be mistaken for activations.
    weight_sizes = {math.prod(part) for shard in shards for part in (shard, shard[1:]) if math.prod(part) > 2**23}
    report = {
        "fits": budget.fits and budget.longest_context == budget.shapes.max_model_len,
        "slots": budget.shapes.limits.num_slots,
        "usable_bytes": budget.usable,
        "weight_bytes": budget.weights,
        "resident_bytes": sizing.bytes_per_device((weights_of(model), programs.state)),
        "cache_bytes": sizing.bytes_per_device(programs.cache),
        "context_bytes": budget.wanted_pool,
        "pool_bytes": sizing.bytes_per_device(programs.cache.pool),
        "estimated_working_bytes": budget.working,
        "estimated_compile_bytes": budget.compiling,
    }
    rows, executables = min(bucket, budget.shapes.limits.row_buckets.sizes[-1]), []
    with compiling_for(sm):
        for name in names:
            own, program = (drafting[0], "forward") if name == "draft" else (programs, name)
            full_name = {"forward": f"forward_{bucket}"}.get(program, program)
            lowered = own.lowerings()[f"sample_{name}_{rows}" if name in XLA_VARIANTS else full_name].lower()
            options = compiling.compiler_options("none" if args.enforce_eager else "step")
            compiled, launches = compile_with_launches(lowered, options)
            executables.append(compiled)
            report[name] = describe(compiled, weight_sizes) | launches
    print(json.dumps(report | {"working_bytes": sizing.working_bytes(executables)}))


def compile_with_launches(lowered, options):
    """Also describes what the host launches, such as kCommandBuffer for a CUDA graph, or kWhile."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(options | {"xla_dump_to": folder, "xla_dump_emitter_re": "none"})
        # There is a second listing only if XLA has made some graph.
        listing = max(Path(folder).glob("*.thunk_sequence*.txt"), key=lambda path: len(path.name)).read_text()
    return compiled, {
        "launches": re.findall(r"(?m)^\d+: (k\w+)", listing),
        "slices_by_the_host": listing.count("kDynamicSliceFusion"),
    }


def _bytes_of(text):
    arrays = re.findall(r"\b(?:[fsu]|bf)(\d+)\w*\[([\d,]+)\]", text)
    return sum(int(bits) * math.prod(map(int, shape.split(","))) // 8 for bits, shape in arrays)


def describe(compiled, weight_sizes):
    text, memory = compiled.as_text(), compiled.memory_analysis()
    outside_fusions = re.sub(r"(?ms)^%(fused|wrapped|gemm_fusion)\S* .*?^}", "", text)
    made = re.findall(r"= (?:bf16|f16|u8|s8)\[([\d,]+)\]\S* (?:copy|transpose|fusion|dynamic-slice)\(", outside_fusions)
    matmul_signatures = re.findall(r"(?m)^%\S+ (\(.*)\{\n(?:  .*\n)*?  .* dot\(", text)
    sorted_shapes = re.findall(r'= \(?\w+\[([\d,]+)\].*(?: sort\(|custom_call_target="[^"]*(?i:sort))', text)
    return {
        "largest_matmul_bytes": max(map(_bytes_of, matmul_signatures), default=0),
        "largest_sort": max((math.prod(map(int, shape.split(","))) for shape in sorted_shapes), default=0),
        "argument_bytes": memory.argument_size_in_bytes,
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


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    config, sm, gpu, bucket, names, *flags = sys.argv[1:]
    add_flags(parser := argparse.ArgumentParser(), EngineArgs)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config, f"{folder}/config.json")
        main(
            engine_args(parser.parse_args([folder, *flags])),
            int(sm),
            read_card(gpu).memory,
            int(bucket),
            names.split(","),
        )
