"""The GPU check's search for attention's tiles, and its check of equal bits."""

from dataclasses import asdict, dataclass, replace

import jax.numpy as jnp

from jaxserve.bench.gpu_check import kernel_check
from jaxserve.bench.gpu_check.cases import Context
from jaxserve.pallas_kernels.attention.gpu_tiles import default_tiles
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from tests.tuned_files import installed

H100 = {"kind": "NVIDIA H100 80GB HBM3", "compute_capability": 90}


def made_up_times(context, tiles, known):
    """A third decode stage and longer spans help, more blocks help too little, and longer chunks are wrong."""
    if tiles.keys == 128:
        return {"problem": "it differs"}
    decode = 100 - 20 * (tiles.decode.stages == 3) - 0.1 * (tiles.decode.blocks > 528)
    prefill = 100 - 20 * (tiles.span == 1024)
    return {"tiles": asdict(tiles), "us": {"decode": [decode], "prefill": [prefill]} | known}


def test_the_search_keeps_each_clear_gain_and_the_kernel_reads_its_file(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_check, "_try_tiles", made_up_times)
    monkeypatch.setattr(kernel_check, "_card_kernel", lambda: PallasAttention(compute_capability=90))
    with installed({}, tmp_path):
        untuned = default_tiles(compute_capability=90, head_dim=128)
        others = [{"head_dim": 64}, {"head_dim": 128, "fp8": True}, {"head_dim": 128, "wgmma": False}]
        before = [default_tiles(compute_capability=90, **case) for case in others]
        context = Context(is_rehearsal=False)
        for case in kernel_check.tune(context):
            context.findings[case.name] = case.run()

    with installed(kernel_check.tile_files(context.findings, H100), tmp_path):
        tuned = PallasAttention(compute_capability=90).tiles_for(128, jnp.bfloat16)
        assert tuned == replace(untuned, span=1024, decode=replace(untuned.decode, stages=3))
        assert [default_tiles(compute_capability=90, **case) for case in others] == before


def test_a_search_that_timed_nothing_writes_no_file():
    assert kernel_check.tile_files({"defaults": {"problem": "it crashed"}}, H100) == {}


@dataclass(frozen=True, kw_only=True)
class FollowsTheBatch(PallasAttention):
    """Stands in for the kernel, and is out by one bit in a step of a single token."""

    def __call__(self, queries, *_, scale):
        return queries * (1 + 2**-7) if len(queries) == 1 else queries


def test_one_bit_that_follows_the_batch_is_a_problem():
    finding = kernel_check._compare_bits(Context(is_rehearsal=True), FollowsTheBatch(compute_capability=90))
    assert "one decode" in finding["problem"]
    assert "many decodes" not in finding["problem"]
