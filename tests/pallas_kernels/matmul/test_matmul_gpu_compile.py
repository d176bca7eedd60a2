"""The GPU matmul kernel compiled to machine code for each architecture, on stacks of more than 2^32 bytes."""

import pytest

from tests.processes import needs_cuda_plugin, report_of

pytestmark = needs_cuda_plugin

MOST_REGISTERS = "code=int4,zeros=1,group_size=32,scales=float16,rows=2048"
QWEN_AWQ = "code=int4,zeros=1,dtype=float16"
GLM = "code=int8,group_size=0,inputs=6848,outputs=4096,rows=16,result=float32"
MISTRAL_LARGE = "code=fp8,scales=float32,inputs=7168,outputs=12288,stack=88,rows=64"
MIXTRAL = "code=plain,inputs=6144,outputs=4096,stack=448,tiles=16,rows=128"
QWEN_NEXT = "code=int4,group_size=32,inputs=512,outputs=2048,stack=24576,tiles=10,rows=8"
GPT_OSS = "code=fp4,group_size=32,inputs=2880,outputs=2880,stack=4608,tiles=4,rows=8"
VARIANTS = {
    80: (MOST_REGISTERS, GLM),
    86: (QWEN_AWQ, MIXTRAL),
    89: (QWEN_NEXT, MISTRAL_LARGE),
    90: (MOST_REGISTERS, GPT_OSS),
}


@pytest.mark.parametrize("sm", VARIANTS)
def test_real_shapes_fit_the_card_and_stream_from_a_stack_that_is_never_copied(sm):
    reports = report_of("tests.pallas_kernels.matmul.compile_matmul_gpu", sm, *VARIANTS[sm])
    for variant in VARIANTS[sm]:
        report = reports[variant]
        assert (report["targets"], report["spilled_bytes"]) == ([str(sm)], [0]), variant
        assert report["loads"] == ["cp.async.bulk.tensor" if sm == 90 else "cp.async.cg"], variant
        assert report["argument_bytes"] > 2**32
        assert report["temporary_bytes"] < 2**25, variant
        assert report["wide_row_offsets"] or sm == 90, variant  # TMA works out addresses itself.
