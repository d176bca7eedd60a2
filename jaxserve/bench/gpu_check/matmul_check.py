"""The matmul kernel's parts of the check. A rehearsal puts the XLA fallback in its place, on one small product."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax.numpy as jnp

from jaxserve.bench.gpu_check.cases import Case, Context, Finding
from jaxserve.bench.gpu_check.lowering import lowering_as
from jaxserve.bench.gpu_check.matmul_products import FALLBACK, Product, as_plain, compare, microseconds, rates
from jaxserve.pallas_kernels.matmul.gpu_plan import weight_bits
from jaxserve.pallas_kernels.matmul.gpu_tiles import DENSE_ENTRY, Tiles, entry_name
from jaxserve.pallas_kernels.matmul.kernel import PallasMatmul
from jaxserve.pallas_kernels.matmul.matrix import MatrixForm
from jaxserve.pallas_kernels.matmul.xla import XlaMatmul
from jaxserve.pallas_kernels.tuning import Entries, tuned_file

_SCHEMES: dict[str, dict[str, Any]] = {
    "bf16": {"code": None, "dtype": jnp.bfloat16},
    "AWQ": {"code": "int4", "dtype": jnp.bfloat16, "group_size": 128, "has_zeros": True},
    "FP8 W8A8 in blocks": {"code": "fp8", "dtype": jnp.float32, "group_size": 128, "activations": "dynamic"},
    "FP8 W8A8": {"code": "fp8", "dtype": jnp.float32, "activations": "static"},
    "int8 W8A8": {"code": "int8", "dtype": jnp.float32, "activations": "dynamic"},
    "NVFP4": {"code": "nvfp4", "dtype": jnp.uint8, "group_size": 16},
    "MXFP4": {"code": "fp4", "dtype": jnp.uint8, "group_size": 32},
    "FP8": {"code": "fp8", "dtype": jnp.float32},
}
_LAYERS = {
    "Llama-3.1-8B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    "Llama-3.1-70B / 4": ((2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)),
}
"""The outputs and inputs of a layer's four products."""
_DENSE_CASES = {
    f"dense, {model}, {rows} rows": (model, rows)
    for model, all_rows in zip(_LAYERS, ((1, 2048, 64, 256), (1, 2048)), strict=True)
    for rows in all_rows
}
_CHANGES = {"blocks": (1, 2, 4), "line": (128, 256), "stages": (4, 12), "width": (128, 256), "abreast": (8, 32)}
_LEAST_GAIN = 1.02
_CP_ASYNC = 89
"""The last architecture with those loads, and the only one of them with FP8."""


def check(context: Context) -> Iterator[Case]:
    """Each form against the fallback, and for equal bits. On sm_90, `mma` is checked too."""
    if context.is_rehearsal:
        yield Case("rehearsal", partial(compare, FALLBACK, _SMALL, (_SMALL.rows,)))
        return
    kernel = _own_kernel(context)
    for scheme in _SCHEMES:
        yield Case(scheme, partial(_compare_dense, kernel, scheme))
    wide = _product("AWQ", 28672, 1024, rows=1024, result_dtype=jnp.bfloat16)
    yield Case("AWQ, wide", partial(compare, kernel, wide, (3,)))
    halves = _product("AWQ", 4096, 4096, rows=1024, dtype=jnp.float16, result_dtype=jnp.float16)
    yield Case("AWQ, float16", partial(compare, kernel, halves, (3,)))
    for scheme, size in (("MXFP4", 2880), ("FP8 W8A8 in blocks", 4096)):
        experts = _product(scheme, size, size, rows=128, experts=8, result_dtype=jnp.bfloat16)
        yield Case(f"{scheme}, experts", partial(compare, kernel, experts, (8,)))
    if kernel.compute_capability == 90:
        for scheme in ("bf16", "AWQ", "FP8 W8A8 in blocks"):
            yield Case(f"{scheme}, mma", partial(_compare_dense, replace(kernel, wgmma=False), scheme))


def time(context: Context) -> Iterator[Case]:
    """Each form, beside the library's 16-bit product with as many weights."""
    if context.is_rehearsal:
        yield Case("rehearsal", partial(_time, FALLBACK, _SMALL))
        return
    kernel = _own_kernel(context)
    products = {
        f"{scheme}, {rows} rows": _product(scheme, 4096, 14336, rows=rows)
        for scheme in _SCHEMES
        for rows in ((1, 2048, 64) if scheme == "AWQ" else (1, 2048))
    }
    products["Mixtral 8x22B / 8"] = _product("bf16", 4096, 6144, rows=128, experts=8)
    products["Qwen3-30B-A3B, FP8"] = _product("FP8 W8A8 in blocks", 1536, 2048, rows=8, experts=64)
    products["gpt-oss"] = _product("MXFP4", 2880, 2880, rows=8, experts=16)
    for name, product in products.items():
        yield Case(name, partial(_time, kernel, product))
    if kernel.compute_capability == 90:
        for name in ("bf16, 1 rows", "AWQ, 1 rows", "AWQ, 2048 rows"):
            yield Case(f"{name}, mma", partial(_time, replace(kernel, wgmma=False), products[name]))


def cp_async(context: Context) -> Iterator[Case]:
    """The older cards' path, on a newer card."""
    if context.is_rehearsal:
        yield Case("rehearsal", partial(_with_cp_async, FALLBACK, _SMALL, ()))
    elif _own_kernel(context).compute_capability > _CP_ASYNC:
        kernel = PallasMatmul(compute_capability=_CP_ASYNC, dense=True)
        for scheme in _SCHEMES:
            yield Case(scheme, partial(_with_cp_async, kernel, _product(scheme, 4096, 14336, rows=1024), (3,)))


