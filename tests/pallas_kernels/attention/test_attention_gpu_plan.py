"""The GPU attention kernel's work lists, on batches too large for the interpreter."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.gpu import plan_work
from jaxserve.pallas_kernels.attention.gpu_plan import Split

SEQUENCES, PAGE_SIZE = 32, 16


def batch_of(counts, contexts, max_pages=1):
    def padded(entries):
        return np.pad(np.array(entries, np.int32), (0, SEQUENCES - len(entries)))

    return RaggedBatch(
        query_starts=np.cumsum([0, *padded(counts)], dtype=np.int32),
        context_lengths=padded(contexts),
        slots=padded(range(len(counts))),
        page_table=np.zeros((SEQUENCES, max_pages), np.int32),
        num_sequences=np.int32(len(counts)),
        num_decodes=np.int32(0),
    )


def planner(*, tokens, group, kv_heads, window=None):
    shape = {"heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": 128, "page_size": PAGE_SIZE}
    return jax.jit(partial(plan_work, tokens=tokens, **shape, window=window, compute_capability=90))


@pytest.mark.parametrize(
    ("tokens", "group", "kv_heads", "window"), [(64, 7, 1, None), (160, 4, 2, 1000), (544, 16, 8, 300)]
)
def test_every_token_meets_each_key_that_it_sees_exactly_once(tokens, group, kv_heads, window):
    rng = np.random.default_rng(0)
    plan = planner(tokens=tokens, group=group, kv_heads=kv_heads, window=window)
    # Equal counts leave the most tiles partly empty, which is what the lists' sizes must allow for.
    steps = [np.full(min(SEQUENCES, tokens // count), count) for count in range(1, 18)]
    steps += [1 + rng.multinomial(tokens - size, rng.dirichlet([0.2] * size)) for size in range(1, SEQUENCES, 3)]
    for counts in steps:
        contexts = counts + rng.integers(2 ** rng.integers(1, 17, len(counts)))
        launches = jax.device_get(plan(batch_of(counts, contexts))).launches
        served = sum(launch.serves.astype(int) for launch in launches)
        assert served.tolist() == [1] * counts.sum() + [0] * (tokens - counts.sum())
        owners = np.repeat(np.arange(len(counts)), counts)
        for token, sequence in enumerate(owners):
            position = contexts[sequence] - (counts[: sequence + 1].sum() - token)
            oldest = 0 if window is None else max(0, position - window + 1)
            [launch] = [launch for launch in launches if launch.serves[token]]
            for member in (0, group - 1):
                tile, row = divmod(launch.result_rows[token] + member, launch.tile.rows)
                first, count = (tile, 1) if launch.merges is None else launch.merges[tile]
                split = Split(*launch.splits[range(first, first + count)].T)
                assert (split.slot == sequence).all()
                assert split.place.tolist() == list(range(count))
                assert (split.query_row + row == token * group + member).all()
                assert (split.context_row + row == position * group + member).all()
                assert (split.key_start < split.key_stop).all()
                assert (split.key_start[1:] == split.key_stop[:-1]).all()
                assert oldest - PAGE_SIZE - launch.tile.rows < split.key_start[0] <= oldest
                assert position < split.key_stop[-1] <= contexts[sequence]


@pytest.mark.parametrize("count", [1, 16], ids=["decode", "prefill"])
def test_one_long_context_among_short_ones_is_spread_over_the_card(count):
    work = planner(tokens=64, group=4, kv_heads=8)(batch_of([1] * 20 + [count], [100] * 20 + [100_000]))
    split = Split(*np.concatenate([launch.splits for launch in work.launches]).T)
    lengths = (split.key_stop - split.key_start)[split.slot == 20]
    assert lengths.sum() == 100_000
    assert lengths.max() <= 100_000 * 8 / 132  # An H100 has 132 SMs, and each split is 8 blocks.


def test_the_lists_do_not_grow_with_the_page_table():
    plan = planner(tokens=64, group=4, kv_heads=8)
    assert plan.eval_shape(batch_of([1], [1], max_pages=1)) == plan.eval_shape(batch_of([1], [1], max_pages=8192))
