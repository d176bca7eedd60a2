"""Each CPU kernel against its XLA fallback, over awkward shapes. test_builds.py runs these on other builds too."""

import math
import os
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.compilation_cache import compilation_cache

from jaxserve.cpu_kernels.attention import NativeAttention
from jaxserve.cpu_kernels.library import load_library, open_library
from jaxserve.cpu_kernels.matmul import NativeMatmul
from jaxserve.cpu_kernels.recurrence import NativeRecurrence
from jaxserve.cpu_kernels.rowwise import NativeRowwise
from jaxserve.cpu_kernels.sampler import NativeSampler
from jaxserve.cpu_kernels.targets import runnable_targets
from jaxserve.cpu_kernels.whole_attention import NativeWholeAttention
from jaxserve.pallas_kernels.attention.kernel import PagedAttention, Placement
from jaxserve.pallas_kernels.attention.pool_types import FP8, from_pool, to_pool
from jaxserve.pallas_kernels.matmul.examples import random_stack
from jaxserve.pallas_kernels.matmul.matrix import Matrix, MatrixForm
from jaxserve.pallas_kernels.whole_attention_xla import Reach, XlaWholeAttention
from jaxserve.runtime.startup import cpu_checks
from tests.pallas_kernels.matmul.matmul_cases import decode, every_code

# Another build's libraries, each of which gets fewer examples.
BUILT = [Path(path) for path in os.environ.get("TESTED_CPU_LIBRARIES", "").split()]
examples = partial(settings, max_examples=2 if BUILT else 6)
KINDS = {
    "bfloat16": MatrixForm(code=None, outputs=1, inputs=1, dtype=jnp.bfloat16),
    "float16": MatrixForm(code=None, outputs=1, inputs=1, dtype=jnp.float16),
    "float32": MatrixForm(code=None, outputs=1, inputs=1, dtype=jnp.float32),
    "int8": MatrixForm(code="int8", outputs=1, inputs=1, dtype=jnp.float32, has_zeros=True),
    "int4": MatrixForm(code="int4", outputs=1, inputs=1, dtype=jnp.bfloat16, has_zeros=True),
    "fp8": MatrixForm(code="fp8", outputs=1, inputs=1, dtype=jnp.float16),
    "fp4": MatrixForm(code="fp4", outputs=1, inputs=1, dtype=jnp.uint8),
    "nvfp4": MatrixForm(code="nvfp4", outputs=1, inputs=1, dtype=jnp.uint8),
}
# Hypothesis starts from the first of each list, so that is an awkward one.
STEPS = st.sampled_from(
    [[(259, 3, 17), (1, 45, 0), (1, 1, 1), (2, 0, 4), (1, 0, 0)], [(1, 1), (16, 15), (1, 1)]]
) | st.lists(st.tuples(st.integers(1, 300), st.integers(0, 3), st.integers(0, 40)), min_size=1, max_size=4)


