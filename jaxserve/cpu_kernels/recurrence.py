"""The recurrences of gated delta nets and of Mamba2 on the CPU kernels, which take every token by itself."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.recurrence.tiles import Tokens


@dataclass(frozen=True, kw_only=True)
class NativeRecurrence:
    library: Library

    def for_step(self, batch: RaggedBatch, positions: Int[Array, " tokens"]) -> "NativeRaggedRecurrence":
        return NativeRaggedRecurrence(batch=batch, library=self.library)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class NativeRaggedRecurrence:
    """Stands in for `RaggedRecurrence`."""

    batch: RaggedBatch
    library: Library = field(metadata={"static": True})

    def convolve(self, inputs: Array, taps: Array, recent: Array, layer: Array) -> tuple[Array, Array]:
        return self._call("convolve", inputs.shape, recent, layer, inputs, taps)

    def delta_rule(self, tokens: Tokens, matrices: Array, layer: Array) -> tuple[Array, Array]:
        return self._call("delta_rule", tokens.values.shape, matrices, layer, *tokens)

    def mamba(self, tokens: Tokens, skips: Array, matrices: Array, layer: Array) -> tuple[Array, Array]:
        return self._call("mamba", tokens.values.shape, matrices, layer, *tokens, skips)

    def _call(
        self, kernel: str, shape: tuple[int, ...], states: Array, layer: Array, *arguments: Array
    ) -> tuple[Array, Array]:
        batch = self.batch
        results = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(states.shape, jnp.float32)
        sequences = jnp.int32(layer), batch.query_starts, batch.context_lengths, batch.slots, batch.num_sequences
        return self.library.call(kernel, results, states, *arguments, *sequences, in_place=0)
