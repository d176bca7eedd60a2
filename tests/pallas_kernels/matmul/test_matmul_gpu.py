"""The GPU matmul kernel in Pallas's interpreter, which here fails on a race or a missing wait."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.pallas_kernels.gpus import ARCHITECTURES
from jaxserve.pallas_kernels.matmul import gpu as matmul_gpu
from jaxserve.pallas_kernels.matmul import gpu_plan, gpu_unpack
from jaxserve.pallas_kernels.matmul.examples import random_matrix
from jaxserve.pallas_kernels.matmul.gpu_tiles import Tiles
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul, form_of
from jaxserve.pallas_kernels.matmul.matrix import RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from tests.gpu_support import install_interpreter_shims, reset_interpreter
from tests.pallas_kernels.matmul.matmul_cases import decode, every_code, random_rows

# A signal cannot interrupt an interpreter that waits on a barrier for ever.
pytestmark = pytest.mark.timeout(120, method="thread")

CP_ASYNC, TMA, WGMMA = 89, 120, 90
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
FALLBACK = XlaMatmul()
COMPILE_QUICKLY = {"xla_backend_optimization_level": 0}


@pytest.fixture(autouse=True)
def fresh_interpreter():
    yield
    reset_interpreter()


def kernel(sm, **options):
    return PallasMatmul(compute_capability=sm, interpret=install_interpreter_shims(), **options)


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
        ("nvfp4", BF16, {"groups": 4}),
        ("nvfp4", F16, {"groups": 4}),
    ],
)
def test_every_code_unpacks_to_exactly_its_number(code, dtype, form):
    matrix = every_code(code, **form)
    np.testing.assert_array_equal(run(kernel(CP_ASYNC), np.eye(64, dtype=dtype), matrix, 0), decode(matrix)[0].T)


FORMS = {
    "plain": {"code": None},
    "AWQ": {"code": "int4", "group_size": 128, "zeros": True},
    "int8": {"code": "int8", "zeros": True, "dtype": F32},
    "FP8": {"code": "fp8", "group_size": 128, "dtype": F32},
    "MXFP4": {"code": "fp4", "group_size": 32},
    "NVFP4": {"code": "nvfp4", "group_size": 16},
    "int8 W8A8": {"code": "int8", "activations": "dynamic", "dtype": F32},
    "int8 W8A8 in groups": {"code": "int8", "activations": "dynamic", "group_size": 128},
    "FP8 W8A8": {"code": "fp8", "activations": "static", "dtype": F32},
    "FP8 W8A8 in blocks": {"code": "fp8", "activations": "dynamic", "group_size": 128, "dtype": F32},
}
IN_THE_DEFAULT_SUITE = {
    CP_ASYNC: ("AWQ", "FP8 W8A8 in blocks"),
    TMA: ("int8 W8A8",),
    WGMMA: ("plain", "NVFP4", "FP8 W8A8 in blocks"),
}


@pytest.mark.parametrize(
    ("sm", "name"),
    [
        pytest.param(sm, name, marks=() if name in names else pytest.mark.exhaustive)
        for sm, names in IN_THE_DEFAULT_SUITE.items()
        for name in FORMS
    ],
)
def test_a_row_matches_the_fallback_and_has_equal_bits_in_any_batch(sm, name, monkeypatch):
    monkeypatch.setattr(gpu_plan, "MOST_SPLIT_ROWS", 8)
    inputs = 1664 if FORMS[name].get("group_size") == 128 else 1600  # Long chunks then overlap at the end.
    matrix = random_matrix(**FORMS[name], stack=2, outputs=128, inputs=inputs)
    ours = kernel(sm, dense=True, tiles=Tiles(stages=2 if sm == WGMMA else 3))
    planner = ours.planner(form_of(matrix), is_grouped=False)
    assert (planner.segments, planner.wgmma) == (3, sm == WGMMA)  # With two, the order of additions would not show.
    assert planner.blocking(1, 8).is_split
    assert not planner.blocking(1, 48).is_split

    rows = random_rows(45, inputs)
    assert uses_the_kernel(ours, rows, matrix, 1)
    together = run(ours, rows, matrix, 1)
    tolerance = 0.02 if name in ("AWQ", "int8", "FP8") else 1e-4  # Those round their weights to 16 bits.
    np.testing.assert_allclose(together, run(FALLBACK, rows, matrix, 1), atol=tolerance)
    np.testing.assert_array_equal(run(ours, rows[37:40], matrix, 1), together[37:40])


@pytest.mark.parametrize(
    ("sm", "rows", "form"),
    [
        pytest.param(TMA, 17, {"code": "int8", "outputs": 192, "inputs": 704}, id="overlapping edges"),
        pytest.param(80, 150, {"code": "fp8", "inputs": 384, "group_size": 96, "dtype": F32}, id="two tiles"),
        pytest.param(WGMMA, 70, FORMS["AWQ"] | {"outputs": 320, "inputs": 384}, id="wide blocks that overlap"),
    ],
)
def test_a_product_of_awkward_shape_matches_the_fallback(sm, rows, form, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, sm, replace(ARCHITECTURES[sm], multiprocessors=1))
    matrix = random_matrix(**{"stack": 3, "outputs": 64} | form)
    arguments = random_rows(rows, matrix.num_inputs), matrix, 1
    assert uses_the_kernel(kernel(sm), *arguments)
    result = run(kernel(sm), *arguments, result_dtype=BF16)
    np.testing.assert_allclose(result, run(FALLBACK, *arguments), atol=0.02, rtol=0.005)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_sum_of_splits_rounds_as_a_block_would_even_if_it_is_widened_again(dtype):
    sums = random_rows(64, dtype=F32) * np.float32(10.0) ** np.linspace(-7, 3, 64, dtype=F32)
    widened = jax.jit(lambda sums: matmul_gpu._rounded(sums, dtype).astype(F32))(sums)
    np.testing.assert_array_equal(widened, sums.astype(dtype).astype(F32))


@pytest.mark.parametrize(
    ("sm", "count", "used", "form"),
    [
        (TMA, 19, 17, {"code": None, "inputs": 64, "outputs": 64}),
        (CP_ASYNC, 3, 2, {"code": "fp4", "inputs": 192, "outputs": 64, "group_size": 32}),
        (WGMMA, 3, 2, {"code": "int8", "inputs": 192, "outputs": 128, "activations": "static", "dtype": F32}),
    ],
)
def test_used_tiles_take_their_own_matrices_and_the_others_are_skipped(sm, count, used, form):
    matrix = random_matrix(**form, stack=5)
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
    matrix = random_matrix(None, stack=1, outputs=128, inputs=384)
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
def test_the_interpreter_shows_a_stage_that_is_released_while_wgmma_reads_it(monkeypatch):
    monkeypatch.setattr(plgpu, "wgmma_wait", lambda allowed: None)
    result = run(kernel(WGMMA, tiles=Tiles(stages=2)).grouped, *one_long_tile())
    assert np.abs(result - run(FALLBACK.grouped, *one_long_tile())).max() > 1


@pytest.mark.usefixtures("traced_afresh")
def test_the_interpreter_refuses_a_view_that_would_move_bytes_between_threads(monkeypatch):
    tiling = plgpu.Tiling(((64, 4), (16, 4), (8, 4), (1,)))
    swapped_lanes = plgpu.Layout.TILED(tiling, warp_dims=(-7,), lane_dims=(-2, -3), vector_dim=-1)
    monkeypatch.setattr(gpu_unpack, "WORDS", swapped_lanes)
    with pytest.raises(AssertionError, match="would move"):
        run(kernel(CP_ASYNC), random_rows(1, 64), every_code("int4"), 0)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        ({"outputs": 40}, BF16),
        ({"inputs": 96}, BF16),
        ({"group_size": 16}, BF16),
        ({}, F32),
        ({"code": None}, BF16),
        ({"code": "fp8", "activations": "dynamic", "group_size": 64, "inputs": 128}, BF16),
    ],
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


def test_activations_are_quantised_only_on_cards_with_that_arithmetic():
    def cards(name, make):
        form = form_of(jax.eval_shape(partial(random_matrix, **FORMS[name], stack=1, outputs=64, inputs=128)))
        return [sm for sm in ARCHITECTURES if make(PallasMatmul(compute_capability=sm)).form_in_use(form).activations]

    assert cards("int8 W8A8", lambda same: same) == [80, 86, 89, 90, 100, 120]
    assert cards("FP8 W8A8 in blocks", lambda same: same) == [89, 90, 100, 120]
    assert cards("int8 W8A8", PallasMatmul.plainer) == []


def test_the_plainer_kernel_uses_mma_and_is_the_last():
    form = form_of(one_long_tile()[1])
    plainer = PallasMatmul(compute_capability=90, dense=True).plainer()
    assert plainer.takes(form, is_grouped=False)
    assert not plainer.planner(form, is_grouped=False).wgmma
    assert (plainer.name, plainer.plainer()) == ("pallas-mma", None)
