"""A picture's tokens see all of it, in the GPU's kernel as in the fallback."""

from dataclasses import replace

import numpy as np
import pytest

from jaxserve.pallas_kernels.attention import xla as attention_xla
from jaxserve.pallas_kernels.attention.examples import with_pictures
from tests.gpu_support import reset_interpreter
from tests.pallas_kernels.attention.attention_cases import build_case
from tests.pallas_kernels.attention.test_attention_gpu import CP_ASYNC, SPLIT, TMA, UNOPTIMISED, WGMMA, attend
from tests.pallas_kernels.attention.test_attention_gpu import pytestmark as pytestmark
from tests.processes import needs_cuda_plugin, report_of


@needs_cuda_plugin
@pytest.mark.exhaustive
@pytest.mark.parametrize("sm", [80, 86, 90, 100, 120])
def test_it_spills_no_registers_with_gemmas_heads(sm):
    variants = [f"head_dim={size},group=2,window=1024,two_way=1" for size in (128, 256)]
    for report in report_of("tests.pallas_kernels.attention.compile_attention_gpu", sm, *variants).values():
        assert report["spilled_bytes"]
        assert not any(report["spilled_bytes"])
        assert not report["warnings"]


@pytest.mark.parametrize(
    ("sm", "tiles", "window"), [(CP_ASYNC, SPLIT, 50), pytest.param(TMA, WGMMA, None, marks=pytest.mark.exhaustive)]
)
def test_the_gpus_kernel_attends_both_ways_as_the_fallback_does(sm, tiles, window):
    causal = build_case([(1, 40), (100, 170), (7, 9)], window=window)
    case = replace(causal, batch=with_pictures(causal.batch))
    try:
        result = attend(case, sm, tiles=tiles).astype(np.float32)
    finally:
        reset_interpreter()
    expected, one_way = (
        each.run(attention_xla.paged_attention, UNOPTIMISED).astype(np.float32) for each in (case, causal)
    )
    np.testing.assert_allclose(result, expected, atol=0.03)
    assert np.abs(expected - one_way).max() > 0.3
