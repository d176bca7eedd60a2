import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.pallas_kernels.attention.pool_types import FP8, from_pool, to_pool

BYTES = np.arange(256, dtype=np.uint8)
NUMBERS = BYTES.view(jnp.float8_e4m3fn).astype(np.float32)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_every_byte_decodes_to_its_e4m3_number(dtype):
    np.testing.assert_array_equal(
        jax.jit(from_pool, static_argnums=1)(BYTES, dtype), NUMBERS.astype(dtype), strict=True
    )


def test_fp8_rounds_to_nearest_even_saturates_and_keeps_what_is_not_finite_as_nan():
    exact = NUMBERS[:127]
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = np.array([1e-30, 464, 465, 3e38, np.inf, np.nan], np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 500), extremes])
    values = np.concatenate([values, -values])
    expected = np.where(np.isfinite(values), values.clip(-448, 448).astype(jnp.float8_e4m3fn).view(np.uint8), 0x7F)
    np.testing.assert_array_equal(jax.jit(to_pool, static_argnums=1)(values, FP8), expected, strict=True)
