"""Compiles what the GPU check times, with each change that it tries in the default tiles, for an absent H100."""

import json
import os
import re
from functools import partial

import jax

from jaxserve.bench.gpu_check.kernel_check import LLAMA_8B, changed, changes, through_layers
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention.examples import example_step
from jaxserve.pallas_kernels.attention.gpu_tiles import default_tiles
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from tests.gpu_support import absent_gpus, compile_with_log, compiling_for

if __name__ == "__main__":
    os.environ.update(MOSAIC_GPU_DUMP_PTXAS="1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    on_gpu = jax.NamedSharding(make_mesh(absent_gpus(90, 1)), jax.P())
    step = example_step([(1, 40), (600, 600)], **LLAMA_8B)
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_gpu), step)
    tiles = default_tiles(compute_capability=90, head_dim=LLAMA_8B["head_dim"])
    spills = {}
    with compiling_for(90):
        for part, change in changes(tiles):
            kernel = PallasAttention(compute_capability=90, tiles=changed(tiles, part, change))
            _, log = compile_with_log(jax.jit(partial(through_layers, kernel, 2)).lower(*arguments))
            spills[f"{part} {change}"] = [int(count) for count in re.findall(r"(\d+) bytes spill stores", log)]
    print(json.dumps(spills))
