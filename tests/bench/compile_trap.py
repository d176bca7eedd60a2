"""Prints the PTX of the kernel that gpu_check faults a device with, compiled for an absent GPU."""

import os
import sys

import jax

from jaxserve.bench.gpu_check.probed_core import trapping_kernel
from jaxserve.models.sharding import make_mesh
from tests.gpu_support import absent_gpus, compiling_for

if __name__ == "__main__":
    os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    jax.config.update("jax_platforms", "cpu")
    sm = int(sys.argv[1])
    value = jax.ShapeDtypeStruct((128,), "float32", sharding=jax.NamedSharding(make_mesh(absent_gpus(sm)), jax.P()))
    with compiling_for(sm):
        jax.jit(trapping_kernel).lower(value).compile()
