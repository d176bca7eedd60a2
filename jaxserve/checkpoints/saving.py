"""The inverse of loading: from weights that are stacked, fused, sharded and padded, to a checkpoint's tensors."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from jaxserve.checkpoints.tensors import TYPES, Tensor
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import Source, Vector, find_modules

type _Entry = tuple[int, ...]


def tensors_of(model: Decoder) -> Iterator[Tensor]:
    """Of a model that is not quantised, and keeps the plain form. Each leaves the devices only when it is read."""
    for vector in find_modules(model, Vector):
        stack = vector.stack.get_value()
        yield from _tensors(model, vector.source, "", vector.row_shape, stack.dtype, stack.__getitem__)
    for matrices in find_modules(model, Matrices):
        dtype, row_shape = matrices.values.get_value().dtype, (matrices.num_inputs,)
        yield from _tensors(model, matrices.source, ".weight", row_shape, dtype, partial(_matrix, matrices))


def _matrix(matrices: Matrices, entry: _Entry) -> np.ndarray:
    """One entry, with the checkpoint's columns."""
    values = matrices.values.get_value()[entry]
    held = matrices.columns.held.ravel()
    if np.array_equal(held, np.arange(matrices.num_inputs)):
        return np.asarray(values)
    return np.asarray(values).take(np.argsort(held)[-matrices.num_inputs :], 1)


def _tensors(
    model: Decoder, source: Source, suffix: str, row_shape: tuple[int, ...], dtype: Any, read: Callable[[_Entry], Any]
) -> Iterator[Tensor]:
    def fetch(entry: _Entry, places: np.ndarray, is_transposed: bool, where: tuple[Any, ...]) -> np.ndarray:
        whole = np.asarray(read(entry))[places]
        return (whole.T if is_transposed else whole)[where]

    kind = next(name for name, known in TYPES.items() if known == dtype)
    for part, places in _places_of_rows(source).items():
        for entry in np.ndindex(source.scope.stack_shape):
            name, shape = source.scope.resolve(part, entry) + suffix, (len(places), *row_shape)
            is_transposed = model.views(name, shape)[name].transposed
            stored_shape = shape[::-1] if is_transposed else shape
            yield Tensor(name, kind, stored_shape, partial(fetch, entry, places, is_transposed))


def _places_of_rows(source: Source) -> dict[str, np.ndarray]:
    """For each of the checkpoint's rows, the weight's row that holds it, or one of those that do."""
    laid_out = np.arange(source.num_rows).reshape(len(source.parts[0].rows), -1)
    places = {part.name: np.zeros(part.size, int) for part in source.parts}
    for part, end in zip(source.parts, accumulate(part.rows.shape[1] for part in source.parts), strict=True):
        is_real = part.rows >= 0
        places[part.name][part.rows[is_real]] = laid_out[:, end - part.rows.shape[1] : end][is_real]
    return places
