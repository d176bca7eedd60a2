"""The GPU matmul kernel in Pallas's interpreter, which here fails on a race or a missing wait."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.pallas_kernels.matmul import gpu as matmul_gpu
from jaxserve.pallas_kernels.matmul import gpu_unpack
from jaxserve.pallas_kernels.matmul.examples import random_matrix
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from tests.gpu_support import install_interpreter_shims, reset_interpreter
from tests.pallas_kernels.matmul.matmul_cases import decode, every_code, random_rows

# A signal cannot interrupt an interpreter that waits on a barrier for ever.
pytestmark = pytest.mark.timeout(120, method="thread")

CP_ASYNC, TMA = 86, 120
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
FALLBACK = XlaMatmul()
COMPILE_QUICKLY = {"xla_backend_optimization_level": 0}


@pytest.fixture(autouse=True)
def fresh_interpreter():
    yield
    reset_interpreter()


def kernel(sm):
    return PallasMatmul(compute_capability=sm, interpret=install_interpreter_shims())


def run(multiply, *arguments, result_dtype=F32):
    result = jax.jit(partial(multiply, result_dtype=result_dtype), compiler_options=COMPILE_QUICKLY)(*arguments)
    assert result.dtype == result_dtype
    return np.asarray(result, np.float32)


def uses_the_kernel(multiply, *arguments):
    return "multiply_tiles" in str(jax.make_jaxpr(partial(multiply, result_dtype=F32))(*arguments))


@pytest.mark.parametrize(
    ("code", "dtype", "form"),
    [
        ("int4", BF16, {"zeros": True}),
        ("int4", F16, {}),
        ("int8", BF16, {"zeros": True, "groups": 1}),
        ("int8", F16, {}),
        ("fp8", BF16, {}),
        ("fp8", F16, {"groups": 1}),
        ("fp4", BF16, {}),
        ("fp4", F16, {}),
    ],
)
def test_every_code_unpacks_to_exactly_its_number(code, dtype, form):
    matrix = every_code(code, **form)
    np.testing.assert_array_equal(run(kernel(CP_ASYNC), np.eye(64, dtype=dtype), matrix, 0), decode(matrix)[0].T)


@pytest.mark.parametrize(
    ("sm", "rows", "result_dtype", "form"),
    [
        pytest.param(CP_ASYNC, 3, BF16, {"code": "int4", "inputs": 1664, "group_size": 128, "zeros": True}, id="split"),
        pytest.param(TMA, 17, F32, {"code": "int8", "outputs": 192, "inputs": 704}, id="overlapping edges"),
        pytest.param(80, 150, BF16, {"code": "fp8", "inputs": 384, "group_size": 96, "dtype": F32}, id="two tiles"),
    ],
)
def test_a_product_matches_the_fallback(sm, rows, result_dtype, form):
    matrix = random_matrix(**{"stack": 3, "outputs": 64} | form)
    arguments = random_rows(rows, matrix.num_inputs), matrix, 1
    assert uses_the_kernel(kernel(sm), *arguments)
    result = run(kernel(sm), *arguments, result_dtype=result_dtype)
    np.testing.assert_allclose(result, run(FALLBACK, *arguments), atol=0.02, rtol=0.005)


@pytest.mark.parametrize(
    ("sm", "count", "used", "form"),
    [(TMA, 19, 17, {"code": None, "inputs": 64}), (CP_ASYNC, 3, 2, {"code": "fp4", "inputs": 192, "group_size": 32})],
)
def test_used_tiles_take_their_own_matrices_and_the_others_are_skipped(sm, count, used, form):
    matrix = random_matrix(**form, stack=5, outputs=64)
    tiles = RowTiles(matrices=(np.arange(count) * 3 + 1) % 5, num_used=np.int32(used))
    arguments = random_rows(count, 8, matrix.num_inputs), matrix, tiles
    result = run(kernel(sm).grouped, *arguments)
    np.testing.assert_allclose(result[:used], run(FALLBACK.grouped, *arguments)[:used], atol=1e-4)
    assert np.isnan(result[used:]).all()  # As the interpreter allocates them.


def test_an_index_past_the_stack_takes_its_last_matrix():
    rows, matrix, _ = one_long_tile()
    arguments = rows, matrix, RowTiles(matrices=np.array([7]), num_used=np.int32(1))
    np.testing.assert_allclose(run(kernel(TMA).grouped, *arguments), run(FALLBACK.grouped, *arguments), atol=1e-4)


@pytest.fixture
def traced_afresh():
    matmul_gpu.multiply_tiles.clear_cache()
    yield
    matmul_gpu.multiply_tiles.clear_cache()


def one_long_tile():
    matrix = random_matrix(None, stack=1, outputs=64, inputs=384)
    return random_rows(1, 8, 384), matrix, RowTiles(matrices=np.array([0]), num_used=np.int32(1))


@pytest.mark.usefixtures("traced_afresh")
def test_the_interpreter_shows_a_missing_fence(monkeypatch):
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    with pytest.raises(jax.errors.JaxRuntimeError, match="race"):
        run(kernel(TMA).grouped, *one_long_tile())


@pytest.mark.usefixtures("traced_afresh")
def test_the_interpreter_shows_a_cp_async_wait_that_is_one_copy_short(monkeypatch):
    wait = plgpu.wait_gmem_to_smem
    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", lambda allowed: wait(allowed + 1 if allowed else 0))
    assert np.isnan(run(kernel(CP_ASYNC).grouped, *one_long_tile())).all()


@pytest.mark.usefixtures("traced_afresh")
def test_the_interpreter_refuses_a_view_that_would_move_bytes_between_threads(monkeypatch):
    tiling = plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,)))
    swapped_lanes = plgpu.Layout.TILED(tiling, warp_dims=(-7,), lane_dims=(-2, -3), vector_dim=-1)
    monkeypatch.setattr(gpu_unpack, "WORDS", swapped_lanes)
    with pytest.raises(AssertionError, match="would move"):
        run(kernel(CP_ASYNC), random_rows(1, 64), every_code("int4"), 0)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [({"outputs": 40}, BF16), ({"inputs": 96}, BF16), ({"group_size": 16}, BF16), ({}, F32), ({"code": None}, BF16)],
)
def test_other_products_go_to_the_fallback(change, dtype):
    matrix = jax.eval_shape(
        partial(random_matrix, **{"code": "int4", "stack": 1, "outputs": 64, "inputs": 64} | change)
    )
    arguments = random_rows(2, matrix.num_inputs, dtype=dtype), matrix, 0
    ours, fallbacks = (jax.make_jaxpr(partial(one, result_dtype=F32))(*arguments) for one in (kernel(TMA), FALLBACK))
    assert str(ours) == str(fallbacks)


def test_rows_of_the_wrong_width_are_refused():
    with pytest.raises(ValueError, match="takes 64 inputs, and these rows have 128"):
        run(kernel(TMA), random_rows(1, 128), every_code("int4"), 0)


def test_an_unsupported_type_or_card_is_named():
    assert PallasMatmul(compute_capability=80).unsupported(dtype=F16) is None
    assert PallasMatmul(compute_capability=80).unsupported(dtype=F32).endswith("not float32.")
    assert PallasMatmul(compute_capability=75).unsupported(dtype=F16).endswith("not sm_75.")
