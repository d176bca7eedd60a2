"""Runs each CPU kernel beside its XLA fallback, on made-up data, and says how they differ, if they do.

The kernels take their sizes as data, so the default sizes are not a model's, but small and awkward ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.cpu_kernels.attention import NativeAttention
from jaxserve.cpu_kernels.matmul import NativeMatmul
from jaxserve.cpu_kernels.recurrence import NativeRecurrence
from jaxserve.cpu_kernels.rowwise import NativeRowwise
from jaxserve.cpu_kernels.sampler import NativeSampler
from jaxserve.cpu_kernels.whole_attention import NativeWholeAttention
from jaxserve.models.backend import CPU
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.examples import with_pictures
from jaxserve.pallas_kernels.attention.kernel import AttentionKernel, PagedAttention, Placement, XlaAttention
from jaxserve.pallas_kernels.attention.pool_types import FP8, FP8_NAN
from jaxserve.pallas_kernels.matmul.examples import random_stack
from jaxserve.pallas_kernels.matmul.matrix import Matrix, MatrixForm
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.pallas_kernels.recurrence.tiles import Tokens
from jaxserve.pallas_kernels.rowwise_xla import ACTIVATIONS, Rotation, XlaRowwise
from jaxserve.pallas_kernels.whole_attention_xla import Reach, XlaWholeAttention
from jaxserve.runtime.execution import sampler
from jaxserve.runtime.scheduling.plan import SAMPLE, mask_words
from jaxserve.runtime.startup.comparison import difference

type Steps = Sequence[Sequence[int]]
"""For each step, the tokens that each sequence has in it."""

_STEPS: Steps = (270, 2, 23), (1, 40, 3), (1, 1, 1), (1, 0, 0)
_TOLERANCE = 1e-4
_ROUNDED_TOLERANCE = 2e-3  # For products in 16-bit integers.
# These programs run once or twice, so compiling them well would not pay.
_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def packed(kernel: XlaMatmul, form: MatrixForm, plain: Matrix) -> Matrix:
    """A stack in a kernel's layout."""
    parts: dict[str, Any] = {}
    for name, declared in kernel.declare(form).items():
        parts[name] = np.zeros((len(plain.values), *declared.shape), declared.dtype)
        kernel.pack(form, name, np.asarray(getattr(plain, name)), parts[name])
    return Matrix(**parts, code=form.code, unpadded_outputs=form.outputs)


def check_matmul(
    kernel: NativeMatmul, form: MatrixForm, runs: Sequence[int] = (197, 1, 2, 3, 4, 5, 6, 7, 8, 19)
) -> str | None:
    """Each run of rows takes the other matrix of two. Padding follows them."""
    plain = _jit(partial(random_stack, form, 2))()
    rows, indices = sum(runs), np.repeat(np.arange(len(runs) + 1) % 2, [*runs, 3])
    # Some processors round activations to bfloat16, which changes nothing in these.
    inputs = _normal(len(indices), form.inputs).astype(jnp.bfloat16).astype(np.float32)

    def unpacked_rows(kernel: XlaMatmul, matrix: Matrix) -> jax.Array | None:
        first = jax.tree.map(lambda stack: stack[:1], matrix)
        return None if form.code else kernel.take_rows(first, jnp.arange(form.outputs), form.inputs)

    def biased(kernel: XlaMatmul, inputs: jax.Array, matrix: Matrix) -> jax.Array:
        return kernel.biased(inputs, matrix, 1, jnp.asarray(_normal(form.outputs)), None, result_dtype=jnp.float32)

    def multiply(inputs: jax.Array, matrix: Matrix) -> Any:
        product = kernel(inputs, matrix, jnp.asarray(indices), result_dtype=jnp.float32, num_rows=jnp.int32(rows))
        return product, biased(kernel, inputs, matrix), unpacked_rows(kernel, matrix)

    def fall_back(inputs: jax.Array, matrix: Matrix) -> Any:
        first, second = (XlaMatmul()(inputs, matrix, index, result_dtype=jnp.float32) for index in (0, 1))
        product = jnp.where(indices[:, None], second, first).at[rows:].set(0)
        return product, biased(XlaMatmul(), inputs, matrix), unpacked_rows(XlaMatmul(), matrix)

    got, expected = _jit(multiply)(inputs, packed(kernel, form, plain)), _jit(fall_back)(inputs, plain)
    return difference(got, expected, _TOLERANCE if kernel.is_precise else _ROUNDED_TOLERANCE)


