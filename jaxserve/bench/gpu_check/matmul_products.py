"""Runs a matmul kernel on random operands of a real shape: against its fallback, for equal bits, and for time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.bench.gpu_check.cases import Finding
from jaxserve.bench.peaks import best_seconds
from jaxserve.pallas_kernels.matmul.examples import random_stack
from jaxserve.pallas_kernels.matmul.matrix import Matrix, MatrixForm, RowTiles
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul

FALLBACK = XlaMatmul()
_TOLERANCE = 0.03
_COPIES = 4
"""Of each matrix. They are taken in turns, so that no product finds its weights in the L2 cache."""


@dataclass(frozen=True, kw_only=True)
class Product:
    form: MatrixForm
    rows: int
    """For each matrix."""
    experts: int = 0
    """If any, the product is grouped, and each has a tile."""
    dtype: Any = jnp.bfloat16
    result_dtype: Any = jnp.float32

    @property
    def flops(self) -> int:
        return 2 * max(self.experts, 1) * self.rows * self.form.outputs * self.form.inputs


class _Operands(NamedTuple):
    inputs: Array
    matrix: Matrix


def compare(kernel: XlaMatmul, product: Product, fewer_rows: tuple[int, ...] = ()) -> Finding:
    """Whether it matches its fallback, and whether its last few rows have the same bits in a batch of their own."""
    inputs, matrix = _random_operands(kernel, product)
    runs = [(FALLBACK, inputs), (kernel, inputs), *((kernel, inputs[..., -rows:, :]) for rows in fewer_rows)]
    lowered = [_multiply.lower(one, product.result_dtype, rows, matrix) for one, rows in runs]
    with ThreadPoolExecutor() as threads:
        programs = list(threads.map(lambda program: program.compile(), lowered))
    expected, whole, *parts = (program(rows, matrix) for program, (_, rows) in zip(programs, runs, strict=True))
    is_close, error = _difference(whole, expected)
    if not is_close:
        return {"problem": f"it differs from its fallback by up to {float(error):.3g}"}
    for rows, part in zip(fewer_rows, parts, strict=True):
        if not np.array_equal(part, np.asarray(whole)[..., -rows:, :]):
            return {"problem": f"a row has other bits among {rows} rows than among {product.rows}"}
    return {"largest_error": float(error)}


def microseconds(kernel: XlaMatmul, *products: Product) -> float:
    """For these products, one after another. A dense one has a stack to itself, as suits the library best."""
    turns = 32 // len(products) if products[0].rows <= 256 else _COPIES  # Enough to hide the launch.
    copies = [[_random_operands(kernel, product) for product in products] for _ in range(_COPIES)]
    multipliers = [partial(_multiply, kernel, product.result_dtype) for product in products]
    return 1e6 * best_seconds(jax.jit(partial(_in_turns, multipliers, turns)), copies, calls=2) / turns


def rates(product: Product, microseconds: float) -> Finding:
    parts = product.form.parts().values()
    weight_bytes = max(product.experts, 1) * sum(np.prod(part.shape) * np.dtype(part.dtype).itemsize for part in parts)
    return {"gb_per_s": float(weight_bytes / microseconds / 1e3), "tflop_per_s": product.flops / microseconds / 1e6}


def as_plain(product: Product) -> Product:
    """A dense, 16-bit product with as many weights."""
    outputs = max(product.experts, 1) * product.form.outputs
    form = MatrixForm(code=None, outputs=outputs, inputs=product.form.inputs, dtype=product.dtype)
    return replace(product, form=form, experts=0)


def _random_operands(kernel: XlaMatmul, product: Product) -> _Operands:
    rows = (product.experts, product.rows) if product.experts else (product.rows,)
    matrix = random_stack(kernel.form_in_use(product.form), max(product.experts, 1))
    return _Operands(_random_inputs((*rows, product.form.inputs), product.dtype), matrix)


@cache
def _random_inputs(shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype))


@jax.jit
def _difference(got: Array, expected: Array) -> tuple[Array, Array]:
    """Whether they are close, and the largest error. A prefill's results are too many to compare on the host."""
    got = got.astype(jnp.float32)
    return jnp.allclose(got, expected, rtol=_TOLERANCE, atol=_TOLERANCE), jnp.abs(got - expected).max()


@partial(jax.jit, static_argnums=(0, 1))
def _multiply(kernel: XlaMatmul, result_dtype: Any, inputs: Array, matrix: Matrix) -> Array:
    if inputs.ndim == 2:
        return kernel(inputs, matrix, 0, result_dtype=result_dtype)
    tiles = RowTiles(matrices=jnp.arange(len(inputs))[::-1], num_used=jnp.int32(len(inputs)))
    return kernel.grouped(inputs, matrix, tiles, result_dtype=result_dtype)


def _in_turns(multipliers: Sequence[Callable[..., Array]], turns: int, copies: list[list[_Operands]]) -> list[Array]:
    """Unrolled, since a loop's own cost would rival a decode's. Barriers keep XLA from merging equal products."""
    results: list[Array] = []
    for turn in range(turns):
        for multiply, (inputs, matrix) in zip(multipliers, copies[turn % _COPIES], strict=True):
            if results:
                inputs, results[-1] = lax.optimization_barrier((inputs, results[-1]))
            results.append(multiply(inputs, matrix))
    return results
