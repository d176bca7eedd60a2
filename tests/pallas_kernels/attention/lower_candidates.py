"""Lowers what the GPU check times, with each of its candidate tiles, for an absent H100."""

from functools import partial

import jax

from jaxserve.bench.gpu_check.kernel_check import LLAMA_8B, candidates, through_layers
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention.examples import example_step
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from tests.gpu_support import absent_gpus, compiling_for

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    on_gpu = jax.NamedSharding(make_mesh(absent_gpus(90, 1)), jax.P())
    step = example_step([(1, 40), (100, 100)], **LLAMA_8B)
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=on_gpu), step)
    with compiling_for(90):
        for part, _, kernel in candidates(PallasAttention(compute_capability=90)):
            assert "mosaic_gpu" in jax.jit(partial(through_layers, kernel, 2)).lower(*arguments).as_text()
            print(part)
