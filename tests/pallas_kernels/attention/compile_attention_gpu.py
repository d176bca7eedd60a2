"""Compile the GPU attention kernel to machine code, without a GPU, and print what it needs as JSON.

    python -m tests.pallas_kernels.attention.compile_attention_gpu 86 head_dim=128 head_dim=64,window=4096,tokens=64

The first argument is the architecture. Each other is one compilation, given as changes to `Variant`'s defaults.
A kernel that two compilations share is compiled once, and appears only in the first one's report.
"""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.gpu import paged_attention
from jaxserve.pallas_kernels.attention.gpu_tiles import default_tiles
from jaxserve.pallas_kernels.attention.pool_types import FP8
from tests.gpu_support import absent_gpus, compile_with_log, compiling_for

LAYERS, POOL_BYTES = 32, 64 * 10**9
LOADS = r"(cp\.async\.(?:ca|cg|bulk\.tensor))(?:\.\dd(\.shared::\w+))?"


@dataclass(frozen=True, kw_only=True)
class Variant:
    tokens: int = 2048
    group: int = 4
    head_dim: int = 128
    value_dim: int | None = None
    """For a pool of latents."""
    kv_heads: int = 8
    page_size: int = 16
    window: int | None = None
    softcap: int | None = None
    sinks: int = 0
    two_way: int = 0
    float16: int = 0
    fp8: int = 0
    wgmma: int = 1
    keys: int | None = None
    prefill_rows: int | None = None
    prefill_stages: int | None = None


def lower(sm, variant):
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(absent_gpus(sm)), "gpu"), jax.P())

    def array(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    dtype, sequences = jnp.float16 if variant.float16 else jnp.bfloat16, min(variant.tokens, 256)
    page = (1 if variant.value_dim else 2, variant.kv_heads, variant.page_size, variant.head_dim)
    pool_dtype = FP8 if variant.fp8 else jnp.dtype(dtype)
    pool = array(LAYERS, POOL_BYTES // (pool_dtype.itemsize * LAYERS * int(np.prod(page))), *page, dtype=pool_dtype)
    queries = array(variant.tokens, variant.kv_heads * variant.group, variant.head_dim, dtype=dtype)
    batch = RaggedBatch(
        query_starts=array(sequences + 1),
        context_lengths=array(sequences),
        slots=array(sequences),
        page_table=array(256, 8192),
        num_sequences=array(),
        num_decodes=array(),
        two_way=array(sequences, 2) if variant.two_way else None,
    )
    kinds = {"fp8": variant.fp8, "latent": bool(variant.value_dim), "wgmma": variant.wgmma}
    tiles = default_tiles(compute_capability=sm, head_dim=variant.head_dim, **kinds)
    rows, stages = variant.prefill_rows or tiles.prefill.rows, variant.prefill_stages or tiles.prefill.stages
    tiles = replace(tiles, keys=variant.keys or tiles.keys, prefill=replace(tiles.prefill, rows=rows, stages=stages))
    options = {"window": variant.window, "softcap": variant.softcap, "value_dim": variant.value_dim}
    attend = partial(paged_attention, scale=0.1, **options, compute_capability=sm, tiles=tiles)
    sinks = array(queries.shape[1], dtype=jnp.float32) if variant.sinks else None
    with compiling_for(sm):
        return jax.jit(attend).lower(queries, pool, array(), batch, sinks=sinks, slot_offset=array())


def measure(sm, variant):
    try:
        lowered = lower(sm, variant)
    except ValueError as error:
        return {"error": str(error)}
    compiled, log = compile_with_log(lowered)
    row_bytes = variant.head_dim * (1 if variant.fp8 else 2)
    return {
        "targets": sorted(set(re.findall(r"\.target sm_(\w+)", log))),
        "registers": [int(count) for count in re.findall(r"Used (\d+) registers", log)],
        "spilled_bytes": [int(count) for count in re.findall(r"stack frame, (\d+) bytes spill stores", log)],
        "loads": sorted({"".join(parts) for parts in re.findall(LOADS, log)}),
        "products": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async)", log))),
        "register_limits": sorted({int(count) for count in re.findall(r"setmaxnreg\S+ (\d+)", log)}),
        "wgmma_registers": [int(count) for count in re.findall(r"(?s)\.maxntid 384.*?Used (\d+) registers", log)],
        "warnings": re.findall(r"ptxas.*(?:warning|Performance Loss).*", log),
        "wide_row_offsets": bool(re.search(rf"mul\.wide\.s32\s+%rd\d+, %r\d+, {row_bytes};", log)),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def main(sm, *variants):
    os.environ.update(MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    reports = {}
    for text in variants:
        changes = {name: int(value) for name, value in (change.split("=") for change in text.split(","))}
        reports[text] = measure(int(sm), Variant(**changes))
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
