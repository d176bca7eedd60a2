"""Fill a model's weights, from a checkpoint or at random."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial

import jax
import numpy as np
from jax import lax

from jaxserve.checkpoints.tensor_files import TensorFiles
from jaxserve.errors import StartupError
from jaxserve.models.llama import Llama
from jaxserve.models.weights import Source, Weight, weights_of


def load_weights(model: Llama, tensors: TensorFiles, on_progress: Callable[[int], None]) -> None:
    """Put each weight on its devices. `on_progress` is told the bytes of each array as it lands."""
    weights, arena = weights_of(model), _Arena()
    _account_for_every_tensor(model, weights, tensors.shapes)
    for weight in weights:
        for index, variable in enumerate(weight.arrays):
            layers = range(weight.layers or 1) if weight.stacked else [index]
            array = _load_array(weight, layers, variable.get_value(), tensors, arena)
            variable.set_value(array)
            on_progress(array.nbytes)


def randomise_weights(model: Llama) -> None:
    """Make weights on the devices, of a size that keeps activations finite."""

    @cache
    def maker(abstract: jax.ShapeDtypeStruct, is_vector: bool) -> Callable[[int], jax.Array]:
        def make(seed: jax.Array) -> jax.Array:
            # A hash of the indices fuses into the one write, where jax.random would need the array's size again.
            noise = seed.astype(np.uint32)
            for axis in range(abstract.ndim):
                noise = (noise + lax.broadcasted_iota(np.uint32, abstract.shape, axis)) * np.uint32(0x9E3779B1)
                noise = (noise ^ noise >> 15) * np.uint32(0x85EBCA6B)
            uniform = (noise >> 8).astype(np.float32) / 2**23 - 1
            return (1 + uniform / 10 if is_vector else uniform / math.sqrt(abstract.shape[-1])).astype(abstract.dtype)

        return jax.jit(make, out_shardings=abstract.sharding)

    variables = [(weight, variable) for weight in weights_of(model) for variable in weight.arrays]
    for seed, (weight, variable) in enumerate(variables):
        variable.set_value(maker(variable.get_value(), len(weight.source.shape) == 1)(seed * 1_000_003 % 2**31))


def _account_for_every_tensor(model: Llama, weights: list[Weight], found: dict[str, tuple[int, ...]]) -> None:
    wanted = {
        name.format(layer): shape
        for weight in weights
        for name, shape in weight.source.tensors.items()
        for layer in range(weight.layers or 1)
    }
    problems = {
        "lacks": [name for name in wanted if name not in found],
        "has unexpected": [name for name in found if name not in wanted and not model.is_redundant(name)],
        "has misshapen": [
            f"{name} ({list(found[name])}, not {list(shape)})"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    for problem, names in problems.items():
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise StartupError(
                f"The checkpoint does not match its config.json: it {problem} tensors {', '.join(names[:3])}{more}."
            )


def _load_array(
    weight: Weight, layers: Iterable[int], abstract: jax.ShapeDtypeStruct, tensors: TensorFiles, arena: "_Arena"
) -> jax.Array:
    source, indices = weight.source, weight.source.indices
    sharding = abstract.sharding
    assert sharding is not None
    shards: dict[tuple[int, int, int], np.ndarray] = {}

    def span(index: tuple[slice, ...] | None) -> tuple[int, int, int]:
        assert index is not None
        return index[source.axis + weight.stacked].indices(len(indices))

    for index in sharding.addressable_devices_indices_map(abstract.shape).values():
        if span(index) not in shards:
            shards[span(index)] = arena.zeros(sharding.shard_shape(abstract.shape), abstract.dtype)
    for place, layer in enumerate(layers):
        copy = partial(_copy_rows, source, [tensors.read(name.format(layer)) for name in source.tensors])
        for (start, stop, _), shard in shards.items():
            copy(indices[start:stop], shard[place] if weight.stacked else shard)
    return jax.make_array_from_callback(abstract.shape, sharding, lambda index: shards[span(index)])


def _copy_rows(source: Source, tensors: list[np.ndarray], indices: np.ndarray, target: np.ndarray) -> None:
    """Apply a Source's rule, one run of neighbouring indices at a time."""
    target, first = target.swapaxes(0, source.axis), 0
    for tensor in (tensor.swapaxes(0, source.axis) for tensor in tensors):
        places = np.flatnonzero((indices >= first) & (indices < first + len(tensor)))
        breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(indices[places]) != 1)) + 1
        for run in np.split(places, breaks) if len(places) else []:
            start = indices[run[0]] - first
            target[run[0] : run[0] + len(run)] = tensor[start : start + len(run)]
        first += len(tensor)


class _Arena:
    """Zeroed, aligned host memory, cut from large blocks.

    A CPU device adopts an aligned array without copying it. NumPy asks the kernel for huge pages only for large
    arrays, and weights stream faster from those. A block is freed with the last array that was cut from it.
    """

    _BLOCK_BYTES, _ALIGNMENT = 64 << 20, 64

    def __init__(self) -> None:
        self._rest = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size + self._ALIGNMENT > len(self._rest):
            self._rest = np.zeros(max(size + self._ALIGNMENT, self._BLOCK_BYTES), np.uint8)
        start = -self._rest.ctypes.data % self._ALIGNMENT
        array, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return array.view(dtype).reshape(shape)
