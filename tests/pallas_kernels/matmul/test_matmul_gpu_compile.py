"""The GPU matmul kernel compiled to machine code for each architecture, on stacks of more than 2^32 bytes."""

from itertools import product

import pytest

from tests.processes import needs_cuda_plugin, report_of

pytestmark = needs_cuda_plugin

AWQ_PREFILL = "code=int4,zeros=1,group_size=32,scales=float16,rows=2048"
QWEN_AWQ = "code=int4,zeros=1,dtype=float16"
GLM = "code=int8,group_size=0,inputs=6848,outputs=4096,rows=16,result=float32"
MISTRAL_LARGE = "code=fp8,scales=float32,inputs=7168,outputs=12288,stack=88,rows=64"
MIXTRAL = "code=plain,inputs=6144,outputs=4096,stack=448,tiles=16,rows=128"
QWEN_NEXT = "code=int4,group_size=32,inputs=512,outputs=2048,stack=24576,tiles=10,rows=8"
GPT_OSS = "code=fp4,group_size=32,inputs=2880,outputs=2880,stack=4608,tiles=4,rows=8"
LLAMA_MLP = "code=plain,inputs=4096,outputs=28672,stack=32,rows=2048"
NVFP4 = "code=nvfp4,group_size=16,rows=2048"
INT8_W8A8 = "code=int8,activations=dynamic,group_size=0,scales=float32,inputs=6848,rows=2048"
FP8_W8A8 = "code=fp8,activations=static,group_size=0,scales=float32"
FP8_BLOCKS = "code=fp8,activations=dynamic,scales=float32,rows=2048"
VARIANTS = {
    80: {AWQ_PREFILL: "mma bf16", GLM: "mma bf16", INT8_W8A8: "mma s8"},
    86: {QWEN_AWQ: "mma f16", MIXTRAL: "mma bf16", NVFP4: "mma bf16"},
    89: {QWEN_NEXT: "mma bf16", MISTRAL_LARGE: "mma bf16", FP8_BLOCKS: "mma e4m3"},
    90: {
        AWQ_PREFILL: "wgmma bf16",
        GPT_OSS: "wgmma bf16",
        LLAMA_MLP: "wgmma bf16",
        INT8_W8A8: "wgmma s8",
        FP8_BLOCKS: "wgmma e4m3",
        f"{QWEN_AWQ},wgmma=0": "mma f16",
    },
    100: {NVFP4: "mma bf16", FP8_W8A8: "mma e4m3"},
    120: {NVFP4: "mma bf16", FP8_BLOCKS: "mma e4m3"},
}


def assert_fits_the_card(sm, variant, report):
    assert (report["targets"], report["spilled_bytes"]) == ([str(sm)], [0]), variant
    assert report["warnings"] == [], variant  # Such as that wgmma is serialised.
    assert report["loads"] == ["cp.async.bulk.tensor" if sm >= 90 else "cp.async.cg"], variant
    if report["asked_registers"]:  # Warpgroups that ask for more than their block has wait for ever.
        producer, consumer = sorted(report["asked_registers"])
        assert producer + 2 * consumer <= 3 * report["registers"][0], variant


@pytest.mark.parametrize("sm", VARIANTS)
def test_real_shapes_fit_the_card_and_stream_from_a_stack_that_is_never_copied(sm):
    reports = report_of("tests.pallas_kernels.matmul.compile_matmul_gpu", sm, *VARIANTS[sm])
    for variant, instruction in VARIANTS[sm].items():
        report = reports[variant]
        assert_fits_the_card(sm, variant, report)
        assert report["instructions"] == [instruction], variant
        assert report["argument_bytes"] > 2**32
        assert report["temporary_bytes"] < 2**25, variant
        assert report["wide_row_offsets"] or sm >= 90, variant  # TMA works out addresses itself.
    if INT8_W8A8 in reports:  # The interpreter cannot show that a segment's scaling is kept apart from its addition.
        assert reports[INT8_W8A8]["rounds_before_adding"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("sm", VARIANTS)
@pytest.mark.parametrize(
    "shape", ["rows=32", "rows=2048", "rows=2048,outputs=28672", "tiles=64,rows=128,outputs=1024,dtype=float16"]
)
def test_every_form_fits_the_card(sm, shape):
    forms = [
        "code=plain",
        "code=int4,zeros=1,group_size=32",
        "code=int4,zeros=1",
        "code=fp8,scales=float32",
        "code=nvfp4,group_size=16",
    ]
    for code, group_size in product(("int8", "fp8") if sm >= 89 else ("int8",), (0, 128)):
        forms.append(f"code={code},activations=dynamic,group_size={group_size},scales=float32")
    variants = [f"{form},{shape},stack=8" for form in forms]
    for variant, report in report_of("tests.pallas_kernels.matmul.compile_matmul_gpu", sm, *variants).items():
        assert_fits_the_card(sm, variant, report)
