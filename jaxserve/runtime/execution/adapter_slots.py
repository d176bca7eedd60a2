"""Puts adapters into the devices' slots."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.files import adapter_files
from jaxserve.models.decoder import Decoder
from jaxserve.models.flops import weights_of
from jaxserve.models.layers.low_rank import LowRank
from jaxserve.models.weights import find_modules
from jaxserve.protocol.messages import Adapter

_KEPT_ON_THE_HOST = 16


def empty_the_slots(model: Decoder) -> None:
    for layer in find_modules(model, LowRank):
        for stack in layer.down, layer.up:
            abstract = stack.get_value()
            stack.set_value(_shard(np.zeros(abstract.shape, abstract.dtype), abstract))


def _shard(whole: np.ndarray, like: Any) -> jax.Array:
    """Each host takes its own devices' shares."""
    return jax.make_array_from_callback(whole.shape, like.sharding, whole.__getitem__)


def slots_of(model: Decoder) -> list[Any]:
    return [stack.get_value() for layer in find_modules(model, LowRank) for stack in (layer.down, layer.up)]


def lower_loading(slots: list[jax.ShapeDtypeStruct], everywhere: Any) -> jax.stages.Lowered:
    def load_adapter(slots: list[jax.Array], slot: jax.Array, adapter: list[jax.Array]) -> list[jax.Array]:
        return [jax.lax.dynamic_update_slice_in_dim(old, new, slot, 1) for old, new in zip(slots, adapter, strict=True)]

    adapter = [stack.update(shape=(stack.shape[0], 1, *stack.shape[2:])) for stack in slots]
    # Nothing is donated: unlike a cache, the model's weights are not made anew after a fault.
    program = jax.jit(load_adapter, out_shardings=[stack.sharding for stack in slots])
    return program.lower(slots, jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere), adapter)


class AdapterSlots:
    def __init__(self, model: Decoder, load: Callable[..., list[jax.Array]]) -> None:
        self._layers, self._load = find_modules(model, LowRank), load
        places = {id(array): place for place, array in enumerate(weights_of(model))}
        self._places = [places[id(array)] for array in slots_of(model)]
        self._read = lru_cache(_KEPT_ON_THE_HOST)(self._read_afresh)

    def fill(self, slot: int, adapter: Adapter, weights: list[jax.Array]) -> None:
        """Replaces the slots' arrays in `weights`."""
        old = [weights[place] for place in self._places]
        new = self._load(old, np.int32(slot), list(map(_shard, self._read(adapter.folder, adapter.stamp), old)))
        for place, array in zip(self._places, new, strict=True):
            weights[place] = array

    def _read_afresh(self, folder: str, stamp: bytes) -> list[np.ndarray]:
        updates = adapter_files.read_updates(folder)
        if not adapter_files.is_unchanged(folder, stamp):
            raise ValueError(f"The adapter in {folder} has changed since the request was admitted.")
        return [array[:, None] for layer in self._layers for array in layer.arrange(updates)]
