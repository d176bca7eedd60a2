"""Runs each GPU kernel beside its XLA fallback, at a model's own shapes, and says how they differ, if they do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.backend import defaults_for
from jaxserve.models.layers.linear import Matrices
from jaxserve.pallas_kernels.attention.examples import example_step, with_pictures
from jaxserve.pallas_kernels.attention.kernel import PallasAttention, XlaAttention
from jaxserve.pallas_kernels.matmul.examples import random_stack
from jaxserve.pallas_kernels.matmul.gpu_tiles import dense_is_cheap
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import MatrixForm, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.runtime.startup.comparison import difference, guarded

# Each sequence's tokens in the step, and its context.
_CHECKED_STEP = [(1, 1500), (1, 1), (1, 17), (70, 70), (3, 40), (150, 1421)]
# Tiles and their height. The inputs of a low product are split between blocks, and those of a high one never are.
_CHECKED_TILES = ((2, 8), (8, 128))
_CHECKED_ROWS = (8, 1024)
_MOST_CHECKED_OUTPUTS = 32768
_FIRST_JAX_TO_READ_STACKS = (0, 12, 1)
"""Before it, XLA copies a layer's matrix out of its stack for every product."""


def fallback_for(device: jax.Device) -> XlaAttention:
    return XlaAttention(blocking=defaults_for(device).attention_blocking)


def pallas_for(device: jax.Device) -> PallasAttention | None:
    """None unless the device is an NVIDIA GPU."""
    if device.platform == "gpu" and "." in device.compute_capability:
        return PallasAttention(compute_capability=int(device.compute_capability.replace(".", "")))
    return None


def pallas_matmul(compute_capability: int, dense_matmul: str) -> PallasMatmul:
    is_better = jax.__version_info__ < _FIRST_JAX_TO_READ_STACKS or dense_is_cheap(compute_capability)
    dense = is_better if dense_matmul == "auto" else dense_matmul == "pallas"
    return PallasMatmul(compute_capability=compute_capability, dense=dense)


def find_problem(
    kernel: XlaAttention | PallasAttention,
    fallback: XlaAttention,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    value_dim: int | None = None,
    is_two_way: bool = False,
    **shape: Any,
) -> str | None:
    """Why `kernel` cannot stand in for `fallback` at this shape, if there is a reason."""
    options = {"scale": shape["head_dim"] ** -0.5, "window": window, "softcap": softcap, "value_dim": value_dim}
    options["sinks"] = np.linspace(0, 6, shape["kv_heads"] * shape["group"], dtype=np.float32) if sinks else None

    def check() -> str | None:
        if reason := kernel.unsupported(**{key: shape[key] for key in shape.keys() - {"kv_heads", "group", "planes"}}):
            return reason
        *arrays, batch = example_step(_CHECKED_STEP, **shape)
        step = *arrays, with_pictures(batch) if is_two_way else batch
        expected = partial(fallback, **options)
        # So few tiles are split and merged. Those of a large step are not.
        variants = [kernel, replace(kernel, splits=False)] if isinstance(kernel, PallasAttention) else [kernel]
        problems = (_compare(partial(variant, **options), expected, *step) for variant in variants)
        return next(filter(None, problems), None)

    return guarded(check)


def matmul_cases(kernel: PallasMatmul, stacks: list[Matrices]) -> list[dict[str, Any]]:
    """The arguments of `find_matmul_problem`, for one device's share of each stack that the kernel takes."""
    cases: list[dict[str, Any]] = []
    for stack in stacks:
        form = kernel.form_in_use(stack.form)
        is_grouped = bool(stack.source.scope.experts)
        narrower = replace(form, outputs=min(form.outputs, _MOST_CHECKED_OUTPUTS))
        case = {"form": narrower, "is_grouped": is_grouped, "dtype": stack.layout.dtype}
        if kernel.takes(form, is_grouped=is_grouped) and case not in cases:
            cases.append(case)
    return cases


def find_matmul_problem(
    kernel: XlaMatmul, fallback: XlaMatmul, *, form: MatrixForm, is_grouped: bool, dtype: Any
) -> str | None:
    """The same as `find_problem`, for products with matrices in this form."""

    def check() -> str | None:
        if isinstance(kernel, PallasMatmul) and (reason := kernel.unsupported(dtype=dtype)):
            return reason
        matrix = random_stack(form, 2)
        got, expected = (
            partial(each.grouped if is_grouped else each, result_dtype=dtype) for each in (kernel, fallback)
        )
        for rows in _CHECKED_TILES if is_grouped else [(count,) for count in _CHECKED_ROWS]:
            inputs = np.random.default_rng(0).standard_normal((*rows, form.inputs), np.float32).astype(dtype)
            tiles = RowTiles(matrices=jnp.arange(1, rows[0] + 1) % 2, num_used=jnp.int32(rows[0]))
            problem = _compare(got, expected, inputs, matrix, tiles if is_grouped else jnp.int32(1))
            if problem:
                return problem
        return None

    return guarded(check)


def _compare(kernel: Callable[..., Any], fallback: Callable[..., Any], *arguments: Any) -> str | None:
    return difference(jax.jit(kernel)(*arguments), jax.jit(fallback)(*arguments), 0.03)
