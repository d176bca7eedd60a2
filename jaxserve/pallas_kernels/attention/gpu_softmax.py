"""The arithmetic of attention's softmax, in base 2, for the rows that one warpgroup holds in its registers.

Every kernel takes all of its arithmetic from here, and none of it depends on how the rows are laid out over threads:

- Peaks are whole numbers, so every rescaling is by a power of two. That is exact, whether or not it is fused.
- A chunk's weights are added up as integers, whose order does not matter.
- A key that a row cannot see changes none of its bits.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.pallas_kernels.attention.gpu_loads import Ref
from jaxserve.pallas_kernels.attention.gpu_plan import Geometry

NO_SCORE = -1e30
"""The peak of a row that has seen no key. It is finite so that the difference of two peaks is never NaN."""
LOG2_E = math.log2(math.e)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How the products of queries and keys become a softmax's logits."""

    scale: float = field(metadata={"static": True})
    softcap: float | None = field(metadata={"static": True})
    sinks: Float[Array, "kv_heads group"] | None
    """In base 2."""

    def capped(self, products: Array) -> Array:
        return products if self.softcap is None else jnp.tanh(products * (self.scale / self.softcap))

    @property
    def factor(self) -> float:
        """From capped products to logits in base 2."""
        return LOG2_E * (self.scale if self.softcap is None else self.softcap)


class Softmax[T](NamedTuple):
    """A softmax over some of the keys. Each has the weight 2 ** (its logit - `peak`)."""

    peak: T
    total: T
    """Of the weights."""
    sums: T
    """Of the weighted values."""


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Neighbouring rows of one sequence and one KV head."""

    count: int
    first: Array
    """Counted from the start of the sequence."""
    head: Array
    layout: Any
    """Of their scores and sums."""
    geometry: Geometry
    scoring: Scoring
    picture: tuple[Array, Array] | None = None
    """The tokens from the first of these positions on see as far as the second, if not further."""

    def nothing_seen(self) -> Softmax[Array]:
        return Softmax(self._column(NO_SCORE), self._column(0), self.zeros(self.geometry.value_dim))

    def zeros(self, width: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((self.count, width), jnp.float32), self.layout)

    def weigh(self, softmax: Softmax[Array], products: Array, first_key: Array) -> tuple[Softmax[Array], Array]:
        """Take in a chunk of keys, and return their weights. The caller adds their weighted values to the sums."""
        scores = self._hide_unseen(self.scoring.capped(products), first_key)
        peak = jnp.maximum(softmax.peak, jnp.rint(scores.max(axis=1) * self.scoring.factor))
        weights = jnp.exp2(scores * self.scoring.factor - self._widen(peak, scores.shape[1]))
        decay = _power_of_two(softmax.peak - peak)
        total = softmax.total * decay + _sum_in_any_order(weights)
        return Softmax(peak, total, self._scaled(softmax.sums, decay)), weights

    def fold(self, earlier: Softmax[Array], later: Softmax[Array]) -> Softmax[Array]:
        peak = jnp.maximum(earlier.peak, later.peak)
        of_earlier = _power_of_two(earlier.peak - peak)
        of_later = _power_of_two(later.peak - peak)
        total = earlier.total * of_earlier + later.total * of_later
        return Softmax(peak, total, self._scaled(earlier.sums, of_earlier) + self._scaled(later.sums, of_later))

    def finish(self, softmax: Softmax[Array]) -> Array:
        """The weighted average of the values. A sink is one more weight, with no value."""
        total = softmax.total
        if self.scoring.sinks is not None:
            total += jnp.exp2(self._sinks(self.scoring.sinks) - softmax.peak)
        return self._scaled(softmax.sums, 1 / total)

    def _sinks(self, sinks_ref: Ref) -> Array:
        members = lax.rem(self._numbers(), self.geometry.group)
        sinks = self._column(0)
        for member in range(self.geometry.group):
            sinks = jnp.where(members == member, sinks_ref[self.head, member], sinks)
        return sinks

    def _hide_unseen(self, scores: Array, first_key: Array) -> Array:
        """Mask the keys that are after a row's token or before its window. Most chunks have none, and skip the work.

        This also hides all that a chunk holds outside its split, which is outside every one of the tile's windows.
        """
        keys, group, window = scores.shape[1], self.geometry.group, self.geometry.window
        has_unseen = first_key + keys - 1 > lax.div(self.first, group)
        if window is not None:
            has_unseen |= first_key <= lax.div(self.first + self.count - 1, group) - window

        def hide() -> Array:
            # Two-dimensional iotas would hold a register for each score, for the whole loop.
            positions = lax.div(self._numbers(), group)
            offsets = plgpu.broadcasted_iota(jnp.int32, (keys,), 0, layout=self.layout.reduce(0))
            offsets = plgpu.layout_cast(lax.broadcast_in_dim(offsets, scores.shape, (1,)), self.layout)
            ages = self._widen(positions - first_key, keys) - offsets
            is_seen = ages >= 0
            if self.picture:
                start, end = self.picture
                last_seen = jnp.where(positions >= start, jnp.maximum(positions, end - 1), positions)
                is_seen = self._widen(last_seen - first_key, keys) >= offsets
            return jnp.where(is_seen if window is None else is_seen & (ages < window), scores, -jnp.inf)

        return lax.cond(has_unseen, hide, lambda: scores)

    def _numbers(self) -> Array:
        return self.first + plgpu.broadcasted_iota(jnp.int32, (self.count,), 0, layout=self.layout.reduce(1))

    def _column(self, value: float) -> Array:
        return plgpu.layout_cast(jnp.full((self.count,), value, jnp.float32), self.layout.reduce(1))

    def _widen(self, column: Array, width: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(column, (self.count, width), (0,)), self.layout)

    def _scaled(self, matrix: Array, column: Array) -> Array:
        return matrix * self._widen(column, matrix.shape[1])


def _power_of_two(exponent: Array) -> Array:
    """Exactly, for a whole number that is not positive. What float32 cannot hold is 0."""
    biased = jnp.maximum(exponent + _EXPONENT_BIAS, 0).astype(jnp.int32)
    return lax.bitcast_convert_type(biased << _MANTISSA_BITS, jnp.float32)


def _sum_in_any_order(weights: Array) -> Array:
    """Each row's sum, of at most 128 weights below 2, each rounded to a multiple of 2 ** -22.

    Between 2 and 4, a float's mantissa counts just such multiples. Its exponent bits, 2 ** 30, overflow out of a sum
    of any multiple of four floats.
    """
    counts = lax.bitcast_convert_type(weights + 2, jnp.int32).sum(axis=1)
    return counts.astype(jnp.float32) * 2.0 ** (1 - _MANTISSA_BITS)
