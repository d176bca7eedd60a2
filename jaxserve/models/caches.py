"""What each layer keeps of earlier tokens, and where.

A mixer declares its cache with a `CacheSpec`. The runtime allocates, swaps and copies the arrays that it declares, and
never looks inside them. There are two kinds:

    PagedSpec        [layers, pages, ...]     grows with the sequence, as keys and values do
    RecurrentSpec    [layers, slots, ...]     has a fixed size

Paged layers are dealt into page *tables*, of one window each. Any page can serve any table, so all tables draw on one
pool. The pool has an array for each distinct shape, and a page has the same number in all of them.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.kernel import Placement

_TOLERATED_WASTE = 0.15


class Addresses(NamedTuple):
    """Where a step's sequences and tokens lie in the caches."""

    sequences: RaggedBatch
    """Its page table holds the slots of one table after another."""
    placement: Placement
    positions: Int[Array, " tokens"]


class CacheSpec(ABC):
    """A cache's shape, and the kernel that writes and reads it. Layers whose specs are equal share their arrays.

    What has not been written may hold anything, even NaN. A sequence that starts at position 0 must ignore its slot.
    """

    @abstractmethod
    def for_step(self, layout: Layout, addresses: Addresses, arrays: Any) -> Any:
        """The kernel for one step. It is made once, on each device, for all the layers with this spec."""

    @abstractmethod
    def for_training(self, layout: Layout, length: int) -> Any:
        """Its stand-in for whole sequences of one length, which is given no arrays and can be differentiated."""


@dataclass(frozen=True, kw_only=True)
class PagedSpec(CacheSpec):
    window: int | None = None
    """How many tokens a query sees, if not all. Specs that differ only in this share an array."""

    @abstractmethod
    def declare(self, layout: Layout, *, layers: int, pages: int, page_size: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """An abstract array of [layers, pages, ...]."""

    @property
    @abstractmethod
    def flops_per_pair(self) -> int:
        """The arithmetic for one query that meets one cached token."""


class RecurrentSpec(CacheSpec):
    @abstractmethod
    def declare(self, layout: Layout, *, layers: int, slots: int) -> Any:
        """A tree of abstract arrays, each of [layers, slots, ...]."""


class LayerCache(NamedTuple):
    """What a mixer is given. The arrays are whole, since a slice of them would be copied."""

    kernel: Any
    arrays: Any = None
    table: Int[Array, ""] | int = 0
    depth: Int[Array, ""] | int = 0
    """This layer's index on the arrays' first axis."""


class Cache(NamedTuple):
    pool: tuple[Any, ...]
    """One array for each of `CacheLayout.paged`."""
    recurrent: tuple[Any, ...]
    """One tree of arrays for each of `CacheLayout.recurrent`."""
    hidden: Float[Array, "cells hidden"] | None = None
    """The states of recent tokens, if a drafting head needs them."""


class Place(NamedTuple):
    table: int
    depth: int


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    windows: tuple[int | None, ...]
    """One for each table."""
    paged: tuple[tuple[PagedSpec, int], ...]
    """Each distinct shape in the pool, and how many layers of it a page holds."""
    recurrent: tuple[tuple[RecurrentSpec, int], ...]
    """Each distinct state, and how many layers have it."""
    places: tuple[Place, ...]
    """One for each layer."""

    @classmethod
    def of(cls, specs: Sequence[CacheSpec | None], *, in_one_table: bool = False) -> "CacheLayout":
        """`specs` has an entry for each layer. At least one must be paged."""

        def window_of(spec: PagedSpec) -> int | None:
            return None if in_one_table else spec.window

        paged = [(_shape_of(spec), window_of(spec)) for spec in specs if isinstance(spec, PagedSpec)]
        windows = _deal_into_tables(Counter(window for _, window in paged))
        depths: dict[PagedSpec, int] = {}
        for (shape, window), count in Counter(paged).items():
            layers_per_table = math.ceil(count / windows.count(window))
            depths[shape] = max(depths.get(shape, 0), layers_per_table)

        places = []
        seen_paged: Counter[tuple[PagedSpec, int | None]] = Counter()
        seen_recurrent: Counter[RecurrentSpec] = Counter()
        for spec in specs:
            if isinstance(spec, PagedSpec):
                shape = _shape_of(spec)
                window = window_of(spec)
                table, depth = divmod(seen_paged[shape, window], depths[shape])
                places.append(Place(windows.index(window) + table, depth))
                seen_paged[shape, window] += 1
            elif isinstance(spec, RecurrentSpec):
                places.append(Place(0, seen_recurrent[spec]))
                seen_recurrent[spec] += 1
            else:
                places.append(Place(0, 0))
        return cls(
            windows=windows, paged=tuple(depths.items()), recurrent=tuple(seen_recurrent.items()), places=tuple(places)
        )

    @property
    def num_recurrent_layers(self) -> int:
        return sum(layers for _, layers in self.recurrent)

    def declare_pool(self, layout: Layout, **sizes: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        """`sizes` are those of `PagedSpec.declare`, but for the layers."""
        return tuple(spec.declare(layout, layers=layers, **sizes) for spec, layers in self.paged)

    def declare_recurrent(self, layout: Layout, *, slots: int) -> tuple[Any, ...]:
        return tuple(spec.declare(layout, layers=layers, slots=slots) for spec, layers in self.recurrent)

    def index_of(self, spec: CacheSpec) -> int:
        """Where a spec's arrays are among those of the pool, followed by the recurrent ones."""
        shapes = [shape for shape, _ in (*self.paged, *self.recurrent)]
        return shapes.index(_shape_of(spec) if isinstance(spec, PagedSpec) else spec)


def _shape_of(spec: PagedSpec) -> PagedSpec:
    return replace(spec, window=None)


def _deal_into_tables(layers_by_window: Counter[int | None]) -> tuple[int | None, ...]:
    """Each table's window. Tables are as few as they can be without leaving much of their pages empty."""
    counts = layers_by_window.values()
    tolerated = sum(counts) * _TOLERATED_WASTE
    depth = min(counts)
    while sum(-count % depth for count in counts) > tolerated:
        depth -= 1
    return tuple(window for window, count in layers_by_window.items() for _ in range(math.ceil(count / depth)))
