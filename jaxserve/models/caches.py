"""What each layer keeps of earlier tokens, and where.

A mixer declares its cache with a `CacheSpec`. The runtime allocates, swaps and copies the arrays that it declares, and
never looks inside them. There are two kinds:

    PagedSpec        [layers, pages, ...]     grows with the sequence, as keys and values do
    RecurrentSpec    [layers, slots, ...]     has a fixed size

Paged layers are dealt into page *tables*, of one window each. Any page can serve any table, so all tables draw on one
pool. A page has the same number in all of the pool's arrays.

Windowed and full layers may differ in shape. With an array for each, every page would leave one of them empty. So
shapes share an array where they can, and smaller ones put several layers in one *entry* of its first axis:

    entry                     0               1               2
    a windowed table's page   | layer 0       | layer 1       | layer 2       |
    a full table's page       | 5     | 11    | 17    | 23    | 29    | 35    |
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Int

from jaxserve.models.sharding import Layout
from jaxserve.pallas_kernels.attention.batch import RaggedBatch
from jaxserve.pallas_kernels.attention.kernel import Placement

type _Entry = tuple[PagedSpec, tuple[int, ...]]
"""A shape, and the layers of it that lie in one entry."""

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
    """How many tokens a query sees, if not all. Specs that differ only in these two share an array."""
    is_two_way: bool = False
    """Whether a picture's tokens see all of it."""

    @abstractmethod
    def declare(self, layout: Layout, *, layers: int, pages: int, page_size: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """An abstract array of [layers, pages, ...]."""

    def shareable_size(self, layout: Layout) -> int | None:
        """A token's elements on one device, if this spec can share an array with others that have such a size.

        Its array's third axis then grows with the layers in an entry, and its kernel may be given another's shape.
        """
        return None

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
    """This layer's index on the arrays' first axis, counted in layers even where an entry has several."""


class PictureMemory(NamedTuple):
    """A tower's outputs, and the state of the one picture that it is working on."""

    outputs: Float[Array, "levels cells hidden"]
    hidden: Float[Array, "patches hidden"]
    queries: Float[Array, "patches heads head_dim"]
    keys: Float[Array, "2*patches kv_heads head_dim"]
    values: Float[Array, "2*patches kv_heads head_dim"]


class Cache(NamedTuple):
    pool: tuple[Any, ...]
    """One array for each of `CacheLayout.paged`."""
    recurrent: tuple[Any, ...]
    """One tree of arrays for each of `CacheLayout.recurrent`."""
    hidden: Float[Array, "cells hidden"] | None = None
    """The states of recent tokens, if a drafting head needs them."""
    pictures: PictureMemory | None = None


class Place(NamedTuple):
    table: int
    depth: int


class PoolArray(NamedTuple):
    layers_per_entry: dict[PagedSpec, int]
    """For each shape that it holds."""
    entries: int

    def declare(self, layout: Layout, **sizes: Any) -> jax.ShapeDtypeStruct:
        """In the first of its shapes."""
        spec, layers = next(iter(self.layers_per_entry.items()))
        array = spec.declare(layout, layers=self.entries, **sizes)
        entries, pages, planes, *rest = array.shape
        return array.update(shape=(entries, pages, layers * planes, *rest))


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    windows: tuple[int | None, ...]
    """One for each table."""
    paged: tuple[PoolArray, ...]
    recurrent: tuple[tuple[RecurrentSpec, int], ...]
    """Each distinct state, and how many layers have it."""
    places: tuple[Place, ...]
    """One for each layer."""

    @classmethod
    def of(
        cls,
        specs: Sequence[CacheSpec | None],
        layout: Layout | None = None,
        *,
        sources: Mapping[int, int] | None = None,
        in_one_table: bool = False,
    ) -> "CacheLayout":
        """`specs` has an entry for each layer. At least one must be paged. Without a layout, no shapes share an array.

        `sources` maps each layer that stores nothing to the earlier one whose pages it reads.
        """
        sources = sources or {}
        groups: dict[tuple[PagedSpec, int | None], list[int]] = {}
        for layer, spec in enumerate(specs):
            if isinstance(spec, PagedSpec) and layer not in sources:
                groups.setdefault((_shape_of(spec), None if in_one_table else spec.window), []).append(layer)

        arrays = _share_arrays([shape for shape, _ in groups], layout)
        # For each array, the layers in each of the entries of each window.
        filled: list[dict[int | None, list[_Entry]]] = [{} for _ in arrays]
        for array, by_window in zip(arrays, filled, strict=True):
            for (shape, window), layers in groups.items():
                if shape in array:
                    by_window.setdefault(window, []).extend((shape, some) for some in batched(layers, array[shape]))
        windows = _deal_into_tables(sum(map(_count_entries, filled), Counter()))

        places = [Place(0, 0)] * len(specs)
        paged = []
        for array, by_window in zip(arrays, filled, strict=True):
            depth = max(math.ceil(len(entries) / windows.count(window)) for window, entries in by_window.items())
            paged.append(PoolArray(array, depth))
            for window, entries in by_window.items():
                for number, (shape, some) in enumerate(entries):
                    table, entry = divmod(number, depth)
                    for index, layer in enumerate(some):
                        places[layer] = Place(windows.index(window) + table, entry * array[shape] + index)

        recurrent: Counter[RecurrentSpec] = Counter()
        for layer, spec in enumerate(specs):
            if layer in sources:
                places[layer] = places[sources[layer]]
            elif isinstance(spec, RecurrentSpec):
                places[layer] = Place(0, recurrent[spec])
                recurrent[spec] += 1
        return cls(windows=windows, paged=tuple(paged), recurrent=tuple(recurrent.items()), places=tuple(places))

    @property
    def num_recurrent_layers(self) -> int:
        return sum(layers for _, layers in self.recurrent)

    def declare_pool(self, layout: Layout, **sizes: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
        """`sizes` are those of `PagedSpec.declare`, but for the layers."""
        return tuple(array.declare(layout, **sizes) for array in self.paged)

    def declare_recurrent(self, layout: Layout, *, slots: int) -> tuple[Any, ...]:
        return tuple(spec.declare(layout, layers=layers, slots=slots) for spec, layers in self.recurrent)

    def layers_per_entry(self, spec: PagedSpec) -> int:
        return self.paged[self.index_of(spec)].layers_per_entry[_shape_of(spec)]

    def index_of(self, spec: CacheSpec) -> int:
        """Where a spec's arrays are among those of the pool, followed by the recurrent ones."""
        if isinstance(spec, PagedSpec):
            return next(index for index, array in enumerate(self.paged) if _shape_of(spec) in array.layers_per_entry)
        return len(self.paged) + [state for state, _ in self.recurrent].index(spec)  # type: ignore[arg-type]


def _shape_of(spec: PagedSpec) -> PagedSpec:
    return replace(spec, window=None, is_two_way=False)


def _share_arrays(shapes: list[PagedSpec], layout: Layout | None) -> list[dict[PagedSpec, int]]:
    """For each array, its shapes, and how many layers of each fill one entry."""
    sizes = {shape: shape.shareable_size(layout) if layout else None for shape in shapes}
    shared = {shape: size for shape, size in sizes.items() if size}
    entry_size = math.lcm(*shared.values())
    apart = [{shape: 1} for shape in sizes if shape not in shared]
    return [{shape: entry_size // size for shape, size in shared.items()}, *apart] if shared else apart


def _count_entries(by_window: dict[int | None, list[_Entry]]) -> Counter[int | None]:
    return Counter({window: len(entries) for window, entries in by_window.items()})


def _deal_into_tables(entries_by_window: Counter[int | None]) -> tuple[int | None, ...]:
    """Each table's window. Tables are as few as they can be without leaving much of their pages empty."""
    counts = entries_by_window.values()
    tolerated = sum(counts) * _TOLERATED_WASTE
    depth = min(counts)
    while sum(-count % depth for count in counts) > tolerated:
        depth -= 1
    return tuple(window for window, count in entries_by_window.items() for _ in range(math.ceil(count / depth)))