@pytest.fixture(scope="module", autouse=True)
def compile_each_fallback_once():
    """Every build gets the same examples."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.set_cache_dir(f"{os.environ['JAXSERVE_CACHE_DIR']}/fallbacks")
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()


@pytest.fixture(scope="module", params=BUILT or runnable_targets(), ids=lambda each: each.name.partition("-")[0])
def library(request):
    return load_library(request.param) if BUILT else open_library(request.param)


def beside_matmuls(test):
    """For kernels that a target takes unchanged from its base, which is tested too."""
    owners = BUILT or [target for target in runnable_targets() if not target.base]
    return pytest.mark.parametrize("library", owners, indirect=True, ids=lambda each: each.name.partition("-")[0])(test)


def product(kernel, form, plain, inputs):
    return np.asarray(kernel(inputs, cpu_checks.packed(kernel, form, plain), 0, result_dtype=jnp.float32))


@pytest.mark.parametrize("kind", KINDS)
@examples()
@given(
    outputs=st.sampled_from([33, 1, 16, 47, 130]),
    group_size=st.sampled_from([518, 2, 6, 32, 128, 258]),
    groups=st.sampled_from([2, 1, 5]),
    runs=st.lists(st.sampled_from([97, *range(1, 10), 17, 33]), min_size=1, max_size=6),
    is_symmetric=st.booleans(),
    is_precise=st.booleans(),
)
def test_a_product_matches(library, kind, outputs, group_size, groups, runs, is_symmetric, is_precise):
    if kind == "nvfp4":  # Its groups have 16 inputs, or fewer if devices share them.
        groups, group_size = groups * group_size // 14 + 1, 16 if is_symmetric else math.gcd(group_size, 8)
    form = replace(KINDS[kind], outputs=outputs, inputs=groups * group_size, groups=groups)
    form = replace(form, has_zeros=form.has_zeros and not is_symmetric)
    if not form.code:
        form = replace(form, inputs=form.inputs - 1, groups=1)
    kernel = NativeMatmul(library=library, is_precise=is_precise and kind != "bfloat16")
    assert cpu_checks.check_matmul(kernel, form, runs) is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_product_has_the_same_bits_beside_any_other_rows_and_a_nan_stays_in_its_row(library, kind):
    form = replace(KINDS[kind], outputs=40, inputs=600, groups=75 if kind == "nvfp4" else 1)
    kernel = NativeMatmul(library=library)
    inputs = np.random.default_rng(0).standard_normal((120, form.inputs), np.float32)
    inputs[3, 599], inputs[5, 0] = np.nan, np.inf
    matrix = cpu_checks.packed(kernel, form, random_stack(form, 1))
    multiply = jax.jit(lambda rows, count: kernel(rows, matrix, 0, result_dtype=jnp.float32, num_rows=count))
    whole = np.asarray(multiply(inputs, 120))
    assert np.flatnonzero(~np.isfinite(whole).all(-1)).tolist() == [3, 5]
    for count in *range(1, 10), 17, 100:
        np.testing.assert_array_equal(
            multiply(np.roll(inputs, -count, 0), count)[: 120 - count][:count], whole[count:][:count]
        )


@pytest.mark.parametrize(("inputs", "rows"), [(200, 100), (1024, 9), (7, 1)])
def test_a_bias_and_an_activation_have_the_same_bits_within_a_product_as_after_it(library, inputs, rows):
    form = replace(KINDS["float32"], outputs=70, inputs=inputs)
    kernel, plain = NativeMatmul(library=library), random_stack(form, 1)
    given, bias = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((rows, inputs), 70))
    got = kernel.biased(given, cpu_checks.packed(kernel, form, plain), 0, bias, "gelu")
    apart = product(kernel, form, plain, given)
    np.testing.assert_allclose(apart, given @ np.asarray(plain.values[0]).T, atol=1e-4)
    np.testing.assert_array_equal(got, NativeRowwise(library=library).activate("gelu", apart + bias))


@pytest.mark.parametrize(
    ("code", "zeros"), [("int4", True), ("int8", True), ("fp8", False), ("fp4", False), ("nvfp4", False)]
)
def test_every_code_is_read_as_its_number(library, code, zeros):
    plain = every_code(code, zeros=zeros, groups=4 if code == "nvfp4" else 2)
    [expected, *_] = decode(plain)
    sizes = {"outputs": len(expected), "inputs": plain.num_inputs, "groups": plain.scales.shape[1]}
    form = MatrixForm(code=code, dtype=plain.scales.dtype, has_zeros=zeros, **sizes)
    got = product(NativeMatmul(library=library, is_precise=True), form, plain, np.eye(form.inputs, dtype=np.float32))
    np.testing.assert_allclose(got.T, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "plain", "weight"),
    [
        ("bfloat16", {"values": np.full((1, 1, 1024), 1.9921875, jnp.bfloat16)}, 1.9921875),
        ("fp8", {"values": np.full((1, 1, 1024), 0x7E, np.uint8), "scales": np.ones((1, 1, 1))}, 448),
        (
            "int8",
            {"values": np.full((1, 1, 1024), -128), "scales": np.ones((1, 1, 1)), "zeros": np.full((1, 1, 1), 127)},
            -255,
        ),
    ],
    ids=["bfloat16", "fp8", "int8"],
)
def test_the_largest_sums_of_integers_do_not_overflow(library, kind, plain, weight):
    form = replace(KINDS[kind], inputs=1024)
    matrix = Matrix(**{name: array.astype(form.parts()[name].dtype) for name, array in plain.items()}, code=form.code)
    got = product(NativeMatmul(library=library), form, matrix, np.array([[3.0], [-3.0]], np.float32).repeat(1024, 1))
    np.testing.assert_allclose(got[:, 0], np.array([3, -3]) * 1024 * weight, rtol=1e-3)


def test_outliers_cost_less_precision_than_rounding_activations_to_bfloat16(library):
    rng, form = np.random.default_rng(0), replace(KINDS["bfloat16"], outputs=64, inputs=2048)
    weights = (rng.standard_t(4, (1, 64, 2048)) * np.logspace(-6, 2, 64)[:, None]).astype(jnp.bfloat16)
    inputs = rng.standard_normal((16, 2048), np.float32)
    inputs[:, [5, 700]] *= 1000

    def error(got):
        exact = inputs.astype(np.float64) @ weights[0].astype(np.float64).T
        return (np.linalg.norm(got - exact, axis=0) / np.linalg.norm(exact, axis=0)).mean()

    rounded = inputs.astype(jnp.bfloat16).astype(np.float64) @ weights[0].astype(np.float64).T
    allowed = 1.01 if library.name.startswith(("amx", "avx512_bf16")) else 0.5  # These two do round them.
    assert error(product(NativeMatmul(library=library), form, Matrix(values=weights), inputs)) < allowed * error(
        rounded
    )


@pytest.mark.parametrize(("kind", "nan"), [("bfloat16", np.nan), ("fp8", 0xFF)])
def test_a_weight_that_is_nan_spoils_its_output(library, kind, nan):
    form = replace(KINDS[kind], outputs=3, inputs=40)
    plain = jax.tree.map(np.array, random_stack(form, 1))
    plain.values[0, 1, 7] = nan
    got = product(NativeMatmul(library=library), form, plain, np.ones((1, 40), np.float32))
    assert np.isnan(got[0]).tolist() == [False, True, False]


@beside_matmuls
@pytest.mark.parametrize("pool_dtype", [jnp.bfloat16, jnp.float16, jnp.float32, FP8], ids=lambda t: jnp.dtype(t).name)
@examples(max_examples=1 if BUILT else 4)
@given(
    steps=STEPS,
    options=st.fixed_dictionaries(
        {
            "kv_heads": st.sampled_from([2, 1, 3]),
            "group": st.sampled_from([5, 1, 2, 16]),
            "head_dim": st.sampled_from([42, 8, 64, 80, 256]),
            "page_size": st.sampled_from([16, 32, 64]),
            "window": st.sampled_from([None, 1, 20, 257]),
            "softcap": st.sampled_from([None, 2.0]),
            "sinks": st.booleans(),
        }
    ),
)
def test_attention_matches(library, pool_dtype, steps, options):
    assert cpu_checks.check_attention(NativeAttention(library=library), pool_dtype, steps, **options) is None


@beside_matmuls
def test_attention_matches_with_every_option_at_once(library):
    assert cpu_checks.check_attention(NativeAttention(library=library), jnp.bfloat16) is None


@beside_matmuls
def test_latent_attention_and_the_products_around_it_match(library):
    assert cpu_checks.check_latent_attention(NativeAttention(library=library), FP8, jnp.bfloat16) is None


@examples(max_examples=2)
@given(
    lengths=st.lists(st.sampled_from([273, 1, 16, 17, 33, 97]), min_size=1, max_size=4),
    group=st.sampled_from([3, 1]),
    head_dim=st.sampled_from([72, 3, 32]),
)
def test_attention_within_whole_inputs_matches(library, lengths, group, head_dim):
    kernel = NativeWholeAttention(library=library)
    for each in kernel, NativeWholeAttention(library=library, may_round=True):
        assert cpu_checks.check_whole_attention(each, lengths, group=group, head_dim=head_dim) is None


@pytest.mark.parametrize("is_native", [True, False])
def test_queries_see_the_keys_of_their_span_and_no_other(library, is_native):
    kernel = NativeWholeAttention(library=library) if is_native else XlaWholeAttention()
    queries, keys, values = (np.random.default_rng(n).standard_normal((n, 2, 20), np.float32) for n in (290, 500, 500))
    keys[:30], values[:30], keys[400:], values[400:] = [np.nan] * 4
    starts, spans = np.int32([0, 5, 5, 150, 150]), np.int32([[30, 40], [0, 0], [40, 400], [0, 0]])
    attend = jax.jit(partial(kernel, reach=Reach(), scale=0.2))
    expected = np.zeros_like(queries)
    for start, end, span in zip(starts, starts[1:], spans, strict=False):
        weights = np.exp(0.2 * np.einsum("qhd,khd->qhk", queries[start:end], keys[slice(*span)]))
        expected[start:end] = np.einsum("qhk,khd->qhd", weights, values[slice(*span)]) / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(attend(queries, keys, values, starts, key_spans=spans), expected, atol=1e-5)


def attend_in_chunks(library, chunks, queries, keys, values, pool_dtype, **settings):
    """One sequence's outputs. Latents have no `values`."""
    batches = cpu_checks.example_batches([[count] for count in chunks], 16)
    pool = jnp.zeros(
        (1, batches[0][0].page_table.size, 1 if values is None else 2, keys.shape[1], 16, keys.shape[2]), pool_dtype
    )
    attend, outputs = jax.jit(partial(PagedAttention.__call__, scale=0.3, softcap=None, sinks=None)), []
    for count, (batch, positions, pages) in zip(chunks, batches, strict=True):
        placement = Placement(pages=pages[None], offsets=positions % 16)
        step = PagedAttention(
            kernel=NativeAttention(library=library), batch=batch, placement=placement, dtype=jnp.float32, **settings
        )
        output, pool = attend(step, *jax.tree.map(itemgetter(positions), (queries, keys, values)), pool, 0, 0)
        outputs.append(output[:count])
    return np.concatenate(outputs)


