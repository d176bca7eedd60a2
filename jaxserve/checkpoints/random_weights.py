"""Weights made up on the devices, for benchmarks, of a size that keeps activations finite."""

import math
from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxserve.models.decoder import Decoder
from jaxserve.models.linear import Matrices
from jaxserve.models.weights import Vector, find_modules

_LARGEST_CODE = {"int4": 8, "fp4": 6, "int8": 128, "fp8": 240}


def randomise_weights(model: Decoder) -> None:
    ranges: list[tuple[object, float, float]] = [(vector.stack, 0.9, 1.1) for vector in find_modules(model, Vector)]
    for matrices in find_modules(model, Matrices):
        size, code = matrices.num_inputs**-0.5, matrices.scheme.code if matrices.scheme else None
        if code is None:
            ranges.append((matrices.values, -size, size))
            continue
        scale = 127 + math.log2(size / _LARGEST_CODE[code]) if code == "fp4" else size / _LARGEST_CODE[code]
        zero = 8 if code == "int4" else 0
        ranges += [
            (matrices.values, -128, 127) if code == "int8" else (matrices.values, 0, 255),
            (matrices.scales, scale, scale),
            (matrices.zeros, zero, zero),
            (matrices.permutation, 0, matrices.num_inputs - 1),
        ]
    for seed, (variable, lowest, highest) in enumerate(ranges):
        if isinstance(variable, nnx.Param):
            variable.set_value(_maker(variable.get_value())(seed * 1_000_003 % 2**31, float(lowest), float(highest)))


@cache
def _maker(abstract: jax.ShapeDtypeStruct) -> Callable[[int, float, float], jax.Array]:
    def make(seed: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        # A hash of the indices fuses into the one write, where jax.random would need the array's size again.
        noise = seed.astype(np.uint32)
        for axis in range(abstract.ndim):
            noise = (noise + lax.broadcasted_iota(np.uint32, abstract.shape, axis)) * np.uint32(0x9E3779B1)
            noise = (noise ^ noise >> 15) * np.uint32(0x85EBCA6B)
        values = (lowest + (noise >> 8).astype(np.float32) / 2**24 * (highest - lowest)).astype(abstract.dtype)
        # Random bytes lose one bit, so that none is an 8-bit float's NaN.
        return jnp.where(lowest < highest, values & 0xF7, values) if abstract.dtype == np.uint8 else values

    return jax.jit(make, out_shardings=abstract.sharding)
