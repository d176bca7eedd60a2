"""Sets a process up as a GPU's core does, and compiles the recurrences with graphs that only XLA_FLAGS asks for."""

import json
import os
import runpy
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src import xla_bridge

from jaxserve.models.backend import GPU
from jaxserve.models.sharding import make_mesh
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.recurrence.tiles import Tokens
from jaxserve.runtime import process
from jaxserve.runtime.startup import compiling, devices

TOKENS, SLOTS, HEADS, SIZE = 192, 128, 2, 16


def import_as_a_standby():
    with mock.patch.object(devices, "nvidia_driver", lambda: 580), mock.patch.object(process, "main") as main:
        runpy.run_module("jaxserve.runtime", run_name="__main__")
        main.call_args.args[0]()
    return {
        "has_opened_devices": xla_bridge.backends_are_initialized(),
        "mosaic_runtime": os.environ.get("MOSAIC_GPU_RUNTIME_LIB_PATH"),
    }


def compile_the_recurrences():
    from tests.gpu_support import absent_gpus  # Not sooner, since it imports Mosaic.
    from tests.runtime.compile_step import compile_with_launches, describe

    on_gpu = jax.NamedSharding(make_mesh(absent_gpus(90)), jax.P())

    def array(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=on_gpu)

    def step(batch, positions, vectors, scalars, matrices):
        recurrence = GPU.recurrence.for_step(batch, positions)
        tokens = Tokens(vectors, vectors, vectors, scalars, scalars)
        outputs, matrices = recurrence.delta_rule(tokens, matrices, 1)
        return recurrence.mamba(tokens._replace(values=outputs), scalars[0], matrices, 0)

    batch = RaggedBatch(
        query_starts=array(SLOTS + 1),
        context_lengths=array(SLOTS),
        slots=array(SLOTS),
        page_table=array(SLOTS, 1),
        num_sequences=array(),
        num_decodes=array(),
    )
    shapes = (TOKENS, HEADS, SIZE), (TOKENS, HEADS), (2, SLOTS, HEADS, SIZE, SIZE)
    lowered = jax.jit(step).lower(batch, array(TOKENS), *(array(*shape, dtype=jnp.float32) for shape in shapes))
    compiled, launches = compile_with_launches(lowered, compiling.compiler_options("default"))
    return describe(compiled, set()) | launches


if __name__ == "__main__":
    standby = import_as_a_standby()
    devices._set_up_xla(compiling.graph_flags("step"))
    jax.config.update("jax_platforms", "cpu")
    print(json.dumps({"standby": standby, "recurrences": compile_the_recurrences()}))