@beside_matmuls
@pytest.mark.parametrize("settings", [{}, {"window": 300}, {"value_dim": 20}], ids=["full", "windowed", "latent"])
def test_attention_has_the_same_bits_wherever_a_context_is_cut(library, settings):
    queries, keys, values = (np.random.default_rng(n).standard_normal((700, n, 32), np.float32) for n in (6, 2, 2))
    arguments = queries, keys, None if "value_dim" in settings else values, jnp.bfloat16
    whole = attend_in_chunks(library, [700], *arguments, **settings)
    chunks = [1, 2, 250, 1, 1, 1, 1, 3, 37, 200, 8, 5, 4, 1, 183, 1, 1]
    np.testing.assert_array_equal(attend_in_chunks(library, chunks, *arguments, **settings), whole)


@beside_matmuls
def test_latents_give_the_bits_that_they_would_as_keys_and_values(library):
    queries, latents = (np.random.default_rng(n).standard_normal((300, n, 576), np.float32) for n in (3, 1))
    as_both = attend_in_chunks(library, [299, 1], queries, latents, latents, FP8)
    alone = attend_in_chunks(library, [299, 1], queries, latents, None, FP8, value_dim=512)
    np.testing.assert_array_equal(alone, as_both[..., :512])


@beside_matmuls
@pytest.mark.parametrize("pool_dtype", [jnp.bfloat16, jnp.float16, FP8], ids=lambda t: jnp.dtype(t).name)
def test_values_are_rounded_into_the_pool_exactly_as_by_xla(library, pool_dtype):
    every_half = np.arange(1 << 16).astype(np.uint16).view(np.float16).astype(np.float32).reshape(1, 256, 256)
    zeros = np.zeros_like(every_half)
    got = attend_in_chunks(library, [1], zeros, zeros, every_half, pool_dtype)  # A lone token gets its own value.
    np.testing.assert_array_equal(got, from_pool(to_pool(jnp.asarray(every_half), pool_dtype)))


