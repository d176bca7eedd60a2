"""Recurrences over a ragged batch, in plain XLA.

Each head of each sequence has a matrix, which a token with a query, a key and a value changes and then reads. How it
changes it is the *rule*: that of delta_rule.py, or of mamba.py.

Tokens are taken a tile at a time, by matrix products. On a CPU, a decode takes that one step. A slot may hold anything,
NaN included, until a sequence writes to it: what lies before position 0 is masked by selection.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.recurrence.delta_rule import DeltaTile
from jaxserve.pallas_kernels.recurrence.mamba import MambaTile
from jaxserve.pallas_kernels.recurrence.tiles import Tile, Tokens

type _Matrices = Float[Array, "layers slots heads key_dim value_dim"]
type _Recent = Float[Array, "layers slots width-1 channels"]
type _Carried = tuple[Float[Array, "tokens heads value_dim"], _Matrices]

_TILE = 64
_SHORT_TILE = 8


class RecurrentState(NamedTuple):
    matrices: Any
    recent: Any
    """The convolution's last inputs. Position p is kept at p modulo their number."""


class _Tiling(NamedTuple):
    """The tiles that one loop takes. Each sequence has `counts` of them, end to end, from its row in `starts` on."""

    starts: Int[Array, " sequences"]
    counts: Int[Array, " sequences"]
    height: int
    in_order: bool
    """A sequence may have several, of which each needs the state that the last one left."""


