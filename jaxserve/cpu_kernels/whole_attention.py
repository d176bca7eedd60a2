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
    name = "native"

    def __call__(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        starts: Array,
        *,
        reach: Reach,
        scale: float,
        softcap: float | None = None,
        sinks: Array | None = None,
        biases: Array | None = None,
        dtype: Any = jnp.float32,
    ) -> Heads:
        return self.library.call(
            "whole_attention",
            jax.ShapeDtypeStruct(queries.shape, jnp.float32),
            *(queries, keys, values, starts),
            *(jnp.zeros(0) if optional is None else optional for optional in (biases, sinks)),
            scale=float(scale),
            softcap=float(softcap or 0),
            **reach._asdict(),
        )
