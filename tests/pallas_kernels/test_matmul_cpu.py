import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.pallas_kernels import matmul_cpu


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("rows", [1, 4, 5, 48, 64])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_every_spelling_gives_the_same_product_in_float32(rows, dtype, has_instructions, monkeypatch):
    monkeypatch.setattr(matmul_cpu, "_has_bfloat16_instructions", lambda: has_instructions)
    rng = np.random.default_rng(0)
    inputs, weight = (rng.normal(size=(size, 200)).astype(dtype) for size in (rows, 70))
    product = jax.jit(lambda *operands: matmul_cpu.multiply(*operands))(inputs.astype(np.float32), weight)
    assert product.dtype == jnp.float32
    np.testing.assert_allclose(product, inputs.astype(np.float64) @ weight.astype(np.float64).T, atol=1e-4)
