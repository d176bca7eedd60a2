"""Everything about a step that reaches the layers. It is one pytree, which is passed down to each of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxserve.models.config import LayerType
from jaxserve.pallas_kernels.rowwise_xla import Rotation


class Rows(NamedTuple):
    """What a linear layer knows of its rows."""

    num_real: Int[Array, ""] | None = None
    """Later rows are padding, which a kernel may skip. None stands for all."""
    adapters: Int[Array, " tokens"] | None = None
    """Each row's adapter slot, or -1."""


ALL_ROWS = Rows()


class Seen(NamedTuple):
    """What the tower has made of the pictures in a step."""

    outputs: Float[Array, "levels cells hidden"]
    """Level 0 stands for embeddings, and level n is added after the nth layer. A cell that is unused holds anything."""
    cells: Int[Array, " tokens"]
    """-1 for text."""

    def in_place_of(self, embedded: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        return jnp.where(self.cells[:, None] >= 0, self._at(0), embedded)

    def added_to(self, hidden: Float[Array, "tokens hidden"], depth: Int[Array, ""]) -> Float[Array, "tokens hidden"]:
        """`depth` layers have run."""
        if len(self.outputs) == 1:
            return hidden
        return jnp.where((self.cells[:, None] >= 0) & (depth < len(self.outputs)), hidden + self._at(depth), hidden)

    def _at(self, level: Int[Array, ""] | int) -> Float[Array, "tokens hidden"]:
        return self.outputs.at[level, jnp.maximum(self.cells, 0)].get(mode="clip").astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Batch:
    token_ids: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    """Each token's place in its sequence, and so in the cache."""
    rope_positions: Int[Array, " tokens"]
    rope_shifts: Int[Array, "3 tokens"] | None = None
    """For M-RoPE: how far each token lies from `rope_positions` in time, in rows and in columns."""
    seen: Seen | None = None
    is_long: Bool[Array, " tokens"] | None = None
    """For LongRoPE: whether each token's sequence has outgrown the short context."""
    token_types: Int[Array, " tokens"] | None = None
    """For an encoder: 1 in the second text of a pair, and otherwise 0."""
    rows: Rows = ALL_ROWS
    previous_hidden: Float[Array, "tokens hidden"] | None = None
    """For a drafting head: the hidden state that came before each token."""
    hidden_targets: Int[Array, " tokens"] | None = None
    """For a drafting head and its target: the cell of `Cache.hidden` that keeps each token's state."""

    # The model fills these in.
    rotations: dict[LayerType | None, Rotation] = field(default_factory=dict)
    layer_inputs: Float[Array, "layers tokens size"] | None = None
    """What each layer is given of the tokens themselves, as in Gemma 4."""
    layer: Int[Array, ""] | int = 0
    """The number of the layer that is running."""

    @property
    def is_real(self) -> Bool[Array, " tokens"]:
        tokens = len(self.token_ids)
        return jnp.arange(tokens) < (tokens if self.rows.num_real is None else self.rows.num_real)
