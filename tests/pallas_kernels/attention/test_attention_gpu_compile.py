"""The GPU attention kernel compiled to machine code for each architecture, on a pool of 64 GB."""

from functools import cache

import jax
import pytest

from tests.processes import needs_cuda_plugin, report_of

pytestmark = needs_cuda_plugin

# A bucket of 64 tokens splits prefill tiles, and one of 2,048 does not.
NARROW = "head_dim=64,group=7,float16=1,sinks=1"
SPLIT = "head_dim=128,window=4096,tokens=64"
WHOLE = "head_dim=128"
WIDE = "head_dim=256,group=2,softcap=50"
WIDEST = "head_dim=512,group=8,kv_heads=2,tokens=64"
LATENT = "head_dim=576,value_dim=512,group=16,kv_heads=1,tokens=64"
FP8 = ",fp8=1"
TMA = "cp.async.bulk.tensor.shared::" + ("cta" if jax.__version_info__ >= (0, 12) else "cluster")
"""sm_120 has only the first form in hardware, and calls its driver for the second."""
TOO_MANY_ROWS, TOO_MANY_STAGES = "group=32,prefill_rows=128", "group=32,prefill_stages=7"
USUAL = {
    80: (NARROW, SPLIT, WIDE + FP8),
    86: (NARROW, SPLIT + FP8, WIDE),
    90: (NARROW + FP8, SPLIT, WHOLE),
    100: (WHOLE,),
    120: (WHOLE,),
}
EXHAUSTIVE = {
    80: (WHOLE,),
    86: (),
    89: (NARROW, SPLIT, WIDE + FP8),
    90: (WIDE, WHOLE + FP8 + ",softcap=50,sinks=1,window=128", "head_dim=96,page_size=64", WHOLE + ",wgmma=0"),
    100: (NARROW + FP8, SPLIT, WIDE + FP8),
    120: (NARROW, SPLIT + FP8, WIDE + FP8),
}
EXHAUSTIVE = {sm: (*some, WIDEST, WIDEST + FP8, LATENT, LATENT + FP8) for sm, some in EXHAUSTIVE.items()}
each_compilation = pytest.mark.parametrize(
    ("sm", "variant"),
    [
        pytest.param(sm, variant, marks=marks)
        for table, marks in ((USUAL, ()), (EXHAUSTIVE, pytest.mark.exhaustive))
        for sm, variants in table.items()
        for variant in variants
    ],
)


@cache
def compile_together(sm, variants):
    return report_of("tests.pallas_kernels.attention.compile_attention_gpu", sm, *variants)


def compiled(sm, variant):
    usual = USUAL.get(sm, ()) + ((TOO_MANY_ROWS, TOO_MANY_STAGES) if sm == 86 else ())
    return compile_together(sm, usual if variant in usual else EXHAUSTIVE[sm])[variant]


@each_compilation
def test_the_default_tiles_fit_in_registers_and_shared_memory(sm, variant):
    report = compiled(sm, variant)
    assert "error" not in report
    assert report["targets"] == [f"{sm}a" if sm >= 90 else str(sm)]
    assert len(report["spilled_bytes"]) >= 2  # Decode and prefill. A merge may be an earlier variant's.
    assert not any(report["spilled_bytes"])
    assert not report["warnings"]  # Such as that wgmma was serialised, or setmaxnreg ignored.


@each_compilation
def test_pages_load_asynchronously_from_a_pool_that_is_never_copied(sm, variant):
    report = compiled(sm, variant)
    assert report["temporary_bytes"] < 2**28  # One layer of the pool is 2 GB.
    assert report["loads"] == [TMA if sm >= 90 else "cp.async.cg"]
    assert sm >= 90 or report["wide_row_offsets"]  # cp.async's addresses are computed in 64 bits.


@each_compilation
def test_only_hopper_prefills_with_wgmma_and_its_warpgroups_share_the_registers_that_they_start_with(sm, variant):
    report = compiled(sm, variant)
    if sm != 90 or variant.startswith((WIDE, WIDEST, LATENT)) or "wgmma=0" in variant:
        assert (report["products"], report["register_limits"]) == (["mma.sync"], [])
        return
    assert report["products"] == ["mma.sync", "wgmma.mma_async"]
    loader, multiplier = report["register_limits"]
    [at_launch] = report["wgmma_registers"]
    assert loader <= at_launch <= multiplier
    assert loader + 2 * multiplier <= 3 * at_launch


def test_a_tile_with_too_many_rows_is_seen_to_spill():
    assert any(compiled(86, TOO_MANY_ROWS)["spilled_bytes"])


def test_a_tile_with_too_many_stages_is_refused_for_its_shared_memory():
    assert "exceeds available shared memory" in compiled(86, TOO_MANY_STAGES)["error"]


@pytest.mark.exhaustive
def test_every_change_that_the_gpu_check_tries_compiles_for_an_h100():
    spills = report_of("tests.pallas_kernels.attention.compile_candidates")
    assert len(spills) == 8
    assert all(max(spilled) <= 32 for spilled in spills.values()), spills  # Longer chunks crowd the loader a little.
