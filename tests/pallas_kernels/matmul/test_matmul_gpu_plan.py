"""How products are shared between a GPU's blocks."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import pytest

from jaxserve.pallas_kernels.matmul.gpu_plan import LONGEST_CHUNK, is_tile_height
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import Matrix, MatrixForm
from tests.gpu_support import SHARED_MEMORY_BYTES

HEIGHTS = 8, *range(16, 129, 16)


def shaped(code, outputs, inputs, group_size, **more):
    dtype = jnp.uint8 if code == "nvfp4" else jnp.float32
    return MatrixForm(code=code, outputs=outputs, inputs=inputs, dtype=dtype, groups=inputs // group_size, **more)


def planners(sm):
    """For many forms, each of which the kernel takes."""
    kernel = PallasMatmul(compute_capability=sm, dense=True)
    sizes = (64, 32), (192, 96), (2880, 32), (2880, 2880), (6848, 64), (6912, 128), (6912, 384), (27648, 128)
    for outputs, (inputs, group_size), is_grouped in product((64, 256, 40960), sizes, (False, True)):
        forms = (
            shaped(None, outputs, inputs, inputs),
            shaped("int8", outputs, inputs, group_size),
            shaped("int4", outputs, inputs, group_size, has_zeros=True),
            shaped("nvfp4", outputs, inputs, 16),
            kernel.form_in_use(shaped("fp8", outputs, inputs, group_size, activations="dynamic")),
        )
        for form in forms:
            assert kernel.takes(form, is_grouped=is_grouped)
            yield kernel.planner(form, is_grouped=is_grouped)


def shared_bytes(form, plan, height):
    values = form.parts()["values"]
    weights = plan.width * plan.chunk * values.shape[1] * (1 if form.code else 2) // form.inputs
    activations = height * plan.chunk * (1 if form.activations else 2)
    each_span = plan.width * (jnp.dtype(form.dtype).itemsize * (form.groups > 1) + form.has_zeros)
    if plan.sums_each_chunk:
        each_span = 4 * (plan.width + 128)
    return plan.stages * (weights + activations + plan.wgmma * each_span * plan.chunk // plan.span)


@pytest.mark.parametrize("sm", SHARED_MEMORY_BYTES)
def test_every_plan_fits_shared_memory_and_keeps_each_span_in_one_group(sm):
    for planner, height in product(planners(sm), HEIGHTS):
        form, plan = planner.form, planner.blocking(4, height)
        assert shared_bytes(form, plan, height) + 1024 <= SHARED_MEMORY_BYTES[sm]
        assert plan.stages >= 2
        assert plan.segments <= max(1, form.inputs // LONGEST_CHUNK)
        group_size = form.inputs // form.groups
        chunks = [min(first, form.inputs - plan.chunk) for first in range(0, form.inputs, plan.chunk)][-4:]
        spans = [first + start for first in chunks for start in range(0, plan.chunk, plan.span)]
        assert all(first % group_size + plan.span <= group_size for first in spans)
        assert not plan.wgmma or plan.span in (plan.chunk, group_size)  # It copies neighbouring groups' scales.


@pytest.mark.parametrize("sm", SHARED_MEMORY_BYTES)
def test_nothing_that_orders_a_sum_follows_the_rows(sm):
    for planner in planners(sm):
        plans = [planner.blocking(count, height) for count in (1, 64) for height in (8, 48, 128)]
        assert len({(plan.wgmma, plan.segments, plan.sums_each_chunk and plan.chunk) for plan in plans}) == 1


@pytest.mark.parametrize("sm", SHARED_MEMORY_BYTES)
def test_a_decode_is_split_to_fill_the_card_and_a_prefill_is_not(sm):
    planner = PallasMatmul(compute_capability=sm).planner(shaped("int4", 4096, 14336, 128), is_grouped=False)
    decode = planner.blocking(1, 8)
    assert decode.is_split
    assert decode.segments * 4096 // decode.width >= 128
    assert not planner.blocking(8, 128).is_split


def test_the_kernel_takes_any_number_of_rows_and_every_tile_height_that_it_offers():
    kernel = PallasMatmul(compute_capability=80)
    for outputs, tallest in ((4096, 64), (40960, 128)):  # The first has segments, and so two sets of sums.
        planner = kernel.planner(shaped("int4", outputs, 4096, 32), is_grouped=False)
        for rows in range(1, 2049):
            assert is_tile_height(planner.even_height(rows))
            assert is_tile_height(kernel.tile_height(rows / 4))
            assert -(-rows // planner.even_height(rows)) == -(-rows // tallest)


def test_a_stack_whose_row_numbers_would_overflow_is_not_taken():
    multiply = partial(PallasMatmul(compute_capability=80, dense=True), result_dtype=jnp.float32)
    for stack, is_taken in ((2**21 - 1, True), (2**21, False)):
        matrix = Matrix(values=jax.ShapeDtypeStruct((stack, 1024, 64), jnp.bfloat16))
        program = jax.make_jaxpr(multiply)(jax.ShapeDtypeStruct((1, 64), jnp.bfloat16), matrix, 0)
        assert ("multiply_tiles" in str(program)) == is_taken
