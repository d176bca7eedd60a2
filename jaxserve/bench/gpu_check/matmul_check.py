"""Checks and times the matmul kernel on this machine's device. Each finding is printed as a line of JSON.

It is a process of its own, since a wrong kernel can crash or hang it. On a CPU it rehearses with the XLA fallback.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.bench.peaks import best_seconds
from jaxserve.pallas_kernels.matmul.examples import random_matrix
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import Code, Matrix, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul

_LAYERS = 4
"""Taken in turns, so that no product finds its weights in the L2 cache."""
_TURNS = 32


@dataclass(frozen=True, kw_only=True)
class Case:
    model: str
    code: Code | None
    outputs: int
    inputs: int
    group_size: int | None = None
    zeros: bool = False
    dtype: Any = jnp.bfloat16
    rows: int = 1
    """For each matrix."""
    experts: int = 0
    """If any, the product is grouped. Each has a tile, and as many tiles again are unused."""


_AWQ = Case(model="Qwen2.5-32B", code="int4", outputs=5120, inputs=27648, group_size=128, zeros=True)
CASES = (
    _AWQ,
    replace(_AWQ, rows=32, dtype=jnp.float16),
    replace(_AWQ, rows=2048),
    Case(model="GLM-4-9B / 2", code="int8", outputs=4096, inputs=6848, rows=16),
    Case(model="Mistral Large / 4", code="fp8", outputs=14336, inputs=12288, rows=64),
    Case(model="Mixtral 8x22B / 8", code=None, outputs=4096, inputs=6144, rows=128, experts=8),
    Case(model="Qwen3-Next", code="int4", outputs=1024, inputs=2048, group_size=32, rows=8, experts=128),
    Case(model="gpt-oss", code="fp4", outputs=2880, inputs=2880, group_size=32, rows=8, experts=16),
)
REHEARSAL = replace(CASES[-1], outputs=64, inputs=128, experts=2)


def measure(case: Case, kernel: XlaMatmul, fallback: XlaMatmul) -> dict[str, Any]:
    """The kernel is timed only if it matches its fallback. `dense` has as many weights, unpacked and ungrouped."""
    count = max(case.experts, 1)
    form = {"inputs": case.inputs, "dtype": case.dtype}
    packing = {"group_size": case.group_size, "zeros": case.zeros}
    matrix = random_matrix(case.code, stack=_LAYERS * count, outputs=case.outputs, **form, **packing)
    shape = (2 * case.experts, case.rows) if case.experts else (case.rows,)
    inputs = jnp.asarray(np.random.default_rng(0).standard_normal((*shape, case.inputs), np.float32), case.dtype)
    ours, fallbacks = (_in_turns(one, inputs, matrix, case.experts) for one in (kernel, fallback))
    got, expected = (np.asarray(run(), np.float32)[: case.experts or None] for run in (ours, fallbacks))
    if not np.allclose(got, expected, rtol=0.03, atol=0.03):
        return {"problem": f"it differs from its fallback by up to {np.abs(got - expected).max():.3g}"}
    plain = random_matrix(None, stack=_LAYERS, outputs=count * case.outputs, **form)
    dense = _in_turns(fallback, inputs[0] if case.experts else inputs, plain, 0)
    seconds = {"ours": best_seconds(ours), "xla_twin": best_seconds(fallbacks), "dense": best_seconds(dense)}
    per_second = _TURNS / seconds["ours"]
    return {f"{name}_us": 1e6 * value / _TURNS for name, value in seconds.items()} | {
        "gb_per_s": sum(part.nbytes for part in jax.tree.leaves(matrix)) / _LAYERS * per_second / 1e9,
        "tflop_per_s": 2 * count * case.rows * case.outputs * case.inputs * per_second / 1e12,
    }


def _in_turns(kernel: XlaMatmul, inputs: Array, matrix: Matrix, experts: int) -> Callable[[], Array]:
    """A program that multiplies by one layer after another, as a step does, and returns the last result."""

    def multiply(inputs: Array, matrix: Matrix, turn: Array, _: Array) -> Array:
        layer = turn % _LAYERS
        if not experts:
            return kernel(inputs, matrix, layer, result_dtype=inputs.dtype)
        tiles = RowTiles(matrices=layer * experts + jnp.arange(len(inputs)) % experts, num_used=jnp.int32(experts))
        return kernel.grouped(inputs, matrix, tiles, result_dtype=inputs.dtype)

    def run(inputs: Array, matrix: Matrix) -> Array:
        nothing = jnp.zeros((*inputs.shape[:-1], matrix.values.shape[1]), inputs.dtype)
        return lax.fori_loop(0, _TURNS, partial(multiply, inputs, matrix), nothing)

    return partial(jax.jit(run), inputs, matrix)


def main() -> None:
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    fallback = XlaMatmul()
    kernel = fallback if on_cpu else PallasMatmul(compute_capability=int(device.compute_capability.replace(".", "")))
    if isinstance(kernel, PallasMatmul) and (reason := kernel.unsupported(dtype=jnp.bfloat16)):
        raise SystemExit(reason)
    for case in (REHEARSAL,) if on_cpu else CASES:
        finding = {"model": case.model, "code": case.code, "rows": case.rows, "experts": case.experts or None}
        try:
            finding |= measure(case, kernel, fallback)
        except Exception as error:
            finding["problem"] = f"it failed with {type(error).__name__}: {str(error)[:300]}"
        print(json.dumps(finding), flush=True)


if __name__ == "__main__":
    main()
