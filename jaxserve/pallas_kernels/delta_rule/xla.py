"""The recurrences of a gated delta net over a ragged batch, in plain XLA.

Each head of each sequence has a matrix S, which a token with a query, a key and a value changes and then reads:

    S <- decay * S        S <- S + key (x) strength * (value - key @ S)        output = query @ S

Decodes take that one step. Longer runs take a tile of tokens at a time, by matrix products. A slot may hold anything,
NaN included, until a sequence writes to it: what lies before position 0 is masked by selection.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.attention.batch import RaggedBatch

type _Matrices = Float[Array, "layers slots heads key_dim value_dim"]
type _Recent = Float[Array, "layers slots width-1 channels"]

_TILE = 64


class RecurrentState(NamedTuple):
    matrices: Any
    recent: Any
    """The convolution's last inputs. Position p is kept at p modulo their number."""


class _Tokens(NamedTuple):
    queries: Array
    keys: Array
    values: Array
    log_decays: Array
    strengths: Array

    def take(self, rows: Array, live: Array) -> "_Tokens":
        """Rows that are not live become tokens that change nothing. Each value head gets its own query and key."""

        def take_one(array: Array) -> Array:
            taken = array.at[rows].get(mode="clip")
            taken = jnp.where(jnp.expand_dims(live, range(live.ndim, taken.ndim)), taken, 0)
            return jnp.repeat(taken, self.values.shape[1] // array.shape[1], rows.ndim)

        return _Tokens(*map(take_one, self))


@dataclass(frozen=True, kw_only=True)
class XlaDeltaRule:
    """How much one turn of each loop takes on."""

    decodes_per_turn: int
    tiles_per_turn: int

    def for_step(self, batch: RaggedBatch, positions: Int[Array, " tokens"]) -> "Recurrence":
        owners = (jnp.arange(len(positions))[:, None] >= batch.query_starts[1:]).sum(-1)
        return Recurrence(batch=batch, positions=positions, owners=owners, turns=self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """One step's recurrences."""

    batch: RaggedBatch
    positions: Int[Array, " tokens"]
    owners: Int[Array, " tokens"]
    """Each token's sequence. Padding names one past the last that the batch has room for."""
    turns: XlaDeltaRule = field(metadata={"static": True})

    def convolve(
        self,
        inputs: Float[Array, "tokens channels"],
        taps: Float[Array, "width channels"],
        recent: _Recent,
        layer: Array,
    ) -> tuple[Float[Array, "tokens channels"], _Recent]:
        """A causal convolution of each channel, whose last tap meets the token itself."""
        batch, positions, kept = self.batch, self.positions, recent.shape[2]
        owners, rows = jnp.minimum(self.owners, len(batch.slots) - 1), jnp.arange(len(inputs))
        earlier = recent.at[layer, batch.slots].get(mode="clip")
        outputs = inputs * taps[-1]
        for distance in range(1, kept + 1):
            is_in_step = rows - distance >= batch.query_starts[owners]
            stored = earlier.at[owners, (positions - distance) % kept].get(mode="clip")
            before = jnp.where(is_in_step[:, None], jnp.roll(inputs, distance, 0), stored)
            outputs += jnp.where((positions >= distance)[:, None], before, 0) * taps[-1 - distance]

        # Each place in the ring takes the last position that falls on it, if this step has that position.
        back = (batch.context_lengths[:, None] - 1 - jnp.arange(kept)) % kept
        sources = batch.query_starts[1:, None] - 1 - back
        is_new = (sources >= batch.query_starts[:-1, None])[..., None]
        latest = jnp.where(is_new, inputs.at[sources].get(mode="clip"), earlier)
        slots = jnp.where(jnp.arange(len(batch.slots)) < batch.num_sequences, batch.slots, recent.shape[1])
        return outputs, recent.at[layer, slots].set(latest, mode="drop")

    def delta_rule(
        self,
        queries: Float[Array, "tokens key_heads key_dim"],
        keys: Float[Array, "tokens key_heads key_dim"],
        values: Float[Array, "tokens heads value_dim"],
        log_decays: Float[Array, "tokens heads"],
        strengths: Float[Array, "tokens heads"],
        matrices: _Matrices,
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "tokens heads value_dim"], _Matrices]:
        """Padding rows come out as zeros."""
        tokens = _Tokens(queries, keys, values, log_decays, strengths)
        carried = self._decode(tokens, layer, (jnp.zeros_like(values), matrices))
        return self._prefill(tokens, layer, carried) if len(values) > 1 else carried

    def _decode(self, tokens: _Tokens, layer: Array, carried: tuple[Array, _Matrices]) -> tuple[Array, _Matrices]:
        batch = self.batch
        per_turn = min(len(batch.slots), self.turns.decodes_per_turn)

        def turn(index: Array | int, carried: tuple[Array, _Matrices]) -> tuple[Array, _Matrices]:
            outputs, matrices = carried
            rows = index * per_turn + jnp.arange(per_turn)
            live = rows < batch.num_decodes
            query, key, value, log_decay, strength = tokens.take(rows, live)
            slots = jnp.where(live, batch.slots.at[rows].get(mode="clip"), matrices.shape[1])
            has_past = live & (self.positions.at[rows].get(mode="clip") > 0)
            state = jnp.where(has_past[:, None, None, None], matrices.at[layer, slots].get(mode="clip"), 0)
            state *= jnp.exp(log_decay)[..., None, None]
            change = strength[..., None] * (value - (state * key[..., None]).sum(-2))
            state += key[..., None] * change[..., None, :]
            outputs = outputs.at[rows].set((state * query[..., None]).sum(-2), mode="drop")
            return outputs, matrices.at[layer, slots].set(state, mode="drop")

        if per_turn == len(batch.slots):
            return turn(0, carried)
        return lax.fori_loop(0, -(-batch.num_decodes // per_turn), turn, carried)

    def _prefill(self, tokens: _Tokens, layer: Array, carried: tuple[Array, _Matrices]) -> tuple[Array, _Matrices]:
        batch, size = self.batch, len(self.positions)
        height = min(_TILE, size)
        per_turn = min(-(-size // height), self.turns.tiles_per_turn)
        sequences = jnp.arange(len(batch.slots))
        counts = jnp.where(sequences >= batch.num_decodes, -(-jnp.diff(batch.query_starts) // height), 0)
        ends = jnp.cumsum(counts)

        def turn(index: Array, carried: tuple[Array, _Matrices]) -> tuple[Array, _Matrices]:
            outputs, matrices = carried
            tiles = index * per_turn + jnp.arange(per_turn)
            owners = jnp.minimum((tiles[:, None] >= ends).sum(-1), len(ends) - 1)
            firsts = batch.query_starts[owners] + (tiles - (ends - counts)[owners]) * height
            rows = firsts[:, None] + jnp.arange(height)
            live = (tiles < ends[-1])[:, None] & (rows < batch.query_starts[owners + 1, None])
            slots = jnp.where(live[:, 0], batch.slots[owners], matrices.shape[1])
            has_past = live[:, 0] & (self.positions.at[firsts].get(mode="clip") > 0)

            def advance(matrices: _Matrices, each: tuple[_Tile, Array, Array]) -> tuple[_Matrices, Array]:
                tile, slot, has_past = each
                output, state = tile.apply(jnp.where(has_past, matrices.at[layer, slot].get(mode="clip"), 0))
                return matrices.at[layer, slot].set(state, mode="drop"), output

            solved = _Tile.solve(_Tokens(*(part.swapaxes(1, 2) for part in tokens.take(rows, live))))
            matrices, results = lax.scan(advance, matrices, (solved, slots, has_past))
            return outputs.at[jnp.where(live, rows, size)].set(results.swapaxes(1, 2), mode="drop"), matrices

        return lax.fori_loop(0, -(-ends[-1] // per_turn), turn, carried)


@jax.tree_util.register_static
@dataclass(frozen=True)
class PlainRecurrence:
    """Stands in for `Recurrence`, over whole sequences of one length. It keeps no state, and can be differentiated."""

    length: int

    def convolve(self, inputs: Array, taps: Array, recent: _Recent, layer: Array) -> tuple[Array, _Recent]:
        padded = jnp.pad(inputs.reshape(-1, self.length, inputs.shape[-1]), ((0, 0), (len(taps) - 1, 0), (0, 0)))
        windows = jnp.stack([padded[:, start : start + self.length] for start in range(len(taps))], -2)
        return (windows * taps).sum(-2).reshape(inputs.shape), recent

    def delta_rule(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        log_decays: Array,
        strengths: Array,
        matrices: _Matrices,
        layer: Array,
    ) -> tuple[Array, _Matrices]:
        height, batch = min(_TILE, self.length), len(values) // self.length
        places = jnp.arange(self.length + -self.length % height).reshape(-1, 1, height)
        rows = places + self.length * jnp.arange(batch)[:, None]  # [tiles, batch, height]
        tokens = _Tokens(queries, keys, values, log_decays, strengths).take(rows, places < self.length)
        solved = _Tile.solve(_Tokens(*(part.swapaxes(2, 3) for part in tokens)))
        empty = jnp.zeros((batch, values.shape[1], keys.shape[-1], values.shape[-1]))
        _, outputs = lax.scan(lambda state, tile: tile.apply(state)[::-1], empty, solved)
        outputs = outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, *values.shape[1:])
        return outputs[:, : self.length].reshape(values.shape), matrices


class _Tile(NamedTuple):
    """All that can be worked out of a tile without the state before it. Arrays are [..., heads, tokens, ...].

    With S that state, the tile's tokens add `key (x) change`, where `changes = fresh - overlaps @ S`.
    """

    fresh: Array
    overlaps: Array
    queries: Array
    """Decayed from the tile's start."""
    scores: Array
    keys: Array
    """Decayed to the tile's end."""
    decay: Array

    @classmethod
    def solve(cls, tokens: _Tokens) -> "_Tile":
        queries, keys, values, log_decays, strengths = tokens
        places = jnp.arange(keys.shape[-2])
        elapsed = jnp.cumsum(log_decays, -1)[..., None]
        decays = jnp.exp(jnp.where(places[:, None] >= places, elapsed - elapsed.mT, -jnp.inf))
        inverse = _invert_unit_lower(strengths[..., None] * decays * (keys @ keys.mT)) * strengths[..., None, :]
        return cls(
            fresh=inverse @ values,
            overlaps=inverse @ (keys * jnp.exp(elapsed)),
            queries=queries * jnp.exp(elapsed),
            scores=decays * (queries @ keys.mT),
            keys=keys * jnp.exp(elapsed[..., -1:, :] - elapsed),
            decay=jnp.exp(elapsed[..., -1:, :]),
        )

    def apply(self, state: Array) -> tuple[Array, Array]:
        """The tile's outputs, and the state after it."""
        changes = self.fresh - self.overlaps @ state
        return self.queries @ state + self.scores @ changes, self.decay * state + self.keys.mT @ changes


def _invert_unit_lower(matrix: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """Invert the identity plus the part of `matrix` below its diagonal, doubling the inverted blocks each turn."""
    rows = jnp.arange(matrix.shape[-1])[:, None]

    def corners(level: Array | int) -> Array:
        return jnp.where((rows > rows.T) & ((rows ^ rows.T) >> level == 1), matrix, 0)

    def double(level: Array, inverse: Array) -> Array:
        return inverse - inverse @ corners(level) @ inverse

    return lax.fori_loop(1, (len(rows) - 1).bit_length(), double, jnp.eye(len(rows)) - corners(0))
