"""Checks, times and tunes attention on this machine's device. Each finding is printed as a line of JSON.

It is a process of its own, since a wrong kernel can crash or hang it. On a CPU it rehearses with the XLA fallback.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxserve.bench.peaks import best_seconds
from jaxserve.pallas_kernels.attention.examples import example_step
from jaxserve.pallas_kernels.attention.gpu_tiles import default_tiles
from jaxserve.pallas_kernels.attention.kernel import PallasAttention, XlaAttention
from jaxserve.pallas_kernels.attention.pool_types import FP8
from jaxserve.runtime.startup.gpu_checks import fallback_for, find_problem, pallas_for

type Finding = dict[str, Any]
type Lengths = list[tuple[int, int]]

LLAMA_8B: dict[str, Any] = {"kv_heads": 8, "group": 4, "head_dim": 128, "page_size": 16, "dtype": jnp.bfloat16}
_CHECKED_CHANGES: tuple[dict[str, Any], ...] = (
    {},
    {"head_dim": 64, "group": 7, "kv_heads": 2, "dtype": jnp.float16, "sinks": True},
    {"head_dim": 256, "group": 2, "page_size": 32, "softcap": 2.0},
    {"window": 100, "pool_dtype": FP8},
)
# The number of sequences, each one's tokens in the step, and its context.
_STEPS = (1, 1, 32768), (16, 1, 4096), (256, 1, 1024), (1, 4096, 4096), (8, 512, 512)
_TUNED_ON = {"decode": (16, 1, 4096), "prefill": (1, 4096, 4096)}


class Bench:
    def __init__(self) -> None:
        device = jax.devices()[0]
        self.on_gpu = device.platform == "gpu"
        self.fallback = fallback_for(device)
        kernel = pallas_for(device) if self.on_gpu else self.fallback
        if kernel is None:
            raise SystemExit(f"The Pallas kernel needs an NVIDIA GPU, and this is a {device.device_kind}.")
        self.kernel: XlaAttention | PallasAttention = kernel
        self._shrink, self._layers = (1, 16) if self.on_gpu else (32, 2)

    def check(self) -> Iterator[Finding]:
        for change in self._some(_CHECKED_CHANGES):
            shape = LLAMA_8B | change
            problem = find_problem(self.kernel, self.fallback, **shape)
            names = {key: jnp.dtype(shape[key]).name for key in ("dtype", "pool_dtype") if key in shape}
            yield shape | names | {"problem": problem}

    def time(self) -> Iterator[Finding]:
        for step in self._some(_STEPS):
            lengths = self._lengths(step)
            arguments = example_step(lengths, **LLAMA_8B)
            finding: Finding = {"sequences": len(lengths), "tokens": lengths[0][0], "context": lengths[0][1]}
            finding |= _timed("ours", partial(self._paged, self.kernel, arguments))
            finding |= _timed("xla_twin", partial(self._paged, self.fallback, arguments))
            finding |= _timed("dense", partial(self._dense, lengths))
            if seconds := finding.get("ours_us", 0) / 1e6:
                width = LLAMA_8B["kv_heads"] * LLAMA_8B["head_dim"]
                pairs = sum(tokens * (context - (tokens - 1) / 2) for tokens, context in lengths)
                finding["gb_per_s"] = 4 * width * sum(context for _, context in lengths) / seconds / 1e9
                finding["tflop_per_s"] = 4 * width * LLAMA_8B["group"] * pairs / seconds / 1e12
            yield finding

    def tune(self) -> Iterator[Finding]:
        """A candidate is timed only if it gives the fallback's result."""
        steps = {part: example_step(self._lengths(step), **LLAMA_8B) for part, step in _TUNED_ON.items()}
        expected = {part: _result(self.fallback, arguments) for part, arguments in steps.items()}

        def checked_seconds(kernel: XlaAttention | PallasAttention, part: str) -> float:
            np.testing.assert_allclose(_result(kernel, steps[part]), expected[part], rtol=0.03, atol=0.03)
            return self._paged(kernel, steps[part])

        for part, change, kernel in candidates(self.kernel):
            yield {"part": part, "change": change} | _timed("ours", partial(checked_seconds, kernel, part))

    def _some[T](self, cases: tuple[T, ...]) -> tuple[T, ...]:
        return cases if self.on_gpu else cases[-1:]

    def _lengths(self, step: tuple[int, int, int]) -> Lengths:
        sequences, tokens, context = step
        return [(max(tokens // self._shrink, 1), context // self._shrink)] * sequences

    def _paged(self, kernel: XlaAttention | PallasAttention, arguments: tuple[Any, ...]) -> float:
        return best_seconds(jax.jit(partial(through_layers, kernel, self._layers)), *arguments) / self._layers

    def _dense(self, lengths: Lengths) -> float:
        """cuDNN's attention over contiguous keys and values, which has no pages to chase."""
        (tokens, context), kv_heads, head_dim = lengths[0], LLAMA_8B["kv_heads"], LLAMA_8B["head_dim"]
        query_shape, key_shape = (tokens, kv_heads * LLAMA_8B["group"]), (context, kv_heads)
        queries, keys, values = (
            jax.random.normal(jax.random.key(seed), (len(lengths), *shape, head_dim), jnp.bfloat16)
            for seed, shape in enumerate((query_shape, key_shape, key_shape))
        )
        attend = partial(
            jax.nn.dot_product_attention, is_causal=tokens > 1, implementation="cudnn" if self.on_gpu else "xla"
        )
        layers = jax.jit(lambda first, k, v: lax.fori_loop(0, self._layers, lambda _, q: attend(q, k, v), first))
        return best_seconds(layers, queries, keys, values) / self._layers


def candidates(
    kernel: XlaAttention | PallasAttention,
) -> Iterator[tuple[str, dict[str, int], XlaAttention | PallasAttention]]:
    """The default first, and the two parts in turns, so that running out of time costs each alike."""
    if isinstance(kernel, XlaAttention):
        for part in _TUNED_ON:
            yield part, {"keys": 256}, XlaAttention(blocking=replace(kernel.blocking, **{f"{part}_keys": 256}))
        return
    tiles = default_tiles(compute_capability=kernel.compute_capability, head_dim=LLAMA_8B["head_dim"])
    blocks = tiles.decode.blocks
    for pair in (
        ({}, {}),
        ({"stages": 3}, {"stages": 3}),
        ({"blocks": blocks // 2}, {"rows": 128}),
        ({"blocks": blocks * 2}, {"keys": 128}),
        ({"keys": 128}, {"keys": 32, "stages": 3}),
        ({"keys": 32, "stages": 4}, {"rows": 128, "keys": 32}),
    ):
        for part, change in zip(_TUNED_ON, pair, strict=True):
            changed = replace(tiles, **{part: replace(getattr(tiles, part), **change)})
            yield part, change, replace(kernel, tiles=changed)


def through_layers(
    kernel: XlaAttention | PallasAttention, layers: int, queries: Any, pool: Any, _: Any, batch: Any
) -> Any:
    """Attention as a step runs it: planned once, with each layer waiting for the one before."""
    tokens, heads, head_dim = queries.shape
    prepared = kernel.prepare(
        batch, tokens=tokens, heads=heads, kv_heads=pool.shape[3], head_dim=head_dim, page_size=pool.shape[4]
    )

    def attend(layer: Any, queries: Any) -> Any:
        return kernel(queries, pool, layer % len(pool), batch, scale=head_dim**-0.5, **prepared)

    return lax.fori_loop(0, layers, attend, queries)


def _result(kernel: XlaAttention | PallasAttention, arguments: tuple[Any, ...]) -> np.ndarray:
    return np.asarray(jax.jit(partial(through_layers, kernel, 1))(*arguments), np.float32)


def _timed(name: str, seconds: Callable[[], float]) -> Finding:
    try:
        return {f"{name}_us": 1e6 * seconds()}
    except Exception as error:
        return {f"{name}_error": f"{type(error).__name__}: {str(error)[:300]}"}


if __name__ == "__main__":
    bench = Bench()
    for found in {"check": bench.check, "time": bench.time, "tune": bench.tune}[sys.argv[1]]():
        print(json.dumps(found), flush=True)
