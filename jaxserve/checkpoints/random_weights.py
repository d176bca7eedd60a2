"""Weights made up on the devices, for benchmarks, of a size that keeps activations finite."""

import math
from collections.abc import Callable
from functools import cache
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxserve.checkpoints.packing import in_kernel_layout, plain_stacks
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import Vector, find_modules
from jaxserve.pallas_kernels.matmul.matrix import Code

_LARGEST_CODE = {"int4": 8, "fp4": 6, "int8": 128, "fp8": 240, "nvfp4": 6}
_E4M3_ONE = 0x38


def randomise_weights(model: Decoder) -> None:
    seeds = count()

    def draw(abstract: jax.ShapeDtypeStruct, lowest: float, highest: float, code: Code | None = None) -> jax.Array:
        return _maker(abstract, code)(next(seeds) * 1_000_003 % 2**31, float(lowest), float(highest))

    for vector in find_modules(model, Vector):
        vector.stack.set_value(draw(vector.stack.get_value(), 0.9, 1.1))
    for matrices in find_modules(model, Matrices):
        for part, abstract in plain_stacks(matrices).items():
            plain = draw(abstract, *_ranges(matrices)[part], matrices.form.code if part == "values" else None)
            getattr(matrices, part).set_value(in_kernel_layout(matrices, part, plain))
        if matrices.permutation is not None:
            matrices.permutation.set_value(draw(matrices.permutation.get_value(), 0, matrices.num_inputs - 1))


def _ranges(matrices: Matrices) -> dict[str, tuple[float, float]]:
    size, code = matrices.num_inputs**-0.5, matrices.form.code
    if code is None:
        return {"values": (-size, size)}
    step = size / _LARGEST_CODE[code]
    constants = {
        "scales": {"fp4": 127 + math.log2(step), "nvfp4": _E4M3_ONE}.get(code, step),
        "zeros": 8 if code == "int4" else 0,
        "output_scales": step,
        "input_scale": 8 / _LARGEST_CODE[code],
    }
    values = (-128, 128) if code == "int8" else (0, 256)
    return {"values": values} | {part: (value, value) for part, value in constants.items()}


@cache
def _maker(abstract: jax.ShapeDtypeStruct, code: Code | None) -> Callable[[int, float, float], jax.Array]:
    def make(seed: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        # A hash of the indices fuses into the one write, where jax.random would need the array's size again.
        noise = seed.astype(np.uint32)
        for axis in range(abstract.ndim):
            noise = (noise + lax.broadcasted_iota(np.uint32, abstract.shape, axis)) * np.uint32(0x9E3779B1)
            noise = (noise ^ noise >> 15) * np.uint32(0x85EBCA6B)
        values = (lowest + (noise >> 8).astype(np.float32) / 2**24 * (highest - lowest)).astype(abstract.dtype)
        if code == "fp8":
            return values & 0xF7  # Without this bit, none is a NaN.
        if code == "int4":  # -8 becomes 0. Weights whose mean is not 0 would drown the context in one direction.
            values |= jnp.where(values & 0x0F == 0, np.uint8(0x08), 0)
            values |= jnp.where(values & 0xF0 == 0, np.uint8(0x80), 0)
        return values

    return jax.jit(make, out_shardings=abstract.sharding)
