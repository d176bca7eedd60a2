"""The XLA matmul against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.pallas_kernels.matmul.examples import random_matrix
from jaxserve.pallas_kernels.matmul.matrix import RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul, unpack
from tests.pallas_kernels.matmul.matmul_cases import decode, every_code, random_rows


@pytest.mark.parametrize(
    ("code", "zeros"),
    [("int4", False), ("int4", True), ("int8", False), ("int8", True), ("fp8", False), ("fp4", False)],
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
