"""The GPU attention kernel compiled to machine code for each architecture, on a pool of 64 GB."""

from functools import cache

import pytest

from tests.processes import needs_cuda_plugin, output_of, report_of

pytestmark = needs_cuda_plugin

# A bucket of 64 tokens splits prefill tiles, and one of 2,048 does not.
VARIANTS = {
    64: "head_dim=64,group=7,float16=1,sinks=1",
    128: "head_dim=128,window=4096,tokens=64",
    256: "head_dim=256,group=2,softcap=50",
}
FP8_HEAD_DIMS = {80: 256, 86: 128, 89: 256, 90: 64}
"""Each architecture compiles one of its variants with an FP8 pool."""
TOO_MANY_ROWS, TOO_MANY_STAGES = "group=32,prefill_rows=128", "group=32,prefill_stages=7"
ADA = pytest.param(89, marks=pytest.mark.exhaustive)  # It loads as sm_86 does, and widens FP8 as sm_90 does.
each_architecture = pytest.mark.parametrize("sm", [80, 86, ADA, 90])


@cache
def compile_for(sm):
    variants = {size: f"{variant},fp8={int(size == FP8_HEAD_DIMS[sm])}" for size, variant in VARIANTS.items()}
    if sm == 86:
        variants |= {"too many rows": TOO_MANY_ROWS, "too many stages": TOO_MANY_STAGES}
    reports = report_of("tests.pallas_kernels.attention.compile_attention_gpu", sm, *variants.values())
    return {name: reports[variant] for name, variant in variants.items()}


@each_architecture
@pytest.mark.parametrize("head_dim", VARIANTS)
def test_the_default_tiles_fit_in_registers_and_shared_memory(sm, head_dim):
    report = compile_for(sm)[head_dim]
    assert "error" not in report
    assert report["targets"] == [str(sm)]
    assert len(report["spilled_bytes"]) >= 3  # Decode, its merge, and prefill.
    assert not any(report["spilled_bytes"])


@each_architecture
def test_pages_load_asynchronously_from_a_pool_that_is_never_copied(sm):
    for head_dim in VARIANTS:
        report = compile_for(sm)[head_dim]
        assert report["loads"] == ["cp.async.bulk.tensor" if sm == 90 else "cp.async.cg"]
        assert report["temporary_bytes"] < 2**27  # One layer of the pool is 2 GB.


@pytest.mark.parametrize("sm", [80, 86, ADA])
def test_cp_async_turns_row_numbers_into_addresses_in_64_bits(sm):
    assert all(compile_for(sm)[head_dim]["wide_row_offsets"] for head_dim in VARIANTS)


def test_a_tile_with_too_many_rows_is_seen_to_spill():
    assert any(compile_for(86)["too many rows"]["spilled_bytes"])


def test_a_tile_with_too_many_stages_is_refused_for_its_shared_memory():
    assert "exceeds available shared memory" in compile_for(86)["too many stages"]["error"]


@pytest.mark.exhaustive
def test_every_tile_that_the_gpu_check_tries_lowers_for_an_h100():
    assert output_of("tests.pallas_kernels.attention.lower_candidates").split() == ["decode", "prefill"] * 6
