import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.pallas_kernels.attention.xla import CPU_BLOCKING, GPU_BLOCKING, paged_attention
from tests.pallas_kernels.attention.attention_cases import assert_matches_reference, build_case

MIXED = [(1, 1), (1, 700), (1, 64), (1, 65), (150, 150), (1, 33), (70, 401), (2, 2)]


@pytest.mark.parametrize(
    ("blocking", "options"),
    [
        (CPU_BLOCKING, {"sinks": True, "table": 1}),
        (CPU_BLOCKING, {"window": 1, "fp8": True}),
        (CPU_BLOCKING, {"window": 50, "softcap": 1.5, "table": 2}),
        (CPU_BLOCKING, {"window": 200, "softcap": 3.0, "sinks": True}),
        (CPU_BLOCKING, {"value_dim": 40}),
        (GPU_BLOCKING, {"layers_per_entry": 3}),
        (GPU_BLOCKING, {"window": 50, "softcap": 1.5, "sinks": True, "table": 1, "fp8": True}),
    ],
)
def test_a_mixed_batch_on_a_pool_of_nan_matches_dense_attention(blocking, options):
    case = build_case(MIXED, heads=6, kv_heads=2, dtype=jnp.float32, **options)
    assert_matches_reference(case.run(paged_attention, blocking=blocking), case)


@pytest.mark.parametrize(
    ("head_dim", "page_size", "kv_heads", "fp8"), [(64, 16, 4, False), (80, 32, 1, True), (256, 64, 2, False)]
)
def test_other_heads_and_pages_match_in_bfloat16(head_dim, page_size, kv_heads, fp8):
    case = build_case(MIXED, head_dim=head_dim, page_size=page_size, kv_heads=kv_heads, fp8=fp8)
    assert_matches_reference(case.run(paged_attention), case)


@pytest.mark.parametrize("lengths", [[], [(1, 300)], [(5, 5)], [(1, 9)] * 5])
def test_batches_without_padding_or_without_one_kind_of_sequence_match(lengths):
    case = build_case(lengths, tokens=max(sum(count for count, _ in lengths), 1), dtype=jnp.float32)
    assert_matches_reference(case.run(paged_attention), case)


@pytest.mark.parametrize(("poisoned", "fp8"), [((0, 2, 4, 6), False), ((1, 3, 5, 7), True)])
def test_one_sequences_nan_reaches_no_other(poisoned, fp8):
    case = build_case(MIXED, poisoned=poisoned, dtype=jnp.float32, fp8=fp8)
    result = case.run(paged_attention)
    assert_matches_reference(result, case)
    assert all(np.isnan(result[case.rows(sequence)]).all() for sequence in poisoned)