def tune(context: Context) -> Iterator[Case]:
    """What dense products cost on our kernel, and then one change after another to the best tiles so far."""
    if context.is_rehearsal:
        yield Case("dense", partial(_dense_cost, FALLBACK, [_SMALL]))
        yield Case("tiles", partial(_try_tiles, FALLBACK, "rehearsal", Tiles(), [_SMALL]))
        return
    kernel = _own_kernel(context)
    for name, (model, rows) in _DENSE_CASES.items():
        layer = [_product("bf16", outputs, inputs, rows=rows) for outputs, inputs in _LAYERS[model]]
        layer[1::2] = [replace(product, result_dtype=jnp.bfloat16) for product in layer[1::2]]  # As in a step.
        yield Case(name, partial(_dense_cost, kernel, layer), seconds=90)
    for scheme in ("bf16", "AWQ", "FP8 W8A8 in blocks"):
        shapes = _LAYERS["Llama-3.1-8B"][2:]
        products = [_product(scheme, outputs, inputs, rows=rows) for rows in (1, 2048) for outputs, inputs in shapes]
        yield from _search(context, kernel, products)


def tile_files(findings: dict[str, Finding], device: Finding) -> dict[str, str]:
    """The best tiles, and the worst cost of dense products if every one was measured."""
    entries: Entries = _best_tiles(findings)
    cost = max(findings.get(name, {}).get("cost_percent", math.inf) for name in _DENSE_CASES)
    if math.isfinite(cost):
        entries[DENSE_ENTRY] = {"cost_percent": math.floor(cost)}
    return tuned_file("matmul", entries, compute_capability=device["compute_capability"], card=device["kind"])


def _product(scheme: str, outputs: int, inputs: int, **options: Any) -> Product:
    fields = dict(_SCHEMES[scheme])
    groups = inputs // fields.pop("group_size", inputs)
    return Product(form=MatrixForm(outputs=outputs, inputs=inputs, groups=groups, **fields), **options)


_SMALL = _product("NVFP4", 64, 128, rows=512, experts=2)


def _own_kernel(context: Context) -> PallasMatmul:
    kernel = PallasMatmul(compute_capability=context.device["compute_capability"], dense=True)
    reason = kernel.unsupported(dtype=jnp.bfloat16)
    if reason:
        raise RuntimeError(reason)
    return kernel


def _compare_dense(kernel: XlaMatmul, scheme: str) -> Finding:
    """The largest batch adds up its segments in one block, and the others do not."""
    return compare(kernel, _product(scheme, 4096, 4096, rows=1024), (3, 100))


def _time(kernel: XlaMatmul, product: Product) -> Finding:
    """A kernel is timed only if it matches its fallback."""
    finding = compare(kernel, product)
    if "problem" in finding:
        return finding
    ours = microseconds(kernel, product)
    return {"ours_us": ours, "library_bf16_us": microseconds(FALLBACK, as_plain(product))} | rates(product, ours)


def _with_cp_async(kernel: XlaMatmul, product: Product, fewer_rows: tuple[int, ...]) -> Finding:
    with lowering_as(_CP_ASYNC):
        finding = compare(kernel, product, fewer_rows)
        if "problem" in finding:
            return finding
        return finding | {f"{rows}_rows_us": microseconds(kernel, replace(product, rows=rows)) for rows in fewer_rows}


def _first_problem(kernel: XlaMatmul, products: list[Product]) -> Finding | None:
    findings = (compare(kernel, product) for product in products)
    return next((finding for finding in findings if "problem" in finding), None)


def _dense_cost(kernel: XlaMatmul, layer: list[Product]) -> Finding:
    problem = _first_problem(kernel, layer)
    if problem:
        return problem
    ours = microseconds(kernel, *layer)
    library = microseconds(FALLBACK, *layer)
    return {"ours_us": ours, "library_us": library, "cost_percent": 100 * (ours / library - 1)}


def _search(context: Context, kernel: PallasMatmul, products: list[Product]) -> Iterator[Case]:
    planner = kernel.planner(kernel.form_in_use(products[0].form), is_grouped=False)
    entry = entry_name(wgmma=planner.wgmma, bits=weight_bits(planner.form))
    yield Case(entry, partial(_try_tiles, kernel, entry, planner.tiles, products), seconds=90)
    for field, values in _CHANGES.items():
        for value in values:
            best = _best_tiles(context.findings).get(entry)
            if best is None:  # The present tiles failed.
                return
            if value != getattr(planner.tiles, field) and (planner.wgmma or field != "width"):
                tiles = Tiles(**best | {field: value})
                run = partial(_try_tiles, replace(kernel, tiles=tiles), entry, tiles, products)
                yield Case(f"{entry}, {field} {value}", run, seconds=90)


def _try_tiles(kernel: XlaMatmul, entry: str, tiles: Tiles, products: list[Product]) -> Finding:
    """The score weighs decode and prefill alike."""
    problem = _first_problem(kernel, products)
    if problem:
        return problem
    times = {
        f"{rows}_rows_us": microseconds(kernel, *(product for product in products if product.rows == rows))
        for rows in dict.fromkeys(product.rows for product in products)
    }
    return {"entry": entry, "tiles": asdict(tiles), "score": math.prod(times.values()) ** (1 / len(times))} | times


def _best_tiles(findings: dict[str, Finding]) -> Entries:
    """A later candidate must gain more than noise."""
    best: dict[str, Finding] = {}
    for finding in findings.values():
        entry = finding.get("entry")
        if entry and (entry not in best or finding["score"] * _LEAST_GAIN < best[entry]["score"]):
            best[entry] = finding
    return {entry: finding["tiles"] for entry, finding in best.items()}
