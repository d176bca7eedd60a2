"""Chooses and scores tokens on the CPU kernel. runtime/execution/sampler.py has the options and the fallback."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxserve.cpu_kernels.library import Library


@dataclass(frozen=True, kw_only=True)
class NativeSampler:
    library: Library

    def __call__(
        self,
        logits: Float[Array, "rows vocab"],
        options: Int[Array, "rows fields"],
        history: Int[Array, "slots vocab"],
        bias: Float[Array, "slots vocab"],
        masks: Int[Array, "rows words"],
        *,
        max_alternatives: int,
    ) -> tuple[Int[Array, " rows"], Float[Array, "rows 1+alternatives"], Int[Array, "rows 1+alternatives"]]:
        """Each row's token, logprobs and ranking. A row gets only as many alternatives as it asks for."""
        scores = len(logits), 1 + max_alternatives
        results = (
            jax.ShapeDtypeStruct((len(logits),), jnp.int32),
            jax.ShapeDtypeStruct(scores, jnp.float32),
            jax.ShapeDtypeStruct(scores, jnp.int32),
        )
        return self.library.call("sample", results, logits, options, history, bias, masks)
