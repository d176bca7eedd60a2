"""What a matrix stands for, worked out with NumPy and ml_dtypes alone."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jaxserve.pallas_kernels.matmul.matrix import Matrix


def decode(matrix):
    """The whole stack in float64."""
    values = np.asarray(matrix.values)
    if matrix.code is None:
        return values.astype(np.float64)
    if matrix.code in ("int4", "fp4", "nvfp4"):
        values = np.stack([values % 16, values // 16], axis=-1).reshape(*values.shape[:2], -1)
    scales = np.asarray(matrix.scales)
    if matrix.code == "fp4":
        values, scales = values.view(ml_dtypes.float4_e2m1fn), scales.view(ml_dtypes.float8_e8m0fnu)
    if matrix.code == "nvfp4":
        values, scales = values.view(ml_dtypes.float4_e2m1fn), scales.view(ml_dtypes.float8_e4m3fn)
    if matrix.code == "fp8":
        values = values.view(ml_dtypes.float8_e4m3fn)

    def for_each_input(by_group):
        return np.asarray(by_group).astype(np.float64).swapaxes(1, 2).repeat(values.shape[2] // scales.shape[1], 2)

    zeros = (8 if matrix.code == "int4" else 0) if matrix.zeros is None else for_each_input(matrix.zeros)
    weights = (values.astype(np.float64) - zeros) * for_each_input(scales)
    return weights if matrix.output_scales is None else weights * np.asarray(matrix.output_scales).swapaxes(1, 2)


def every_code(code, *, zeros=False, groups=2):
    """A matrix of 64 by 64 with each code in every part of a word. Its scales are powers of two, so nothing rounds."""
    columns = 32 if code in ("int4", "fp4", "nvfp4") else 64
    values = (np.arange(64 * columns) // 4 + np.arange(64 * columns) % 4 * 85).astype(np.uint8).reshape(1, 64, columns)
    if code == "fp8":
        values[values % 128 == 127] = 0  # NaN
    exponents = np.arange(groups * 64).reshape(1, groups, 64) % 7 - 4
    if code == "nvfp4":  # Here every finite scale is exact, subnormals included.
        scales = (np.arange(groups * 64) % 127).astype(np.uint8).reshape(exponents.shape)
        output_scales = (2.0 ** exponents[:, :1]).astype(np.float32)
        return Matrix(values=values, scales=scales, output_scales=output_scales, code=code)
    return Matrix(
        values=values.view(np.int8) if code == "int8" else values,
        scales=(exponents + 127).astype(np.uint8) if code == "fp4" else (2.0**exponents).astype(np.float32),
        zeros=np.linspace(-128, 127, groups * 64).astype(np.int8).reshape(1, groups, 64) if zeros else None,
        code=code,
    )


def random_rows(*shape, dtype=jnp.bfloat16):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)
