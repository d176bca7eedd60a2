"""Ragged batches on a pool full of NaN, and a dense NumPy reference that never looks at the pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.pool_types import FP8


@dataclass(frozen=True, kw_only=True)
class Case:
    """One call of an attention kernel, with each sequence's keys and values also kept dense, in float64."""

    queries: jax.Array
    pool: jax.Array
    layer: jax.Array
    batch: RaggedBatch
    scale: float
    window: int | None
    softcap: float | None
    sinks: np.ndarray | None
    slot_offset: int
    value_dim: int | None
    keys: tuple[np.ndarray, ...]
    values: tuple[np.ndarray, ...]

    @property
    def arguments(self):
        return self.queries, self.pool, self.layer, self.batch

    def run(self, kernel, compiler_options=None, **options):
        """The kernel's result, with the sinks and the slot offset traced, as they are in a loop over layers."""
        options |= {"scale": self.scale, "window": self.window, "softcap": self.softcap, "value_dim": self.value_dim}
        attend = jax.jit(partial(kernel, **options), compiler_options=compiler_options)
        return np.asarray(attend(*self.arguments, sinks=self.sinks, slot_offset=self.slot_offset))

    def rows(self, sequence):
        """The sequence's part of the token axis."""
        starts = np.asarray(self.batch.query_starts)
        return slice(int(starts[sequence]), int(starts[sequence + 1]))


def build_case(
    lengths: Sequence[tuple[int, int]],
    *,
    heads=4,
    kv_heads=2,
    head_dim=64,
    page_size=16,
    dtype=jnp.bfloat16,
    fp8=False,
    window=None,
    softcap=None,
    sinks=False,
    table=0,
    value_dim=None,
    layers_per_entry=1,
    tokens=None,
    sequences=None,
    poisoned=(),
    seed=0,
) -> Case:
    """Build a step from each sequence's (tokens in this step, context length).

    `tokens` and `sequences` are the padded sizes; by default each has a little padding. Padding tokens' queries
    are NaN, as are the queries, keys and values of the sequences listed in `poisoned`. The sequences' page table
    follows `table` others, and names a page of NaN for each page that has left the window. With `value_dim`, the
    pool holds latents.
    """
    rng = np.random.default_rng(seed)
    tokens = sum(count for count, _ in lengths) + 3 if tokens is None else tokens
    sequences = min(tokens, len(lengths) + 2) if sequences is None else sequences
    page_counts = [-(-context // page_size) for _, context in lengths]
    entries, entry, pages = 3, 1, sum(page_counts) + 3
    planes = 1 if value_dim else 2
    stored = jnp.float8_e4m3fn if fp8 else dtype

    def draw(sequence, dtype, *shape):
        drawn = np.full(shape, np.nan) if sequence in poisoned else rng.normal(size=shape)
        return drawn.astype(dtype).astype(np.float64)

    # Page 0 stays NaN: it is what a kernel reads if it takes a zero for a page number.
    free_pages = iter(1 + rng.permutation(pages - 1))
    slot_offset = table * (sequences + 1)
    page_table = rng.integers(pages, size=(slot_offset + sequences + 1, max(page_counts, default=0) + 1))
    slots = rng.permutation(sequences + 1)[: len(lengths)]
    pool = np.full((entries, pages, planes * layers_per_entry, kv_heads, page_size, head_dim), np.nan, np.float32)
    queries = np.full((tokens, heads, head_dim), np.nan, np.float32)
    starts = np.cumsum([0, *(count for count, _ in lengths)])
    keys, values = [], []
    for sequence, (count, context) in enumerate(lengths):
        queries[starts[sequence] : starts[sequence + 1]] = draw(sequence, dtype, count, heads, head_dim)
        keys.append(draw(sequence, stored, context, kv_heads, head_dim))
        values.append(keys[-1][..., :value_dim] if value_dim else draw(sequence, stored, context, kv_heads, head_dim))
        expired = 0 if window is None else max(0, context - count - window + 1) // page_size
        page_table[slot_offset + slots[sequence], :expired] = 0
        for index in range(expired, page_counts[sequence]):
            page = page_table[slot_offset + slots[sequence], index] = next(free_pages)
            for half, dense in enumerate([keys[-1], values[-1]][:planes]):
                held = dense[index * page_size : (index + 1) * page_size]
                pool[entry, page, planes * (layers_per_entry - 1) + half, :, : len(held)] = held.swapaxes(0, 1)

    def padded(entries, size, fill=0):
        return jnp.asarray(np.array([*entries, *[fill] * (size - len(entries))], np.int32))

    batch = RaggedBatch(
        query_starts=padded(starts, sequences + 1, starts[-1]),
        context_lengths=padded([context for _, context in lengths], sequences),
        slots=padded(slots, sequences),
        page_table=jnp.asarray(page_table.astype(np.int32)),
        num_sequences=jnp.int32(len(lengths)),
        num_decodes=jnp.int32(len(list(takewhile(lambda length: length[0] == 1, lengths)))),
    )
    return Case(
        queries=jnp.asarray(queries.astype(dtype)),
        pool=jnp.asarray(pool.astype(stored).view(FP8 if fp8 else dtype)),
        layer=jnp.int32((entry + 1) * layers_per_entry - 1),
        batch=batch,
        scale=head_dim**-0.5,
        window=window,
        softcap=softcap,
        # From a sink that outweighs hundreds of keys to one that weighs nothing.
        sinks=np.array([*np.linspace(6, 0, heads)[: max(heads - 1, 1)], -np.inf], np.float32)[:heads]
        if sinks
        else None,
        slot_offset=slot_offset,
        value_dim=value_dim,
        keys=tuple(keys),
        values=tuple(values),
    )


def reference(case: Case) -> np.ndarray:
    """Dense causal attention in float64, one token at a time. Padding tokens' rows are zero."""
    queries = np.asarray(case.queries).astype(np.float64)
    result = np.zeros_like(queries[..., : case.value_dim])
    for sequence, (keys, values) in enumerate(zip(case.keys, case.values, strict=True)):
        rows = case.rows(sequence)
        group = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat(group, axis=1), values.repeat(group, axis=1)
        for row in range(rows.start, rows.stop):
            position = len(keys) - (rows.stop - row)
            seen = slice(0 if case.window is None else max(0, position - case.window + 1), position + 1)
            scores = np.einsum("hd,khd->hk", queries[row], keys[seen]) * case.scale
            weights = np.exp(scores if case.softcap is None else case.softcap * np.tanh(scores / case.softcap))
            totals = weights.sum(axis=1) + (0 if case.sinks is None else np.exp(case.sinks.astype(np.float64)))
            result[row] = np.einsum("hk,khd->hd", weights / totals[:, None], values[seen])
    return result


def assert_matches_reference(result, case: Case):
    """Compare every row, padding included. A poisoned sequence's own rows may hold anything."""
    assert result.shape == case.queries[..., : case.value_dim].shape
    assert result.dtype == case.queries.dtype
    expected = reference(case)
    healthy = np.isfinite(expected).all(axis=(1, 2))
    tolerance = max(2 * float(jnp.finfo(result.dtype).eps), 1e-5)
    actual = np.asarray(result).astype(np.float64)
    np.testing.assert_allclose(actual[healthy], expected[healthy], rtol=tolerance, atol=tolerance, equal_nan=False)
