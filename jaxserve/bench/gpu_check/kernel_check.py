"""Checks, times and tunes attention on this machine's device. On a CPU, it rehearses with the XLA fallback."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxserve.bench.gpu_check.cases import Case, Context, Finding
from jaxserve.bench.gpu_check.lowering import lowering_as
from jaxserve.bench.peaks import best_seconds
from jaxserve.pallas_kernels.attention.examples import example_step, recut
from jaxserve.pallas_kernels.attention.gpu_tiles import Tile, Tiles, tuned_entries
from jaxserve.pallas_kernels.attention.kernel import PallasAttention, XlaAttention
from jaxserve.pallas_kernels.attention.pool_types import FP8
from jaxserve.pallas_kernels.tuning import tuned_file
from jaxserve.runtime.startup.comparison import difference
from jaxserve.runtime.startup.gpu_checks import fallback_for, find_problem, pallas_for

type Kernel = XlaAttention | PallasAttention
type Step = tuple[int, int, int]
"""The number of sequences, each one's tokens in the step, and its context."""

LLAMA_8B: dict[str, Any] = {"kv_heads": 8, "group": 4, "head_dim": 128, "page_size": 16, "dtype": jnp.bfloat16}
LATENTS: dict[str, Any] = {"kv_heads": 1, "group": 16, "head_dim": 576, "value_dim": 512, "planes": 1}
"""DeepSeek V3's, on one of eight devices."""
_CHECKED: dict[str, dict[str, Any]] = {
    "heads of 128": {},
    "a window and an FP8 pool": {"window": 100, "pool_dtype": FP8},
    "heads of 64 and sinks": {"head_dim": 64, "group": 7, "kv_heads": 2, "dtype": jnp.float16, "sinks": True},
    "heads of 256 and a score cap": {"head_dim": 256, "group": 2, "page_size": 32, "softcap": 2.0},
    "heads of 512, two layers to an entry": {"head_dim": 512, "group": 8, "kv_heads": 2, "planes": 4},
    "latents": LATENTS,
    "latents in an FP8 pool": LATENTS | {"pool_dtype": FP8},
}
_TIMED: tuple[Step, ...] = (
    (256, 1, 1024),
    (1, 4096, 4096),
    (1, 1, 1024),
    (1, 1, 32768),
    (8, 512, 512),
    (16, 1, 4096),
    (1, 256, 32768),
)
_TUNED_ON: dict[str, tuple[Step, ...]] = {"decode": ((64, 1, 1024), (1, 1, 2048)), "prefill": ((2, 2048, 2048),)}
_WORTH_KEEPING = 0.99
"""A candidate must take less than this share of the best time, so that noise changes no tile."""


def check(context: Context) -> Iterator[Case]:
    """Each of the card's kernels against the fallback, and against itself in other batches."""
    for index, (name, change) in enumerate(_some(context, list(_CHECKED.items()))):
        for label, kernel in _kernels(context).items():
            yield Case(f"{label}: {name}", partial(_compare, kernel, LLAMA_8B | change))
            if index == 0:
                yield Case(f"{label}: equal bits", partial(_compare_bits, context, kernel))


def time(context: Context) -> Iterator[Case]:
    kernels = _kernels(context)
    for step in _some(context, list(_TIMED)):
        for label, kernel in kernels.items():
            if label != "wgmma" or step[1] > 1:  # Decodes never use it.
                yield Case(f"{label}: {_describe(step)}", partial(_time, context, kernel, step))
        yield Case(f"dense: {_describe(step)}", partial(_time_dense, context, step))
    if context.is_rehearsal:
        return
    kernel = _card_kernel()
    one_span = replace(kernel, tiles=replace(_tiles_of(kernel), span=1 << 20))
    for step in _TIMED[:2]:  # What equal bits cost, and what a failed check at start-up would.
        yield Case(f"one span: {_describe(step)}", partial(_time, context, one_span, step))
        yield Case(f"xla: {_describe(step)}", partial(_time, context, _fallback(), step))


def cp_async(context: Context) -> Iterator[Case]:
    """An A100's kernel on a later card."""
    if not context.is_rehearsal and _card_kernel().compute_capability < 90:
        return
    kernel = _fallback() if context.is_rehearsal else PallasAttention(compute_capability=80)
    if isinstance(kernel, PallasAttention) and context.device["compute_capability"] >= 120:
        kernel = PallasAttention(compute_capability=86)  # An A100's tiles are too large for it.
    runs = {name: partial(_compare, kernel, LLAMA_8B | change) for name, change in list(_CHECKED.items())[:2]}
    runs |= {_describe(step): partial(_time, context, kernel, step) for step in _TIMED[:2]}
    runs["equal bits"] = partial(_compare_bits, context, kernel)
    for name, run in _some(context, list(runs.items())):
        yield Case(name, partial(_as_ampere, run))


