"""The GPU attention kernel in Pallas's interpreter, which here fails on a race or a missing wait."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.pallas_kernels.attention import gpu_wgmma
from jaxserve.pallas_kernels.attention import xla as attention_xla
from jaxserve.pallas_kernels.attention.examples import recut
from jaxserve.pallas_kernels.attention.gpu import paged_attention, plan_work, unsupported
from jaxserve.pallas_kernels.attention.gpu_softmax import Rows
from jaxserve.pallas_kernels.attention.gpu_tiles import Tile, Tiles, default_tiles
from tests.gpu_support import install_interpreter_shims, reset_interpreter
from tests.pallas_kernels.attention.attention_cases import assert_matches_reference, build_case

pytestmark = [
    pytest.mark.timeout(120, method="thread"),  # A signal cannot interrupt an interpreter that waits on a barrier.
    pytest.mark.filterwarnings("ignore:invalid value encountered in cast"),  # cp.async's shim spoils bytes with NaN.
]

CP_ASYNC, TMA = 86, 90
SPLIT = Tiles(keys=32, span=64, decode=Tile(rows=16, stages=3, blocks=6), prefill=Tile(rows=64, stages=2, blocks=12))
WGMMA = replace(SPLIT, keys=64, span=128, prefill=Tile(rows=128, stages=2, blocks=8, wgmma=True))
UNOPTIMISED = {"xla_backend_optimization_level": 0}
"""The interpreter's programs take far longer to compile than to run."""


def whole(tiles):
    return replace(tiles, decode=replace(tiles.decode, blocks=1), prefill=replace(tiles.prefill, blocks=1))


@pytest.fixture(autouse=True)
def fresh_interpreter():
    yield
    reset_interpreter()


def kernel(sm, **options):
    return partial(paged_attention, compute_capability=sm, interpret=install_interpreter_shims(), **options)


def attend(case, sm, **options):
    return case.run(kernel(sm, **options), UNOPTIMISED)


@pytest.mark.parametrize(
    ("sm", "tiles", "options"),
    [(CP_ASYNC, SPLIT, {"softcap": 1.5, "table": 1}), (TMA, WGMMA, {"sinks": True, "fp8": True})],
)
def test_a_mixed_batch_matches_the_reference_and_the_xla_fallback(sm, tiles, options):
    case = build_case([(1, 1), (1, 330), (1, 32), (40, 40), (3, 50), (1, 17), (11, 140)], **options)
    result = attend(case, sm, tiles=tiles)
    assert_matches_reference(result, case)
    fallback = case.run(attention_xla.paged_attention, UNOPTIMISED)
    np.testing.assert_allclose(result.astype(np.float32), fallback.astype(np.float32), atol=0.03)


