"""The recurrences of a gated delta net on the CPU kernels, which take every token by itself."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxserve.cpu_kernels.library import Library
from jaxserve.pallas_kernels.attention.batch import RaggedBatch


@dataclass(frozen=True, kw_only=True)
class NativeDeltaRule:
    library: Library

    def for_step(self, batch: RaggedBatch, positions: Int[Array, " tokens"]) -> "NativeRecurrence":
        return NativeRecurrence(batch=batch, library=self.library)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class NativeRecurrence:
    """Stands in for `delta_rule.Recurrence`."""

    batch: RaggedBatch
    library: Library = field(metadata={"static": True})

    def convolve(self, inputs: Array, taps: Array, recent: Array, layer: Array) -> tuple[Array, Array]:
        return self._call("convolve", inputs.shape, recent, layer, inputs, taps)

    def delta_rule(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        log_decays: Array,
        strengths: Array,
        matrices: Array,
        layer: Array,
    ) -> tuple[Array, Array]:
        return self._call("delta_rule", values.shape, matrices, layer, queries, keys, values, log_decays, strengths)

    def _call(
        self, kernel: str, shape: tuple[int, ...], states: Array, layer: Array, *arguments: Array
    ) -> tuple[Array, Array]:
        batch = self.batch
        results = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(states.shape, jnp.float32)
        sequences = jnp.int32(layer), batch.query_starts, batch.context_lengths, batch.slots, batch.num_sequences
        return self.library.call(kernel, results, states, *arguments, *sequences, in_place=0)
