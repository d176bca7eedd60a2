"""Compile the GPU matmul kernel to machine code, without a GPU, and print what it needs as JSON.

    python -m tests.pallas_kernels.matmul.compile_matmul_gpu 86 code=int4,zeros=1 code=fp8,group_size=0,rows=2048

The first argument is the architecture. Each other is one compilation, given as changes to `Variant`'s defaults.
"""

import json
import os
import re
import sys
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.pallas_kernels.matmul.examples import random_matrix
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import RowTiles
from tests.gpu_support import absent_gpus, compile_with_log, compiling_for

INSTRUCTION = r"\b(wgmma|mma)\S*\.sync\.aligned\.m\S*?\.[fs]32\.(\w+)"
"""Its name, and its operands' type."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    code: str = "int4"
    """Or "plain"."""
    stack: int = 512
    outputs: int = 5120
    inputs: int = 5120
    group_size: int = 128
    """0 for whole rows."""
    zeros: int = 0
    activations: str | None = None
    wgmma: int = 1
    rows: int = 1
    tiles: int = 0
    """Makes the product a grouped one, with `rows` in each tile."""
    dtype: str = "bfloat16"
    scales: str | None = None
    result: str | None = None


def lower(sm, variant):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(absent_gpus(sm)), "gpu"), jax.P())

    def array(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    names = "stack", "outputs", "inputs", "group_size", "zeros", "activations"
    sizes = {name: getattr(variant, name) for name in names}
    code = None if variant.code == "plain" else variant.code
    matrix = jax.eval_shape(partial(random_matrix, code, **sizes, dtype=variant.scales or variant.dtype))
    matrix = jax.tree.map(lambda part: array(*part.shape, dtype=part.dtype), matrix)
    multiply = PallasMatmul(compute_capability=sm, dense=True, wgmma=bool(variant.wgmma))
    rows, index = (variant.rows,), array()
    if variant.tiles:
        multiply, rows = multiply.grouped, (variant.tiles, variant.rows)
        index = RowTiles(matrices=array(variant.tiles), num_used=array())
    multiply = jax.jit(partial(multiply, result_dtype=variant.result or variant.dtype))
    with compiling_for(sm):
        return multiply.lower(array(*rows, variant.inputs, dtype=variant.dtype), matrix, index)


def measure(sm, variant):
    compiled, log = compile_with_log(lower(sm, variant))
    row_bytes = variant.inputs * {"plain": 4, "int8": 2, "fp8": 2}.get(variant.code, 1) // 2
    return {
        "targets": sorted(set(re.findall(r"\.target sm_(\d+)", log))),
        "registers": [int(count) for count in re.findall(r"Used (\d+) registers", log)],
        "spilled_bytes": [int(count) for count in re.findall(r"stack frame, (\d+) bytes spill stores", log)],
        "loads": sorted(set(re.findall(r"cp\.async\.(?:ca|cg|bulk\.tensor)", log))),
        "instructions": sorted({" ".join(found) for found in re.findall(INSTRUCTION, log)}),
        "asked_registers": [int(count) for count in re.findall(r"setmaxnreg\S+ (\d+)", log)],
        "warnings": re.findall(r"ptxas warning.*|Potential Performance Loss.*", log),
        "rounds_before_adding": bool(re.search(r"fma\.rn\.f32.*, 0f00000000;", log)),
        "argument_bytes": compiled.memory_analysis().argument_size_in_bytes,
        "wide_row_offsets": bool(
            re.search(rf"(mul|mad)\.(wide\.[su]32|lo\.s64)\s.*, ({row_bytes}|{8 * row_bytes})[,;]", log)
        ),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def parse(text):
    changes = (change.split("=") for change in text.split(","))
    return Variant(**{name: int(value) if value.isdigit() else value for name, value in changes})


def main(sm, *variants):
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    print(json.dumps({text: measure(int(sm), parse(text)) for text in variants}))


if __name__ == "__main__":
    main(*sys.argv[1:])