@pytest.mark.parametrize(
    ("sm", "group", "head_dim", "page_size", "dtype", "options"),
    [
        (80, 1, 128, 16, jnp.bfloat16, {"fp8": True}),
        (90, 3, 256, 64, jnp.float16, {"softcap": 1.5, "sinks": True}),
        (86, 7, 96, 64, jnp.float16, {"sinks": True, "fp8": True}),
        (90, 8, 128, 32, jnp.bfloat16, {}),
        (89, 16, 192, 32, jnp.bfloat16, {}),
        (90, 20, 64, 16, jnp.bfloat16, {"sinks": True, "table": 2, "layers_per_entry": 2}),
        (86, 8, 512, 16, jnp.bfloat16, {"fp8": True, "layers_per_entry": 2}),
        (90, 16, 576, 16, jnp.bfloat16, {"value_dim": 512}),
        pytest.param(80, 32, 576, 32, jnp.float16, {"value_dim": 512, "fp8": True}, marks=pytest.mark.exhaustive),
        pytest.param(90, 4, 512, 64, jnp.bfloat16, {"window": 50}, marks=pytest.mark.exhaustive),
        pytest.param(90, 8, 128, 16, jnp.bfloat16, {"value_dim": 40, "fp8": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_each_head_and_page_shape_matches_the_reference(sm, group, head_dim, page_size, dtype, options):
    shape = {"heads": group, "kv_heads": 1, "head_dim": head_dim, "page_size": page_size, "dtype": dtype}
    case = build_case([(1, 230), (19, 375)] if head_dim <= 256 else [(1, 130), (5, 75)], **shape, **options)
    tiles = whole(default_tiles(compute_capability=sm, head_dim=head_dim, latent="value_dim" in options))
    assert_matches_reference(attend(case, sm, tiles=tiles), case)


@pytest.mark.parametrize(
    ("sm", "tiles", "options"),
    [
        (CP_ASYNC, SPLIT, {"window": 70, "sinks": True, "table": 1}),
        (TMA, SPLIT, {"window": 1}),
        (TMA, whole(WGMMA), {"window": 21, "softcap": 1.5}),
    ],
)
def test_a_window_hides_older_tokens_and_never_reads_their_pages(sm, tiles, options):
    case = build_case([(1, 200), (1, 9), (70, 190)], heads=1, kv_heads=1, **options)
    assert_matches_reference(attend(case, sm, tiles=tiles), case)


@pytest.mark.parametrize(("sm", "fp8"), [(CP_ASYNC, True), (TMA, False)])
def test_nan_in_one_sequence_reaches_no_other(sm, fp8):
    lengths = [(1, 20), (1, 70), (1, 5), (6, 6), (7, 40), (5, 33)]
    case = build_case(lengths, heads=4, kv_heads=1, poisoned=(1, 4), fp8=fp8)
    result = attend(case, sm, tiles=SPLIT)
    assert_matches_reference(result, case)
    assert np.isnan(result[case.rows(1)]).all()
    assert np.isnan(result[case.rows(4)]).all()


@pytest.mark.parametrize(
    "options",
    [
        {"window": 300, "sinks": True},
        pytest.param({"softcap": 1.5, "fp8": True, "dtype": jnp.float16}, marks=pytest.mark.exhaustive),
        pytest.param({"head_dim": 128, "value_dim": 64}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_tokens_bits_depend_on_no_batch_chunk_split_or_instruction(monkeypatch, options):
    # Rounding to 16 bits would hide nearly every difference, so the kernels return their float32 results' lowest byte.
    finish = Rows.finish
    monkeypatch.setattr(Rows, "finish", lambda *arguments: finish(*arguments).view(jnp.int32) & 255)
    case = build_case([(1, 90), (50, 410)], heads=3, kv_heads=1, **options)
    expected = attend(case, TMA, tiles=whole(WGMMA))
    assert len(np.unique(expected)) == 256
    # Decodes, drafts in a decode tile, and chunks that end on and off a span's edge, which is at the 24th token.
    tokens, batch = recut(case.batch, [(1, 49, 50), (1, 0, 1), (1, 22, 27), (1, 1, 24), (0, 0, 1), (1, 24, 49)])
    other = replace(case, queries=case.queries[tokens], batch=batch)
    mma = replace(WGMMA, decode=Tile(rows=16, stages=2, blocks=7), prefill=Tile(rows=32, stages=3, blocks=12))
    assert attend(other, CP_ASYNC, tiles=mma).tobytes() == expected[tokens].tobytes()


@pytest.mark.exhaustive
def test_the_splits_of_a_context_of_latents_are_merged():
    case = build_case([(1, 330), (2, 140)], heads=16, kv_heads=1, head_dim=576, value_dim=512)
    assert_matches_reference(
        attend(case, CP_ASYNC, tiles=replace(SPLIT, prefill=replace(SPLIT.prefill, rows=32))), case
    )


def test_a_step_without_sequences_gives_zeros():
    case = build_case([], tokens=16)
    assert not attend(case, TMA, tiles=SPLIT).any()


def test_one_plan_serves_every_layer_and_page_table_of_a_scan():
    case = build_case([(1, 150)], tokens=1)
    # Layer 2 holds layer 1's pages in reverse, and has a page table of its own.
    pool, table = case.pool.at[2].set(case.pool[1, ::-1]), case.batch.page_table
    batch = replace(case.batch, page_table=jnp.concatenate([table, pool.shape[1] - 1 - table]))
    shape = {"tokens": 1, "heads": 4, "kv_heads": 2, "head_dim": 64, "page_size": 16}

    @partial(jax.jit, compiler_options=UNOPTIMISED)
    def every_layer(queries, pool, batch):
        work = plan_work(batch, **shape, tiles=SPLIT)
        attend_layer = partial(kernel(CP_ASYNC, scale=case.scale, tiles=SPLIT, work=work), queries, pool)
        return jax.lax.map(lambda layer: attend_layer(layer, batch, slot_offset=layer // 2 * len(table)), jnp.arange(3))

    of_nan_layer, *others = np.asarray(every_layer(case.queries, pool, batch))
    assert np.isnan(of_nan_layer).all()
    for result in others:
        assert_matches_reference(result, case)


@pytest.mark.parametrize(
    ("sm", "omitted", "complaint"), [(TMA, "commit_smem", "race"), (CP_ASYNC, "wait_gmem_to_smem", "in flight")]
)
def test_the_interpreter_fails_a_kernel_that_skips_synchronisation(monkeypatch, sm, omitted, complaint):
    monkeypatch.setattr(plgpu, omitted, lambda *_: None)
    with pytest.raises(jax.errors.JaxRuntimeError, match=complaint):
        attend(build_case([(1, 150)], tokens=1), sm, tiles=whole(SPLIT))


def test_the_interpreter_fails_a_loader_that_refills_a_stage_which_wgmma_may_still_read(monkeypatch):
    load, wait = gpu_wgmma._load, plgpu.barrier_wait

    def load_without_waiting(ring, ready, consumed):
        monkeypatch.setattr(plgpu, "barrier_wait", lambda barrier: barrier.ref is consumed or wait(barrier))
        load(ring, ready, consumed)

    monkeypatch.setattr(gpu_wgmma, "_load", load_without_waiting)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"race|phase"):
        attend(build_case([(1, 150)], heads=20, kv_heads=1, tokens=1), TMA, tiles=whole(WGMMA))


def test_the_interpreter_shows_a_cp_async_wait_that_is_one_copy_short(monkeypatch):
    wait = plgpu.wait_gmem_to_smem
    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", lambda allowed: wait(allowed + 1 if allowed else 0))
    assert np.isnan(attend(build_case([(1, 150)], tokens=1), CP_ASYNC, tiles=whole(SPLIT))).all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": jnp.float32}, "float32"),
        ({"pool_dtype": jnp.float16}, "float16"),
        ({"head_dim": 80}, "80"),
        ({"page_size": 8}, "8"),
        ({"compute_capability": 75}, "sm_75"),
    ],
)
def test_an_unsupported_configuration_is_named(change, named):
    supported = {"dtype": jnp.bfloat16, "head_dim": 128, "page_size": 16, "compute_capability": 80}
    assert unsupported(**supported) is None
    assert unsupported(**supported | change).endswith(f"not {named}.")


def test_work_planned_for_another_window_is_refused():
    case = build_case([(1, 5)], window=4)
    plan = partial(plan_work, tokens=4, heads=4, kv_heads=2, head_dim=64, page_size=16, tiles=SPLIT)
    work = jax.eval_shape(plan, case.batch)
    with pytest.raises(ValueError, match="planned for"):
        attend(case, TMA, tiles=SPLIT, work=work)


def test_a_pool_whose_row_numbers_would_overflow_is_refused():
    case = build_case([(1, 5)])
    pool = jax.ShapeDtypeStruct((32, 2**20, 2, 2, 16, 64), jnp.bfloat16)
    with pytest.raises(ValueError, match="fewer pages"):
        jax.eval_shape(kernel(TMA, scale=case.scale, tiles=SPLIT), case.queries, pool, case.layer, case.batch)
