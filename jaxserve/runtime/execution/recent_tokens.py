"""What a step takes from the one before it without the host, which plans it while that one is still running.

The tokens that the host has not seen yet are read from a ring. And where it planned as if all of a sequence's drafts
would be kept, the step is moved back by the number that were rejected. Here 2 of the drafts a, b and c were:

    position             7   8   9  10  11  12  13
    the step before      t   a   b   c
    as planned                           u   d   e
    as computed                  u   d   e

A recurrent state goes back to before t instead. So t, a, b and c are planned again, as a *replay*, and the replay's
tokens that turn out not to be needed become padding:

    as planned           t   a   b   c   u   d   e
    as computed          t   a   u   d   e                 or, had all been kept, only u, d and e
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

type Fields = dict[str, Array]
"""A step's arrays, by their names in `Shapes.batch_fields`."""


class Recent(NamedTuple):
    tokens: Int[Array, "slots ring"]
    """The latest that were sampled or drafted, each at its position modulo the ring's size."""
    rejected: Int[Array, " slots"]
    """The drafts that the last step did not keep. None in an engine without drafts."""

    def read(self, slots: Array, positions: Array) -> Array:
        return self.tokens.at[slots, positions % self.tokens.shape[1]].get(mode="clip")

    def write(self, slots: Array, positions: Array, tokens: Array) -> "Recent":
        """A slot past the last is not written."""
        return self._replace(tokens=self.tokens.at[slots, positions % self.tokens.shape[1]].set(tokens, mode="drop"))

    def counting_rejected(self, slots: Array, is_rejected: Bool[Array, " rows"]) -> "Recent":
        rejected = jnp.zeros_like(self.rejected).at[slots].add(is_rejected.astype(jnp.int32), mode="drop")
        return self._replace(rejected=rejected)

    def shifts(self, given: Fields) -> Int[Array, " tokens"]:
        """How far each token lies before its planned position."""
        return self.rejected.at[given["token_slots"]].get(mode="clip") * given["token_is_unsettled"]


def move_back(given: Fields, shifts: Int[Array, " tokens"], *, hidden_ring: int) -> Fields:
    """`hidden_ring` is the size of each slot's ring of hidden states, if it has one."""
    sequence_shifts = shifts.at[given["query_starts"][:-1]].get(mode="fill", fill_value=0)
    moved = {"positions": given["positions"] - shifts, "context_lengths": given["context_lengths"] - sequence_shifts}
    for name in ("hidden_sources", "hidden_targets") if hidden_ring else ():
        cells = given[name]
        is_in_own_ring = cells // hidden_ring == given["token_slots"]
        moved[name] = jnp.where(is_in_own_ring, cells - cells % hidden_ring + (cells - shifts) % hidden_ring, cells)
    return given | moved


def trim_replays(given: Fields, shifts: Int[Array, " tokens"], padding: dict[str, int]) -> tuple[Fields, Array]:
    """Drop the replayed tokens that the state has seen already, and close the gaps.

    `padding` has a value for each field with an entry a token. Also returns the new index of each planned token, which
    for one that was dropped is that of its sequence's first.
    """
    bucket = len(shifts)
    places = given["token_replay_places"]
    is_kept = (places == 0) | ((shifts > 0) & (places > shifts))
    kept_before = jnp.pad(jnp.cumsum(is_kept, dtype=jnp.int32), (1, 0))
    new_indices = kept_before[:-1]
    sources = jnp.full(bucket, bucket).at[jnp.where(is_kept, new_indices, bucket)].set(jnp.arange(bucket), mode="drop")
    trimmed = {name: kept_before[given[name]] for name in ("query_starts", "row_tokens")}
    for name, value in padding.items():
        if len(given[name]):
            trimmed[name] = given[name].at[sources].get(mode="fill", fill_value=value)
    return given | trimmed, new_indices
