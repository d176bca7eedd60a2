"""gpu_check's matmul parts: what they notice, what they would run on a card, and the file that their search leaves."""

from dataclasses import asdict, replace

import jax.numpy as jnp
import pytest

from jaxserve.bench.gpu_check import matmul_check
from jaxserve.bench.gpu_check.cases import Context
from jaxserve.bench.gpu_check.matmul_products import Product, compare
from jaxserve.pallas_kernels.gpus import ARCHITECTURES
from jaxserve.pallas_kernels.matmul.gpu_tiles import dense_is_cheap, tiles_for
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import MatrixForm
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from tests.tuned_files import installed

SMALL = Product(form=MatrixForm(code=None, outputs=64, inputs=64, dtype=jnp.bfloat16), rows=8)
H100 = {"kind": "H100", "compute_capability": 90}


def test_a_wrong_matmul_is_reported_and_not_timed():
    class Negated(XlaMatmul):
        def __call__(self, *arguments, **options):
            return -super().__call__(*arguments, **options)

    finding = matmul_check._time(Negated(), SMALL)
    assert list(finding) == ["problem"]
    assert "differs" in finding["problem"]


def test_bits_that_follow_the_batch_are_reported():
    class Drifting(XlaMatmul):
        def __call__(self, inputs, *arguments, **options):
            return super().__call__(inputs, *arguments, **options) + 1e-5 * len(inputs)

    assert "other bits among 3 rows" in compare(Drifting(), SMALL, (3,))["problem"]


def findings_of(part, device, monkeypatch, time_of=lambda kernel: 1.0):
    """Runs a part's real cases, with stand-ins for all that needs a card."""

    def compare(kernel, product, fewer_rows=()):
        assert kernel.takes(kernel.form_in_use(product.form), is_grouped=bool(product.experts))
        return {}

    monkeypatch.setattr(matmul_check, "compare", compare)
    monkeypatch.setattr(matmul_check, "microseconds", lambda kernel, *products: time_of(kernel))
    context = Context(is_rehearsal=False, device=device)
    for case in part(context):
        assert case.name not in context.findings
        context.findings[case.name] = case.run()
    return context.findings


@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_no_case_compares_the_fallback_with_itself(sm, monkeypatch):
    device = {"compute_capability": sm}
    for part in (matmul_check.check, matmul_check.time, matmul_check.tune):
        assert findings_of(part, device, monkeypatch)
    assert bool(findings_of(matmul_check.cp_async, device, monkeypatch)) == (sm >= 90)


def test_the_kernel_reads_the_changes_that_gained_more_than_noise(monkeypatch, tmp_path):
    present = tiles_for(90, wgmma=True, bits=4)

    def time_of(kernel):
        tiles = getattr(kernel, "tiles", None) or present
        return (0.8 if tiles.blocks == 4 else 1) * (0.9 if tiles.abreast == 8 else 1) * (1 - tiles.stages / 1000)

    findings = findings_of(matmul_check.tune, H100, monkeypatch, time_of)
    with installed(matmul_check.tile_files(findings, H100), tmp_path):
        planner = PallasMatmul(compute_capability=90).planner(replace(SMALL.form, outputs=128), is_grouped=True)
    assert asdict(planner.tiles) == asdict(present) | {"blocks": 4, "abreast": 8}


@pytest.mark.parametrize(
    ("change", "is_cheap"), [({"cost_percent": 9.9}, True), ({"cost_percent": 10.0}, False), ({"problem": "?"}, False)]
)
def test_dense_products_are_ours_only_if_every_case_cost_under_a_tenth(change, is_cheap, monkeypatch, tmp_path):
    findings = findings_of(matmul_check.tune, H100, monkeypatch)
    findings["dense, Llama-3.1-8B, 64 rows"] = change
    with installed(matmul_check.tile_files(findings, H100), tmp_path):
        assert dense_is_cheap(90) == is_cheap
        assert not dense_is_cheap(80)
