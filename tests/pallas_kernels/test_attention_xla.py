from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jaxserve.pallas_kernels.attention_xla import CPU_BLOCKING, GPU_BLOCKING, paged_attention
from tests.pallas_kernels.attention_cases import assert_matches_reference, build_case

MIXED = [(1, 1), (1, 700), (1, 64), (1, 65), (150, 150), (1, 33), (70, 401), (2, 2)]


def attend(case, **options):
    return jax.jit(partial(paged_attention, scale=case.scale, **options))(*case.arguments)


@pytest.mark.parametrize("window", [None, 1, 50, 200])
@pytest.mark.parametrize("blocking", [CPU_BLOCKING, GPU_BLOCKING], ids=["cpu", "gpu"])
def test_a_mixed_batch_on_a_pool_of_nan_matches_dense_attention(window, blocking):
    case = build_case(MIXED, heads=6, kv_heads=2, dtype=jnp.float32)
    assert_matches_reference(attend(case, window=window, blocking=blocking), case, window=window)


@pytest.mark.parametrize(("head_dim", "page_size", "kv_heads"), [(64, 16, 4), (80, 32, 1), (256, 64, 2)])
def test_other_heads_and_pages_match_in_bfloat16(head_dim, page_size, kv_heads):
    case = build_case(MIXED, head_dim=head_dim, page_size=page_size, kv_heads=kv_heads)
    assert_matches_reference(attend(case), case)


@pytest.mark.parametrize("lengths", [[], [(1, 300)], [(5, 5)], [(1, 9)] * 5])
def test_batches_without_padding_or_without_one_kind_of_sequence_match(lengths):
    case = build_case(lengths, tokens=max(sum(count for count, _ in lengths), 1), dtype=jnp.float32)
    assert_matches_reference(attend(case), case)


@pytest.mark.parametrize("poisoned", [(0, 2, 4, 6), (1, 3, 5, 7)])
def test_one_sequences_nan_reaches_no_other(poisoned):
    case = build_case(MIXED, poisoned=poisoned, dtype=jnp.float32)
    assert_matches_reference(attend(case), case)