def tune(context: Context) -> Iterator[Case]:
    """Change one thing at a time in the best tiles so far. Each finding holds both its parts' times."""
    first = _tiles_of(PallasAttention(compute_capability=90) if context.is_rehearsal else _card_kernel())
    yield Case("defaults", partial(_try_tiles, context, first, {}))
    for part, change in _some(context, changes(first)):
        best = _best(context.findings)
        if best is not None:
            yield Case(f"{part or 'both'}: {json.dumps(change)}", partial(_try_change, context, best, part, change))


def tile_files(findings: dict[str, Finding], device: Finding) -> dict[str, str]:
    best = _best(findings)
    entries = {} if best is None else tuned_entries(_tiles_in(best), head_dim=LLAMA_8B["head_dim"])
    return tuned_file("attention", entries, compute_capability=device["compute_capability"], card=device["kind"])


def changes(tiles: Tiles) -> list[tuple[str | None, dict[str, int]]]:
    """To the decode tile, the prefill tile, or what they share. The likeliest gains come first."""
    decode, prefill = tiles.decode, tiles.prefill
    longer_chunks = {"keys": 2 * tiles.keys, "stages": 2}
    return [
        ("decode", {"stages": decode.stages + 1}),
        ("prefill", {"stages": prefill.stages - 1 if prefill.wgmma else prefill.stages + 1}),
        (None, longer_chunks),
        (None, {"span": tiles.span // 2}),
        ("decode", {"blocks": 2 * decode.blocks}),
        ("decode", {"blocks": decode.blocks // 2}),
        (None, {"span": 2 * tiles.span}),
        ("prefill", {"stages": 5} if prefill.wgmma else {"rows": 2 * prefill.rows}),
    ]


def changed(tiles: Tiles, part: str | None, change: dict[str, Any]) -> Tiles:
    if part is not None:
        return replace(tiles, **{part: replace(getattr(tiles, part), **change)})
    shared = {name: value for name, value in change.items() if name != "stages"}
    own = {name: value for name, value in change.items() if name == "stages"}
    return replace(tiles, **shared, decode=replace(tiles.decode, **own), prefill=replace(tiles.prefill, **own))


def through_layers(kernel: Kernel, layers: int, queries: Any, pool: Any, _: Any, batch: Any) -> Any:
    """Attention as a step runs it: planned once, with each layer waiting for the one before."""
    tokens, heads, head_dim = queries.shape
    shape = {"tokens": tokens, "heads": heads, "kv_heads": pool.shape[3], "head_dim": head_dim}
    prepared = kernel.prepare(batch, **shape, page_size=pool.shape[4], pool_dtype=pool.dtype)

    def attend(layer: Any, queries: Any) -> Any:
        return kernel(queries, pool, layer % len(pool), batch, scale=head_dim**-0.5, **prepared)

    return _chained(attend, layers, queries)


def _chained(attend: Callable[[Any, Any], Any], layers: int, queries: Any) -> Any:
    """Unrolled, so that no launch from the host comes between layers. Each has the same queries, but must wait."""
    return lax.fori_loop(0, layers, lambda layer, last: attend(layer, queries + 0 * last), queries, unroll=True)


def _compare(kernel: Kernel, shape: dict[str, Any]) -> Finding:
    return {"problem": find_problem(kernel, _fallback(), **shape)}


def _compare_bits(context: Context, kernel: Kernel) -> Finding:
    """A prompt's last 4,096 tokens at once, then some of them in other ways. XLA's fallback promises only closeness."""
    queries, pool, layer, batch = _example(context, (1, 4096, 9000))
    last = int(batch.query_starts[1])
    cuts = {
        "one decode": [(last - 1, last)],
        "many decodes": [(token, token + 1) for token in range(0, last, 32)],
        "drafts and short chunks": [(1, 4), (last // 2 + 5, last // 2 + 50), (last - 31, last)],
    }
    expected = _result(kernel, queries, pool, layer, batch)
    differing = {}
    for name, ranges in cuts.items():
        tokens, other = recut(batch, [(0, start, stop) for start, stop in ranges])
        got = _result(kernel, queries[tokens], pool, layer, other)
        problem = difference(got, expected[tokens], 0 if isinstance(kernel, PallasAttention) else 0.03)
        if problem:
            differing[name] = float(np.mean(got != expected[tokens]))
    return {"problem": f"these shares of the results differ: {differing}" if differing else None}


def _time(context: Context, kernel: Kernel, step: Step) -> Finding:
    layers = _layers(context)
    seconds = best_seconds(jax.jit(partial(through_layers, kernel, layers)), *_example(context, step)) / layers
    return _rates(_shrunk(context, step), seconds)


def _time_dense(context: Context, step: Step) -> Finding:
    """cuDNN's attention over contiguous keys and values, which has no pages to chase."""
    sequences, tokens, length = _shrunk(context, step)
    kv_heads, layers = LLAMA_8B["kv_heads"], _layers(context)
    shapes = (tokens, kv_heads * LLAMA_8B["group"]), (length, kv_heads), (length, kv_heads)
    queries, keys, values = (
        jax.random.normal(jax.random.key(seed), (sequences, *shape, LLAMA_8B["head_dim"]), jnp.bfloat16)
        for seed, shape in enumerate(shapes)
    )
    implementation: Any = "xla" if context.is_rehearsal else "cudnn"
    attend = partial(jax.nn.dot_product_attention, is_causal=tokens == length, implementation=implementation)
    run = jax.jit(lambda first, k, v: _chained(lambda _, q: attend(q, k, v), layers, first))
    return _rates((sequences, tokens, length), best_seconds(run, queries, keys, values) / layers)


def _try_change(context: Context, best: Finding, part: str | None, change: dict[str, int]) -> Finding:
    """A change to one part leaves the other's times as they were."""
    known = {} if part is None else {name: times for name, times in best["us"].items() if name != part}
    return _try_tiles(context, changed(_tiles_in(best), part, change), known)


def _try_tiles(context: Context, tiles: Tiles, known: dict[str, list[float]]) -> Finding:
    """Tiles are timed only where they give the fallback's result."""
    kernel = _fallback() if context.is_rehearsal else replace(_card_kernel(), tiles=tiles)
    layers = _layers(context)
    times = dict(known)
    for part in sorted(_TUNED_ON.keys() - known.keys()):
        times[part] = []
        for step in _TUNED_ON[part]:
            arguments = _example(context, step)
            run = jax.jit(partial(through_layers, kernel, layers))
            if problem := difference(run(*arguments), _expected(_shrunk(context, step)), 0.03):
                return {"problem": problem}
            times[part].append(1e6 * best_seconds(run, *arguments) / layers)
    return {"tiles": asdict(tiles), "us": times}


def _best(findings: dict[str, Finding]) -> Finding | None:
    """By the geometric mean of its times, so that each step counts alike."""
    best, least = None, np.inf
    for finding in findings.values():
        if "us" in finding:
            mean = np.exp(np.mean(np.log([us for times in finding["us"].values() for us in times])))
            if mean < _WORTH_KEEPING * least:
                best, least = finding, mean
    return best


def _tiles_in(finding: Finding) -> Tiles:
    fields = finding["tiles"]
    return Tiles(**fields | {part: Tile(**fields[part]) for part in _TUNED_ON})


def _tiles_of(kernel: PallasAttention) -> Tiles:
    return kernel.tiles_for(LLAMA_8B["head_dim"], LLAMA_8B["dtype"])


def _kernels(context: Context) -> dict[str, Kernel]:
    if context.is_rehearsal:
        return {"xla": _fallback()}
    kernel = _card_kernel()
    plainer = kernel.plainer()
    return {"mma": kernel} if plainer is None else {"mma": plainer, "wgmma": kernel}


def _card_kernel() -> PallasAttention:
    kernel = pallas_for(jax.devices()[0])
    if kernel is None:
        raise ValueError(f"The Pallas kernel needs an NVIDIA GPU, and this is a {jax.devices()[0].device_kind}.")
    return kernel


def _fallback() -> XlaAttention:
    return fallback_for(jax.devices()[0])


def _as_ampere(run: Callable[[], Finding]) -> Finding:
    with lowering_as(80):
        return run()


def _some[T](context: Context, cases: list[T]) -> list[T]:
    return cases[:1] if context.is_rehearsal else cases


def _layers(context: Context) -> int:
    """An even number, so that the last reads the pool's second layer."""
    return 2 if context.is_rehearsal else 16


def _shrunk(context: Context, step: Step) -> Step:
    sequences, tokens, length = (max(size // 32, 1) for size in step) if context.is_rehearsal else step
    return sequences, tokens, length


def _example(context: Context, step: Step) -> tuple[Any, ...]:
    return _arguments(_shrunk(context, step))


@cache
def _arguments(step: Step) -> tuple[Any, ...]:
    sequences, tokens, length = step
    return example_step([(tokens, length)] * sequences, **LLAMA_8B)


@cache
def _expected(step: Step) -> np.ndarray:
    return _result(_fallback(), *_arguments(step))


def _result(kernel: Kernel, *arguments: Any) -> np.ndarray:
    return np.asarray(jax.jit(partial(kernel, scale=LLAMA_8B["head_dim"] ** -0.5))(*arguments), np.float32)


def _describe(step: Step) -> str:
    return "{} x {} tokens at a context of {}".format(*step)


def _rates(step: Step, seconds: float) -> Finding:
    sequences, tokens, length = step
    width = LLAMA_8B["kv_heads"] * LLAMA_8B["head_dim"]
    pairs = sequences * tokens * (length - (tokens - 1) / 2)
    return {
        "us": 1e6 * seconds,
        "gb_per_s": 4 * width * sequences * length / seconds / 1e9,
        "tflop_per_s": 4 * width * LLAMA_8B["group"] * pairs / seconds / 1e12,
    }
