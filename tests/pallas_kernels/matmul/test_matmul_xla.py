"""The XLA matmul against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxserve.pallas_kernels.matmul.examples import random_matrix
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul, unpack
from tests.pallas_kernels.matmul.matmul_cases import decode, every_code, random_rows


@pytest.mark.parametrize(
    ("code", "zeros"),
    [*((code, False) for code in CODES_PER_BYTE), ("int4", True), ("int8", True)],
)
def test_every_code_unpacks_to_exactly_its_number(code, zeros):
    matrix = every_code(code, zeros=zeros)
    assert len(np.unique(matrix.values)) == (254 if code == "fp8" else 256)
    np.testing.assert_array_equal(jax.jit(unpack)(jax.tree.map(lambda part: part[0], matrix)), decode(matrix)[0])


@pytest.mark.parametrize(
    ("form", "rows", "dtype", "tolerance"),
    [
        ({"code": "int4", "group_size": 16, "zeros": True}, 1, jnp.float32, 1e-5),
        ({"code": "int4", "group_size": 16}, 7, jnp.float32, 1e-5),
        ({"code": "int4", "zeros": True}, 2, jnp.float32, 1e-5),
        ({"code": "int8", "zeros": True}, 4, jnp.float32, 1e-5),
        ({"code": "int8", "group_size": 32}, 3, jnp.float32, 1e-5),
        ({"code": "fp8", "group_size": 32}, 2, jnp.float32, 1e-5),
        ({"code": "fp8"}, 7, jnp.bfloat16, 0.02),
        ({"code": "fp4", "group_size": 32}, 60, jnp.float16, 0.003),
        ({"code": "nvfp4", "group_size": 16}, 5, jnp.bfloat16, 1e-5),
    ],
)
def test_a_product_takes_the_indexed_matrix(form, rows, dtype, tolerance):
    matrix, inputs = random_matrix(**form, stack=3, outputs=24, inputs=96), random_rows(rows, 96, dtype=dtype)
    result = jax.jit(partial(XlaMatmul(), result_dtype=jnp.float32))(inputs, matrix, 2)
    assert result.dtype == jnp.float32
    np.testing.assert_allclose(result, inputs.astype(np.float64) @ decode(matrix)[2].T, atol=tolerance)


def test_each_used_tile_takes_its_own_matrix():
    matrix, inputs = random_matrix(None, stack=3, outputs=24, inputs=96), random_rows(4, 5, 96)
    tiles = RowTiles(matrices=np.array([2, 0, 0, 1]), num_used=np.int32(3))
    result = jax.jit(partial(XlaMatmul().grouped, result_dtype=jnp.bfloat16))(inputs, matrix, tiles)
    assert (result.shape, result.dtype) == ((4, 5, 24), jnp.bfloat16)
    expected = inputs[:3].astype(np.float64) @ decode(matrix)[[2, 0, 0]].swapaxes(1, 2)
    np.testing.assert_allclose(np.asarray(result, np.float64)[:3], expected, atol=0.02)


@pytest.mark.parametrize(
    ("code", "activations", "group_size"),
    [("fp8", "static", 96), ("fp8", "dynamic", 32), ("int8", "static", 96), ("int8", "dynamic", 96)],
)
def test_w8a8_multiplies_rounded_activations_and_hides_no_fault(code, activations, group_size):
    matrix = random_matrix(code, stack=3, outputs=24, inputs=96, group_size=group_size, activations=activations)
    inputs = random_rows(9, 96, dtype=np.float32)
    inputs[0] = 0
    inputs[1, 5] = 1000
    groups = inputs.reshape(9, -1, group_size)
    scales = np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-9) / (448 if code == "fp8" else 127)
    if activations == "static":
        scales = np.asarray(matrix.input_scale)[2]
    numbers = groups / scales
    codes = (
        numbers.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn) if code == "fp8" else numbers.round().clip(-128, 127)
    )
    expected = (codes.astype(np.float64) * scales).reshape(9, 96) @ decode(matrix)[2].T
    inputs[2, 7] = np.nan
    inputs[3, 90] = -np.inf
    expected[2:4] = np.nan
    result = jax.jit(partial(XlaMatmul(), result_dtype=jnp.float32))(inputs, matrix, 2)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)