@dataclass(frozen=True, kw_only=True)
class XlaRecurrence:
    has_fixed_loops: bool
    """Every loop is as long as any batch in the bucket could need, so that a GPU never waits for the host."""

    def for_step(self, batch: RaggedBatch, positions: Int[Array, " tokens"]) -> "RaggedRecurrence":
        owners = (jnp.arange(len(positions))[:, None] >= batch.query_starts[1:]).sum(-1)
        return RaggedRecurrence(batch=batch, positions=positions, owners=owners, kernel=self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RaggedRecurrence:
    """One step's recurrences."""

    batch: RaggedBatch
    positions: Int[Array, " tokens"]
    owners: Int[Array, " tokens"]
    """Each token's sequence. Padding names one past the last that the batch has room for."""
    kernel: XlaRecurrence = field(metadata={"static": True})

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

    def delta_rule(self, tokens: Tokens, matrices: _Matrices, layer: Array) -> _Carried:
        """Padding rows come out as zeros."""
        return self._run(DeltaTile, tokens, matrices, layer)

    def mamba(self, tokens: Tokens, skips: Float[Array, " heads"], matrices: _Matrices, layer: Array) -> _Carried:
        """Each head adds its skip times the token's own value. Padding rows come out as zeros."""
        outputs, matrices = self._run(MambaTile, tokens, matrices, layer)
        is_real = jnp.arange(len(outputs)) < self.batch.query_starts[-1]
        return jnp.where(is_real[:, None, None], outputs + skips[:, None] * tokens.values, 0), matrices

    def _run(self, rule: type[Tile], tokens: Tokens, matrices: _Matrices, layer: Array) -> _Carried:
        carried = jnp.zeros_like(tokens.values), matrices
        if self.kernel.has_fixed_loops:
            return self._in_fixed_loops(rule, tokens, layer, carried)
        return self._in_open_loops(rule, tokens, layer, carried)

    def _in_open_loops(self, rule: type[Tile], tokens: Tokens, layer: Array, carried: _Carried) -> _Carried:
        """A turn for each decode and for each tile that the batch has."""
        batch, size = self.batch, len(self.positions)
        decode = partial(self._decode, rule, tokens, layer)
        carried = decode(0, carried) if len(batch.slots) == 1 else lax.fori_loop(0, batch.num_decodes, decode, carried)
        if size == 1:
            return carried
        height = min(_TILE, size)
        is_prefill = jnp.arange(len(batch.slots)) >= batch.num_decodes
        counts = jnp.where(is_prefill, -(-jnp.diff(batch.query_starts) // height), 0)
        tiling = _Tiling(batch.query_starts[:-1], counts, height, in_order=True)
        return lax.fori_loop(0, counts.sum(), partial(self._take_tiles, rule, tokens, layer, tiling, 1), carried)

    def _in_fixed_loops(self, rule: type[Tile], tokens: Tokens, layer: Array, carried: _Carried) -> _Carried:
        """Whole tiles go in order, and the bucket holds few of those. Then each sequence has one tile left.

        Those go side by side. They are as many as the sequences, so short ones, such as decodes, get a lower tile.
        """
        size, sequences = len(self.positions), len(self.batch.slots)
        starts, ends = self.batch.query_starts[:-1], self.batch.query_starts[1:]
        whole = jnp.maximum(ends - starts - 1, 0) // _TILE
        last_starts = starts + whole * _TILE
        is_long = ends - last_starts > _SHORT_TILE
        is_short = (ends > starts) & ~is_long
        leading = _Tiling(starts, whole, _TILE, in_order=True)
        long = _Tiling(last_starts, is_long.astype(jnp.int32), min(_TILE, size), in_order=False)
        short = _Tiling(last_starts, is_short.astype(jnp.int32), min(_SHORT_TILE, size), in_order=False)
        # The most tiles that there can be, and the most that a turn takes, which bounds its memory.
        for tiling, most, most_per_turn in (
            (leading, (size - 1) // _TILE, 32),
            (long, min(size // (_SHORT_TILE + 1), sequences), 32),
            (short, sequences, 64),
        ):
            if most:
                turns = math.ceil(most / most_per_turn)
                turn = partial(self._take_tiles, rule, tokens, layer, tiling, math.ceil(most / turns))
                carried = lax.fori_loop(0, turns, turn, carried)
        return carried

    def _decode(self, rule: type[Tile], tokens: Tokens, layer: Array, row: Array | int, carried: _Carried) -> _Carried:
        outputs, matrices = carried
        rows = row + jnp.arange(1)
        live = rows < self.batch.num_decodes
        token = tokens.take(rows, live).for_each_head(1)
        slots = jnp.where(live, self.batch.slots.at[rows].get(mode="clip"), matrices.shape[1])
        has_past = live & (self.positions.at[rows].get(mode="clip") > 0)
        state = jnp.where(has_past[:, None, None, None], matrices.at[layer, slots].get(mode="clip"), 0)
        state *= jnp.exp(token.log_decays)[..., None, None]
        state += token.keys[..., None] * rule.change(state, token)[..., None, :]
        outputs = outputs.at[rows].set((state * token.queries[..., None]).sum(-2), mode="drop")
        return outputs, matrices.at[layer, slots].set(state, mode="drop")

    def _take_tiles(
        self,
        rule: type[Tile],
        tokens: Tokens,
        layer: Array,
        tiling: _Tiling,
        per_turn: int,
        turn: Array,
        carried: _Carried,
    ) -> _Carried:
        outputs, matrices = carried
        ends = jnp.cumsum(tiling.counts)
        tiles = turn * per_turn + jnp.arange(per_turn)
        owners = jnp.minimum((tiles[:, None] >= ends).sum(-1), len(ends) - 1)
        firsts = tiling.starts[owners] + (tiles - (ends - tiling.counts)[owners]) * tiling.height
        rows = firsts[:, None] + jnp.arange(tiling.height)
        live = (tiles < ends[-1])[:, None] & (rows < self.batch.query_starts[owners + 1, None])
        slots = jnp.where(live[:, 0], self.batch.slots[owners], matrices.shape[1])
        has_past = live[:, 0] & (self.positions.at[firsts].get(mode="clip") > 0)

        def advance(matrices: _Matrices, each: tuple[Tile, Array, Array]) -> tuple[_Matrices, Array]:
            """By one tile, or by several of different sequences."""
            tile, slot, has_past = each
            stored = matrices.at[layer, slot].get(mode="clip")
            output, state = tile.apply(jnp.where(has_past[..., None, None, None], stored, 0))
            return matrices.at[layer, slot].set(state, mode="drop"), output

        solved = rule.solve(Tokens(*(part.swapaxes(1, 2) for part in tokens.take(rows, live))))
        advance_by_all = partial(lax.scan, advance) if tiling.in_order else advance
        matrices, results = advance_by_all(matrices, (solved, slots, has_past))
        return outputs.at[jnp.where(live, rows, len(outputs))].set(results.swapaxes(1, 2), mode="drop"), matrices


@jax.tree_util.register_static
@dataclass(frozen=True)
class PlainRecurrence:
    """Stands in for `RaggedRecurrence` over whole sequences of one length. It keeps no state, and has gradients."""

    length: int

    def convolve(self, inputs: Array, taps: Array, recent: _Recent, layer: Array) -> tuple[Array, _Recent]:
        padded = jnp.pad(inputs.reshape(-1, self.length, inputs.shape[-1]), ((0, 0), (len(taps) - 1, 0), (0, 0)))
        windows = jnp.stack([padded[:, start : start + self.length] for start in range(len(taps))], -2)
        return (windows * taps).sum(-2).reshape(inputs.shape), recent

    def delta_rule(self, tokens: Tokens, matrices: _Matrices, layer: Array) -> _Carried:
        return self._run(DeltaTile, tokens), matrices

    def mamba(self, tokens: Tokens, skips: Array, matrices: _Matrices, layer: Array) -> _Carried:
        return self._run(MambaTile, tokens) + skips[:, None] * tokens.values, matrices

    def _run(self, rule: type[Tile], tokens: Tokens) -> Array:
        size, heads, value_dim = tokens.values.shape
        height = min(_TILE, self.length)
        batch = size // self.length
        places = jnp.arange(self.length + -self.length % height).reshape(-1, 1, height)
        rows = places + self.length * jnp.arange(batch)[:, None]  # [tiles, batch, height]
        solved = rule.solve(Tokens(*(part.swapaxes(2, 3) for part in tokens.take(rows, places < self.length))))
        empty = jnp.zeros((batch, heads, tokens.keys.shape[-1], value_dim))
        _, outputs = lax.scan(lambda state, tile: tile.apply(state)[::-1], empty, solved)
        outputs = outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, value_dim)
        return outputs[:, : self.length].reshape(tokens.values.shape)