def small_form(form: MatrixForm) -> MatrixForm:
    """The same kind of matrix, with a panel and a block that are not full."""
    if form.code == "nvfp4":
        return replace(form, outputs=45, inputs=21 * form.inputs // form.groups, groups=21)
    return replace(form, outputs=45, inputs=330, groups=3 if form.groups > 1 else 1, activations=None)


def example_batches(steps: Steps, page_size: int) -> list[tuple[RaggedBatch, np.ndarray, np.ndarray]]:
    """Each step's batch, and its tokens' positions and pages. All have the same shapes, and some padding."""
    sequences, tokens = len(steps[0]), max(map(sum, steps)) + 2
    width = max(map(sum, zip(*steps, strict=True))) // page_size + 1
    table = np.random.default_rng(0).permutation(sequences * width).reshape(sequences, width)

    def padded(values: Any, size: int, padding: int = 0) -> np.ndarray:
        return np.concatenate([values, np.full(size - len(values), padding)]).astype(np.int32)

    batches = []
    for all_counts, lengths in zip(np.array(steps), np.cumsum(steps, 0), strict=True):
        slots = np.flatnonzero(all_counts)
        counts, ends = all_counts[slots], np.cumsum(all_counts[slots])
        positions = np.arange(counts.sum()) + np.repeat(lengths[slots] - ends, counts)
        batch = RaggedBatch(
            query_starts=jnp.asarray(padded(ends - counts, sequences + 1, counts.sum())),
            context_lengths=jnp.asarray(padded(lengths[slots], sequences)),
            slots=jnp.asarray(padded(slots, sequences)),
            page_table=jnp.asarray(table.astype(np.int32)),
            num_sequences=jnp.asarray(np.int32(len(slots))),
            num_decodes=jnp.asarray(np.int32(len(list(takewhile(lambda count: count == 1, counts))))),
        )
        pages = table[np.repeat(slots, counts), positions // page_size]
        batches.append((batch, padded(positions, tokens), padded(pages, tokens, table.size)))
    return batches


def check_attention(
    kernel: NativeAttention,
    pool_dtype: Any,
    steps: Steps = _STEPS,
    *,
    kv_heads: int = 2,
    group: int = 3,
    head_dim: int = 72,
    page_size: int = 32,
    window: int | None = 200,
    softcap: float | None = 3.0,
    sinks: bool = True,
    value_dim: int | None = None,
    is_two_way: bool = False,
) -> str | None:
    """Each kernel fills a pool of its own, which starts as NaN. With `value_dim`, it is a pool of latents."""
    batches = example_batches(steps, page_size)
    options = {"scale": head_dim**-0.5, "softcap": softcap, "sinks": _normal(kv_heads * group) if sinks else None}

    def run(kernel: AttentionKernel) -> list[jax.Array]:
        planes = 1 if value_dim else 2
        shape = 2, batches[0][0].page_table.size, planes, kv_heads, page_size, kernel.pool_head_dim(head_dim)
        pool: Any = np.full(shape, FP8_NAN if pool_dtype == FP8 else np.nan, pool_dtype)
        attend, outputs = _jit(partial(PagedAttention.__call__, **options)), []
        for number, (batch, positions, pages) in enumerate(batches):
            batch = with_pictures(batch) if is_two_way else batch
            placement = Placement(pages=jnp.asarray(pages[None]), offsets=jnp.asarray(positions % page_size))
            step = PagedAttention(kernel=kernel, batch=batch, placement=placement, dtype=jnp.float32, window=window)
            queries = _normal(len(positions), kv_heads * group, head_dim, seed=number)
            keys, values = _normal(2, len(positions), kv_heads, head_dim, seed=number)
            step = replace(step, value_dim=value_dim)
            output, pool = attend(step, queries, keys, None if value_dim else values, pool, np.int32(0), np.int32(1))
            outputs.append(output)
        return outputs

    return difference(run(kernel), run(XlaAttention()), _TOLERANCE)


def check_two_way_attention(kernel: NativeAttention, pool_dtype: Any) -> str | None:
    return check_attention(kernel, pool_dtype, is_two_way=True)


def check_whole_attention(
    kernel: NativeWholeAttention, lengths: Sequence[int] = (300, 1, 2, 45), *, group: int = 2, head_dim: int = 20
) -> str | None:
    """Both ways with biases, then causal in a window, with a cap and sinks, and then with spans of keys."""
    tokens, kv_heads = sum(lengths) + 3, 2
    heads = kv_heads * group
    starts = np.cumsum([0, *lengths, 0], dtype=np.int32)
    queries, (keys, values) = _normal(tokens, heads, head_dim), _normal(2, tokens, kv_heads, head_dim)
    cases: list[dict[str, Any]] = [
        {"reach": Reach(), "biases": _normal(heads, 2 * max(lengths) - 1)},
        {"reach": Reach(behind=110, ahead=0), "softcap": 3.0, "sinks": _normal(heads)},
        {"reach": Reach(), "key_spans": np.stack([starts[:-1] // 2, starts[1:]], 1)},
    ]

    def run(kernel: XlaWholeAttention, *arrays: Any) -> list[jax.Array]:
        return [kernel(*arrays, scale=head_dim**-0.5, **case) for case in cases]

    got, expected = (_jit(partial(run, each))(queries, keys, values, starts) for each in (kernel, XlaWholeAttention()))
    return difference(got, expected, 0.03 if kernel.may_round else _TOLERANCE)


def check_latent_attention(kernel: NativeAttention, pool_dtype: Any, dtype: Any) -> str | None:
    """Also the products on either side of it, whose matrices are of `dtype`."""
    slots = np.repeat(np.array([1, -1, 0, 1], np.int32), [50, 2, 3, 1])
    inputs, stack = _normal(len(slots), 3, 21), _normal(2, 2, 3, 30, 150).astype(dtype)

    def there_and_back(kernel: AttentionKernel, inputs: jax.Array, stack: jax.Array) -> Any:
        wide = kernel.multiply_heads(inputs, stack, 1, jnp.asarray(slots), rows=range(2, 23), transposed=False)
        shared = stack[:, :, :1] / 150
        return wide, kernel.multiply_heads(wide, shared, 1, jnp.asarray(slots), rows=range(23, 30), transposed=True)

    got, expected = (_jit(partial(there_and_back, each))(inputs, stack) for each in (kernel, XlaAttention()))
    return difference(got, expected, _TOLERANCE) or check_attention(kernel, pool_dtype, kv_heads=1, value_dim=40)


def check_recurrence(
    kernel: NativeRecurrence, steps: Steps = _STEPS, *, key_heads: int = 2, key_dim: int = 9, value_dim: int = 70
) -> str | None:
    batches, heads, width = example_batches(steps, 16), 2 * key_heads, 4

    def step(kernel: Any, batch: RaggedBatch, positions: Any, states: Any, *tokens: Any) -> tuple[Any, Any]:
        recurrence = kernel.for_step(batch, positions)
        by_delta_rule, matrices = recurrence.delta_rule(Tokens(*tokens), states[0], 1)
        by_mamba, matrices = recurrence.mamba(Tokens(*tokens), _normal(heads), matrices, 0)
        mixed, recent = recurrence.convolve(tokens[2][:, 0], _normal(width, value_dim), states[1], 1)
        is_real = jnp.arange(len(positions)) < batch.query_starts[-1]
        return (by_delta_rule, by_mamba, jnp.where(is_real[:, None], mixed, 0)), (matrices, recent)

    def run(kernel: Any) -> list[Any]:
        shapes = (heads, key_dim, value_dim), (width - 1, value_dim)
        states = tuple(np.full((2, len(steps[0]), *shape), np.nan, np.float32) for shape in shapes)
        advance, outputs = _jit(step, static_argnums=0), []
        for number, (batch, positions, _) in enumerate(batches):
            queries, keys = _normal(2, len(positions), key_heads, key_dim, seed=number)
            keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
            values = _normal(len(positions), heads, value_dim, seed=number)
            rates, strengths = np.abs(np.tanh(_normal(2, len(positions), heads, seed=number)))
            output, states = advance(kernel, batch, positions, states, queries, keys, values, -rates, strengths)
            outputs.append(output)
        return outputs

    return difference(run(kernel), run(CPU.recurrence), _TOLERANCE)


def check_rowwise(kernel: NativeRowwise, dtype: Any, *, rows: int = 5, size: int = 38, rank: int = 20) -> str | None:
    """`size` is even, and `dtype` is the adapters'."""
    inputs, vector = 4 * _normal(rows, 3, size), _normal(size)
    down, up = (_normal(2, 2, 2 * rank, size) / size).astype(dtype), _normal(2, 2, 11, rank).astype(dtype)
    positions = np.arange(rows, dtype=np.int32) * 37

    def run(rowwise: XlaRowwise, inputs: jax.Array) -> list[Any]:
        first = inputs[:, 0]
        angles = rowwise.rope_angles(jnp.asarray(positions), jnp.abs(vector[: size // 2 - 1]) / 8, 1.5)
        return [
            [rowwise.norm(inputs + 1, jnp.asarray(vector), epsilon=0.1, subtracts_mean=mean) for mean in (False, True)],
            rowwise.layer_norm(inputs, jnp.asarray(vector), jnp.asarray(vector[::-1]), epsilon=0.1, residual=inputs**2),
            [rowwise.rotate(inputs, Rotation(*angles, interleaved)) for interleaved in (False, True)],
            [rowwise.activate(kind, inputs) for kind in ACTIVATIONS],
            [rowwise.gate("silu", inputs), rowwise.gate("clamped_swiglu", inputs)],
            [rowwise.route(first, 3, renormalised=renormalised) for renormalised in (False, True)],
            rowwise.weighted_sum(inputs, inputs[..., 0]),
            rowwise.low_rank(
                first, jnp.asarray(down), jnp.asarray(up), 1, jnp.asarray(positions % 3 - 1), [(1, 4), (0, 5), (1, 2)]
            ),
        ]

    got, expected = (_jit(partial(run, rowwise))(inputs) for rowwise in (kernel, XlaRowwise()))
    return difference(got, expected, _TOLERANCE)


def check_sampler(kernel: NativeSampler, *, rows: int = 48, vocab_size: int = 301, seed: int = 0) -> str | None:
    """Every option is on in about half of the rows, and each sequence has two drafts."""
    rng, options = np.random.default_rng(seed), np.full(rows, sampler.idle_row(0))
    choices: dict[str, list[Any]] = {
        "position": [3, 9],
        "target": [SAMPLE, SAMPLE, SAMPLE, 1],
        "alternatives": [3],
        "top_k": [0, 5],
        "adjusts": [0, 1],
        "may_stop_at": [6],
        "is_masked": [0, 1],
        "lists_tokens": [0, 1],
        "scoring": [0, 1, 4, 5],  # Filters may leave fewer alternatives than are compared, so tests cover the rest.
        "temperature": [0, 0.7, 2],
        "top_p": [1, 0.8],
        "min_p": [0, 0.05],
        "presence_penalty": [0, 0.5],
        "frequency_penalty": [0, -0.25],
        "repetition_penalty": [1, 1.3],
    }
    for name, values in choices.items():
        options[name] = rng.choice(values, rows)
    options["key_high"], options["key_low"] = rng.integers(1 << 32, size=(2, rows))
    options["slot"] = np.arange(rows) // 3
    options["draft"] = np.where(np.arange(rows) % 3, rng.integers(vocab_size, size=rows), sampler.NO_DRAFT)
    history = rng.choice(np.array([0, 0, 4, 1, 2, 8, 21], np.int32), (rows, vocab_size))
    masks = rng.integers(-(1 << 31), 1 << 31, (rows, mask_words(vocab_size)), np.int32)
    history[:, :3] = 4  # Some tokens are always allowed, and listed.
    masks[:, 0] |= 7
    adjustments = sampler.Adjustments(history=jnp.asarray(history), bias=jnp.asarray(_normal(rows, vocab_size)))
    arguments = (
        2 * _normal(rows, vocab_size, seed=seed + 1),
        options.view(np.int32).reshape(rows, -1),
        adjustments,
        masks,
    )
    sample = partial(sampler.sample, max_alternatives=3, kernel=kernel, has_drafts=True)
    got = _jit(partial(sample, variant="native"))(*arguments)
    return difference(got, _jit(partial(sample, variant="full"))(*arguments), _TOLERANCE)