@beside_matmuls
@examples()
@given(
    steps=STEPS,
    key_heads=st.integers(1, 2),
    key_dim=st.sampled_from([7, 1, 128]),
    value_dim=st.sampled_from([67, 3, 128]),
)
def test_the_recurrences_and_their_convolution_match(library, steps, key_heads, key_dim, value_dim):
    sizes = {"key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
    assert cpu_checks.check_recurrence(NativeRecurrence(library=library), steps, **sizes) is None


@beside_matmuls
@examples()
@given(
    dtype=st.sampled_from([jnp.bfloat16, jnp.float16, jnp.float32]),
    rows=st.sampled_from([70, 1, 4]),
    size=st.sampled_from([134, 4, 16, 30]),
    rank=st.sampled_from([19, 1, 16]),
)
def test_the_rowwise_operations_match(library, dtype, rows, size, rank):
    assert cpu_checks.check_rowwise(NativeRowwise(library=library), dtype, rows=rows, size=size, rank=rank) is None


def test_a_router_that_is_nan_still_names_real_experts(library):
    logits = np.array([[np.nan] * 5, [1, np.nan, 3, 2, 0]], np.float32)
    weights, chosen = NativeRowwise(library=library).route(logits, 2, renormalised=True)
    assert np.isnan(weights).all() and np.isin(chosen, range(5)).all()


@beside_matmuls
@examples()
@given(rows=st.sampled_from([150, 1, 7]), vocab_size=st.sampled_from([1001, 5, 64]), seed=st.integers(0, 99))
def test_sampling_matches(library, rows, vocab_size, seed):
    assert cpu_checks.check_sampler(NativeSampler(library=library), rows=rows, vocab_size=vocab_size, seed=seed) is None
