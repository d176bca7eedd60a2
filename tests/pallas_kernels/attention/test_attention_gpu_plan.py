"""The GPU attention kernel's work lists, on batches too large for the interpreter."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.gpu import plan_work
from jaxserve.pallas_kernels.attention.gpu_plan import Merge, Split
from jaxserve.pallas_kernels.attention.gpu_tiles import default_tiles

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
    return jax.jit(
        partial(
            plan_work, tokens=tokens, **shape, window=window, tiles=default_tiles(compute_capability=90, head_dim=128)
        )
    )


def span_edges(spans, context):
    edges = [0]
    while edges[-1] <= context:
        doublings = max(0, (len(edges) - 1) // spans.per_doubling - 1)
        edges.append(edges[-1] + (spans.shortest << doublings))
    return np.array(edges)


def splits_by_tile(launch, edges):
    """Each tile's splits, once it is seen that they are whole spans, and that their parts are just those it merges."""
    splits = Split(*launch.splits.T)
    real = splits.key_start < splits.key_stop
    splits = Split(*launch.splits[real].T)
    assert (np.searchsorted(edges, splits.key_start, "right") - 1 == splits.first_span).all()
    assert (np.searchsorted(edges, splits.key_stop) == splits.end_span).all()
    assert (splits.folds | (splits.key_start == edges[splits.first_span])).all()
    ends = np.cumsum(np.where(splits.folds, 1, splits.end_span - splits.first_span))
    assert splits.part.tolist() == [0, *ends][:-1]
    assert (ends <= launch.num_parts).all()
    firsts = np.flatnonzero(splits.folds)
    if launch.merges is not None:
        merges = Merge(*launch.merges[: len(firsts)].T)
        assert merges.first_part.tolist() == splits.part[firsts].tolist()
        assert merges.num_parts.tolist() == np.diff([*merges.first_part, *ends[-1:]]).tolist()
        assert merges.context_row.tolist() == splits.context_row[firsts].tolist()
    return [Split(*rows.T) for rows in np.split(launch.splits[real], firsts[1:])]


@pytest.mark.parametrize(
    ("tokens", "group", "kv_heads", "window"),
    [(64, 7, 1, None), (160, 4, 2, 1000), (544, 16, 8, 300), (128, 4, 8, None)],
)
def test_every_token_meets_each_key_that_it_sees_once_and_in_order(tokens, group, kv_heads, window):
    rng = np.random.default_rng(0)
    plan = planner(tokens=tokens, group=group, kv_heads=kv_heads, window=window)
    # Equal counts leave the most tiles partly empty, which is what the lists' sizes must allow for.
    steps = [np.full(min(SEQUENCES, tokens // count), count) for count in range(1, 18)]
    steps += [1 + rng.multinomial(tokens - size, rng.dirichlet([0.2] * size)) for size in range(1, SEQUENCES, 3)]
    for counts in steps:
        contexts = counts + rng.integers(2 ** rng.integers(1, 17, len(counts)))
        work = jax.device_get(plan(batch_of(counts, contexts)))
        launches = work.launches
        edges = span_edges(work.spans, contexts.max())
        splits = {id(launch): splits_by_tile(launch, edges) for launch in launches}
        served = sum(launch.serves.astype(int) for launch in launches)
        assert served.tolist() == [1] * counts.sum() + [0] * (tokens - counts.sum())
        owners = np.repeat(np.arange(len(counts)), counts)
        for token, sequence in enumerate(owners):
            position = contexts[sequence] - (counts[: sequence + 1].sum() - token)
            oldest = 0 if window is None else max(0, position - window + 1)
            [launch] = [launch for launch in launches if launch.serves[token]]
            for member in (0, group - 1):
                tile, row = divmod(launch.result_rows[token] + member, launch.tile.rows)
                split = splits[id(launch)][tile]
                assert (split.slot == sequence).all()
                assert (split.query_row + row == token * group + member).all()
                assert (split.context_row + row == position * group + member).all()
                assert (split.key_start[1:] == split.key_stop[:-1]).all()
                assert oldest - PAGE_SIZE - launch.tile.rows < split.key_start[0] <= oldest
                assert position < split.key_stop[-1] <= contexts[sequence]


@pytest.mark.parametrize("count", [1, 16], ids=["decode", "prefill"])
def test_one_long_context_among_short_ones_is_spread_over_the_card(count):
    work = planner(tokens=64, group=4, kv_heads=8)(batch_of([1] * 20 + [count], [100] * 20 + [100_000]))
    split = Split(*np.concatenate([launch.splits for launch in work.launches]).T)
    lengths = (split.key_stop - split.key_start)[split.slot == 20].clip(0)
    assert lengths.sum() == 100_000
    assert lengths.max() <= 2 * 100_000 * 8 / 132  # An H100 has 132 SMs, a split is 8 blocks, and spans are whole.


def test_long_contexts_with_more_spans_than_there_is_room_for_are_still_split():
    work = jax.device_get(planner(tokens=256, group=4, kv_heads=8)(batch_of([256], [100_000])))
    tiles = splits_by_tile(work.launches[1], span_edges(work.spans, 100_000))
    assert len(tiles) == 8
    assert max((split.key_stop - split.key_start).max() for split in tiles) < 55_000


def test_the_lists_do_not_grow_with_the_page_table():
    plan = planner(tokens=64, group=4, kv_heads=8)
    assert plan.eval_shape(batch_of([1], [1], max_pages=1)) == plan.eval_shape(batch_of([1], [1], max_pages=8192))
