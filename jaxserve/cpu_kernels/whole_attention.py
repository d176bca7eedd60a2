"""Attention within whole inputs on the CPU kernel, which computes no padding and no pair that is out of sight."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.whole_attention_xla import Heads, Reach, XlaWholeAttention


@dataclass(frozen=True, kw_only=True)
class NativeWholeAttention(XlaWholeAttention):
    library: Library
    may_round: bool = False
    """Whether products may take their operands in bfloat16, on a processor where that is faster."""
    name = "native"

    def __call__(self, queries: Heads, keys: Heads, values: Heads, starts: Array, **options: Any) -> Heads:
        sizes = {"kv_heads": keys.shape[1], "first_key": 0, "first_value": 0}
        return self._attend((queries, keys, values), starts, queries.shape[1], sizes, **options)

    def fused(self, heads: Heads, starts: Array, **options: Any) -> Heads:
        """The kernel reads all three where they lie."""
        count = heads.shape[1] // 3
        sizes = {"kv_heads": count, "first_key": count, "first_value": 2 * count}
        return self._attend((heads, heads, heads), starts, count, sizes, **options)

    def _attend(
        self,
        arrays: tuple[Heads, Heads, Heads],
        starts: Array,
        num_heads: int,
        sizes: dict[str, int],
        *,
        reach: Reach,
        scale: float,
        softcap: float | None = None,
        sinks: Array | None = None,
        biases: Array | None = None,
        key_spans: Array | None = None,
        dtype: Any = jnp.float32,
    ) -> Heads:
        num_tokens, _, head_dim = arrays[0].shape
        return self.library.call(
            "whole_attention",
            jax.ShapeDtypeStruct((num_tokens, num_heads, head_dim), jnp.float32),
            *arrays,
            starts,
            *(jnp.zeros(0) if optional is None else optional for optional in (key_spans, biases, sinks)),
            scale=float(scale),
            softcap=float(softcap or 0),
            may_round=int(self.may_round),
            **reach._asdict() | sizes,
        )
