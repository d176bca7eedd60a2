"""Where each layer keeps what it knows of earlier tokens.

Attention layers are dealt into *tables*, of one window each. A page holds the same number of layers whichever table
it is in, so all tables draw on one pool. Recurrent layers have a state for each slot.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Array, Float, Int

from jaxserve.models.config import ModelConfig
from jaxserve.pallas_kernels.batch import Pool
from jaxserve.pallas_kernels.delta_rule import RecurrentState

_TOLERATED_WASTE = 0.15


class Cache(NamedTuple):
    pool: Pool
    recurrent: RecurrentState | None
    hidden: Float[Array, "cells hidden"] | None = None
    """The last layer's outputs for recent tokens, if an MTP head needs them."""


class Place(NamedTuple):
    """One layer's part of the cache."""

    table: Int[Array, ""]
    depth: Int[Array, ""]
    """Its index among a page's layers, or among the recurrent layers."""


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    windows: tuple[int | None, ...]
    """One for each table."""
    layers_per_page: int
    num_recurrent_layers: int
    places: tuple[tuple[int, int], ...]
    """Each layer's table and depth."""

    @classmethod
    def of(cls, config: ModelConfig) -> "CacheLayout":
        mixers = [layer.mixer for layer in config.layers]
        window_of = {mixer: None if config.in_one_table else config.window_of(mixer) for mixer in mixers}
        counts = Counter(window_of[mixer] for mixer in mixers if mixer != "linear_attention") or {None: 1}
        attending = sum(counts.values())
        depth = next(
            depth
            for depth in range(min(counts.values()), 0, -1)
            if sum(-count % depth for count in counts.values()) <= attending * _TOLERATED_WASTE
        )
        windows = tuple(window for window, count in counts.items() for _ in range(-(-count // depth)))
        seen: Counter[int | str | None] = Counter()
        places = []
        for mixer in mixers:
            if mixer == "linear_attention":
                places.append((0, seen[mixer]))
                seen[mixer] += 1
            else:
                window = window_of[mixer]
                places.append((windows.index(window) + seen[window] // depth, seen[window] % depth))
                seen[window] += 1
        recurrent = seen["linear_attention"]
        return cls(windows=windows, layers_per_page=depth, num_recurrent_layers=recurrent, places=tuple(places))
