"""Runs each GPU kernel beside its XLA fallback, at a model's own shapes, and says how they differ, if they do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.backend import defaults_for
from jaxserve.models.layers.linear import Matrices
from jaxserve.pallas_kernels.attention.examples import example_step
from jaxserve.pallas_kernels.attention.kernel import PallasAttention, XlaAttention
from jaxserve.pallas_kernels.matmul.examples import random_stack
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.runtime.startup.comparison import difference, guarded

# Each sequence's tokens in the step, and its context. Few long decodes and a mixed batch take different paths.
_CHECKED_STEPS = ([(1, 1500), (1, 1)], [(1, 17), (1, 300), (70, 70), (3, 40), (150, 421)])
_CHECKED_ROWS = (8, 256)


def fallback_for(device: jax.Device) -> XlaAttention:
    return XlaAttention(blocking=defaults_for(device).attention_blocking)


def pallas_for(device: jax.Device) -> PallasAttention | None:
    """None unless the device is an NVIDIA GPU."""
    if device.platform == "gpu" and "." in device.compute_capability:
        return PallasAttention(compute_capability=int(device.compute_capability.replace(".", "")))
    return None


def find_problem(
    kernel: XlaAttention | PallasAttention,
    fallback: XlaAttention,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: bool = False,
    **shape: Any,
) -> str | None:
    """Why `kernel` cannot stand in for `fallback` at this shape, if there is a reason."""
    options = {"scale": shape["head_dim"] ** -0.5, "window": window, "softcap": softcap}
    options["sinks"] = np.linspace(0, 6, shape["kv_heads"] * shape["group"], dtype=np.float32) if sinks else None

    def check() -> str | None:
        if reason := kernel.unsupported(**{key: shape[key] for key in shape.keys() - {"kv_heads", "group"}}):
            return reason
        steps = (example_step(lengths, **shape) for lengths in _CHECKED_STEPS)
        return next(
            filter(None, (_compare(partial(kernel, **options), partial(fallback, **options), *s) for s in steps)), None
        )

    return guarded(check)


def find_matmul_problem(kernel: XlaMatmul, fallback: XlaMatmul, stacks: list[Matrices]) -> str | None:
    """The same, for one device's share of each of these stacks."""

    def check() -> str | None:
        for is_grouped, dtype, form in dict.fromkeys(
            (bool(stack.source.scope.experts), stack.source.scope.layout.dtype, stack.form) for stack in stacks
        ):
            if isinstance(kernel, PallasMatmul) and (reason := kernel.unsupported(dtype=dtype)):
                return reason
            matrix = random_stack(kernel.form_in_use(form), 2)
            for rows in _CHECKED_ROWS:
                shape = (2, kernel.tile_height(rows), matrix.num_inputs) if is_grouped else (rows, matrix.num_inputs)
                inputs = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
                at = RowTiles(matrices=jnp.array([1, 0]), num_used=jnp.int32(2)) if is_grouped else jnp.int32(1)
                got, expected = (
                    partial(k.grouped if is_grouped else k, result_dtype=dtype) for k in (kernel, fallback)
                )
                if problem := _compare(got, expected, inputs, matrix, at):
                    return problem
        return None

    return guarded(check)


def _compare(kernel: Callable[..., Any], fallback: Callable[..., Any], *arguments: Any) -> str | None:
    return difference(jax.jit(kernel)(*arguments), jax.jit(fallback)(*arguments), 0.03)
