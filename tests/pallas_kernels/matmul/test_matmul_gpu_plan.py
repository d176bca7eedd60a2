"""How products are shared between a GPU's blocks."""

from itertools import product

import jax
import jax.numpy as jnp
import pytest

from jaxserve.pallas_kernels.matmul.gpu_plan import even_height, plan_blocks, takes
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import Matrix
from tests.gpu_support import SHARED_MEMORY_BYTES


def shaped(code, outputs, inputs, group_size, stack=2):
    if code is None:
        return Matrix(values=jax.ShapeDtypeStruct((stack, outputs, inputs), jnp.bfloat16))
    values = jax.ShapeDtypeStruct((stack, outputs, inputs // 2 if code == "int4" else inputs), jnp.uint8)
    scales = jax.ShapeDtypeStruct((stack, inputs // group_size, outputs), jnp.bfloat16)
    return Matrix(values=values, scales=scales, code=code)


@pytest.mark.parametrize("sm", SHARED_MEMORY_BYTES)
def test_every_plan_fits_shared_memory_and_keeps_each_span_in_one_group(sm):
    sizes = (64, 32), (192, 96), (2880, 32), (2880, 2880), (6848, 64), (6912, 128), (6912, 384), (27648, 128)
    codes = {None: 2, "int8": 1, "int4": 0.5}
    for code, (inputs, group_size), height in product(codes, sizes, (8, *range(16, 129, 16))):
        plan = plan_blocks(shaped(code, 256, inputs, group_size), tiles=1, height=height, compute_capability=sm)
        ring_bytes = plan.stages * plan.chunk * (plan.width * codes[code] + 2 * height)
        assert ring_bytes + 1024 <= SHARED_MEMORY_BYTES[sm]
        assert plan.stages >= 2
        assert plan.splits <= inputs // plan.chunk
        chunks = [min(first, inputs - plan.chunk) for first in range(0, inputs, plan.chunk)]
        spans = [first + start for first in chunks for start in range(0, plan.chunk, plan.span)]
        assert code is None or all(first % group_size + plan.span <= group_size for first in spans)


def test_a_decode_is_split_to_fill_the_card_and_a_prefill_is_not():
    matrix = shaped("int4", 5120, 5120, 128)
    decode = plan_blocks(matrix, tiles=1, height=8, compute_capability=90)
    assert 132 <= decode.splits * 5120 // decode.width <= 2 * 132
    assert plan_blocks(matrix, tiles=16, height=128, compute_capability=90).splits == 1


def test_the_kernel_takes_any_number_of_rows_and_every_tile_height_that_it_offers():
    matrix, kernel = shaped("int4", 64, 64, 32), PallasMatmul(compute_capability=80)
    for rows in range(1, 8193):
        assert takes(matrix, even_height(rows))
        assert takes(matrix, kernel.tile_height(rows / 4))
        assert -(-rows // even_height(rows)) == -(-rows // 128)


def test_a_stack_whose_row_numbers_would_overflow_is_not_taken():
    assert takes(shaped("int4", 1024, 64, 32, stack=2**21 - 1), 8)
    assert not takes(shaped("int4", 1024, 64, 32, stack=2**21), 8)
