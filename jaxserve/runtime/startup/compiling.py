"""How programs are compiled for a GPU: which CUDA graphs they make, and how many fit in memory at once."""

import os
from typing import Any

from jaxserve.config import EngineArgs
from jaxserve.protocol.messages import CudaGraphs
from jaxserve.runtime.startup import cuda_driver

OLDEST_CUDA_FOR_ONE_GRAPH = (12, 9)
"""An unrolled loop is a child graph that its parent owns, which XLA refuses to record on an older driver."""

_XLA_DEFAULTS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION"
_GRAPH_OPTIONS: dict[CudaGraphs, dict[str, Any]] = {
    "step": {
        # As a program's option, the list replaces XLA's, and takes no + or -.
        "xla_gpu_enable_command_buffer": f"{_XLA_DEFAULTS},WHILE,COLLECTIVES",
        "xla_gpu_command_buffer_unroll_loops": True,
    },
    "default": {},
    "none": {"xla_gpu_enable_command_buffer": ""},
}
_UNWANTED_PASSES = (
    # It takes 80% of a card for all of it, which the pool exceeds, and would then repeat work to save a few bytes.
    "rematerialization",
    # It has the host work out where a layer's slices lie, so that a graph would be updated before every launch.
    "dynamic-slice-annotator",
)


def choose_graphs(args: EngineArgs) -> CudaGraphs:
    if args.enforce_eager:
        return "none"
    is_chosen_in_flags = "command_buffer" in os.environ.get("XLA_FLAGS", "")
    if is_chosen_in_flags or cuda_driver.cuda_version() < OLDEST_CUDA_FOR_ONE_GRAPH:
        return "default"
    return "step"


def compiler_options(graphs: CudaGraphs) -> dict[str, Any]:
    return _GRAPH_OPTIONS[graphs] | {
        # Only matmuls are tuned, so the tuner never copies a cache, and all hosts sum a row in the same order.
        "xla_gpu_experimental_enable_fusion_autotuner": False,
        # A kernel that is fused with a slice becomes a child graph, which an older driver leaves out of its parent.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        "xla_disable_hlo_passes": ",".join(_UNWANTED_PASSES),
    }


def graph_flags(graphs: CudaGraphs) -> list[str]:
    """The same for XLA_FLAGS. As jax 0.11 loads a stored program, it makes the graphs anew, and by these alone."""
    options = _GRAPH_OPTIONS[graphs]
    return [f"--{name}={'true' if value is True else value}" for name, value in options.items()]


def compiles_at_once(room: int, bytes_for_each: int, most: int) -> int:
    """One always fits where the model does, since no weight is loaded yet."""
    return max(min(room // bytes_for_each, most), 1)
