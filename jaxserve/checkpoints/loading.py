"""Stream a checkpoint onto the devices, a few tensors at a time. The host never holds a whole stack."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxserve.checkpoints.accounting import account_for_every_tensor
from jaxserve.checkpoints.formats import Stored, StoredModule
from jaxserve.checkpoints.sinks import Arena, Region, Sink, own_places
from jaxserve.checkpoints.tensor_files import Tensor
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.linear import Matrices
from jaxserve.models.weights import Source, Vector, find_modules
from jaxserve.pallas_kernels.matmul.matrix import CODES_PER_BYTE

_TASK_BYTES = 32 << 20
_BYTES_IN_FLIGHT = 256 << 20  # Each is held up to three times: as stored, converted, and on its way.
_MOST_RUNS = 64


class _Task(NamedTuple):
    """Neighbouring entries of a stack, and where they go on which devices."""

    entries: list[tuple[int, ...]]
    region: Region
    devices: list[int]


def load_weights(model: Decoder, tensors: Mapping[str, Tensor], on_progress: Callable[[int], None]) -> None:
    """Put each weight on its devices. `on_progress` is told of the bytes that have landed."""
    account_for_every_tensor(model, tensors)
    arena = Arena() if model.layout.backend.defaults.has_host_memory else None
    modules: list[Vector | Matrices] = [*find_modules(model, Vector), *find_modules(model, Matrices)]
    for module in modules:
        variables: list[nnx.Param[Any]] = [
            variable for _, variable in nnx.iter_graph(module) if isinstance(variable, nnx.Param)
        ]
        sinks = {id(variable): Sink(variable.get_value(), arena) for variable in variables}
        total = sum(
            math.prod(variable.get_value().shape) * variable.get_value().dtype.itemsize for variable in variables
        )
        entry_bytes = total // math.prod(module.source.scope.stack_shape)
        tasks = list(_tasks(module.source, entry_bytes))
        fill = partial(_fill_vector if isinstance(module, Vector) else _fill_matrices, module, tensors, sinks)
        workers = min(os.cpu_count() or 1, 8, _BYTES_IN_FLIGHT // (entry_bytes * len(tasks[0].entries)))
        with ThreadPoolExecutor(max(workers, 1)) as pool:
            for task, _ in zip(tasks, pool.map(fill, tasks), strict=True):
                on_progress(entry_bytes * len(task.entries))
        for variable in variables:
            variable.set_value(sinks[id(variable)].finish())


def _tasks(source: Source, entry_bytes: int) -> Iterator[_Task]:
    scope, layout = source.scope, source.scope.layout
    everywhere = list(own_places(layout.mesh))
    for layer in range(len(scope.layers)):
        if not scope.experts:
            yield _Task([(layer,)], (slice(layer, layer + 1),), everywhere)
            continue
        shares = layout.shares("experts")
        held, step = scope.experts // shares, max(_TASK_BYTES // entry_bytes, 1)
        for share in everywhere if shares > 1 else [0]:
            for first in range(0, held, step):
                last = min(first + step, held)
                entries: list[tuple[int, ...]] = [(layer, share * held + expert) for expert in range(first, last)]
                region = slice(layer, layer + 1), slice(first, last)
                yield _Task(entries, region, [share] if shares > 1 else everywhere)


def _fill_vector(vector: Any, tensors: Mapping[str, Tensor], sinks: dict[int, Sink], task: _Task) -> None:
    source = vector.source
    stored = [
        [tensors[source.scope.resolve(part.name, entry)].read() for part in source.parts] for entry in task.entries
    ]
    for device in task.devices:
        with sinks[id(vector.stack)].piece(device, task.region) as piece:
            for target, parts in zip(piece.reshape(len(stored), -1, math.prod(vector.row_shape)), stored, strict=True):
                columns = np.arange(target.shape[1])
                _copy_parts(source, [part.reshape(len(part), -1) for part in parts], device, columns, target)


def _fill_matrices(matrices: Any, tensors: Mapping[str, Tensor], sinks: dict[int, Sink], task: _Task) -> None:
    source, scheme, columns = matrices.source, matrices.scheme, matrices.columns
    sizes = {part.name: part.size for part in source.parts}

    def read(entry: tuple[int, ...]) -> list[Stored]:
        modules = {}
        for name, size in sizes.items():
            full_name = source.scope.resolve(name, entry)
            module = StoredModule(tensors, full_name, matrices.stored_scheme, size, matrices.num_inputs)
            modules[name] = module.read() if scheme else module.read_unpacked()
        return [modules[part.name] for part in source.parts]

    stored = [read(entry) for entry in task.entries]
    kernel, form = source.scope.layout.backend.matmul, matrices.form

    @contextmanager
    def plain_piece(name: str, device: int) -> Iterator[np.ndarray]:
        """Zeros in the plain form, for each entry. Once filled in, they are brought to the kernel's layout."""
        shape, dtype, _ = form.parts()[name]
        with sinks[id(getattr(matrices, name))].piece(device, task.region) as piece:
            packed = piece.reshape(len(stored), *piece.shape[len(task.region) :])
            plain = packed if kernel.keeps_plain_form else np.zeros((len(stored), *shape), dtype)
            yield plain
            if plain is not packed:
                kernel.pack(form, name, plain, packed)

    for device in task.devices:
        held, per_byte = columns.held[device % len(columns.held)], CODES_PER_BYTE[scheme.code] if scheme else 1
        with plain_piece("values", device) as piece:
            for target, parts in zip(piece, stored, strict=True):
                _copy_parts(source, [part.values for part in parts], device, held[::per_byte] // per_byte, target)
        for name in form.parts().keys() - {"values", "input_scale"}:
            groups = held[:: len(held) // form.groups] // (scheme.group_size or matrices.num_inputs)
            if name == "output_scales":
                groups = np.zeros(1, int)
            with plain_piece(name, device) as piece:
                for target, parts in zip(piece, stored, strict=True):
                    _copy_parts(source, [getattr(part, name) for part in parts], device, groups, target.T)
        if matrices.input_scale is not None:
            with plain_piece("input_scale", device) as piece:
                piece[...] = [_shared_input_scale(parts) for parts in stored]
        if matrices.permutation is not None:
            places = np.argsort(columns.given.ravel())[-matrices.num_inputs :]  # Where each input is, once gathered.
            with sinks[id(matrices.permutation)].piece(device, task.region) as piece:
                piece[...] = [places[parts[0].order][held] for parts in stored]


def _shared_input_scale(parts: list[Stored]) -> float:
    """Fused modules quantise their inputs once. The largest scale saturates nothing that another would not."""
    scales = [part.input_scale for part in parts]
    return max(scales) if all(scales) else 0.0


def _copy_parts(source: Source, stored: list[np.ndarray], device: int, columns: np.ndarray, target: np.ndarray) -> None:
    """Copy one device's rows of each part, one part below the other. Where an index is -1, `target` is left alone."""
    rows = [part.rows[device % len(part.rows)] for part in source.parts]
    column_runs = _runs(columns)
    for array, some, end in zip(stored, rows, accumulate(map(len, rows)), strict=True):
        for to_rows, from_rows in _runs(some):
            for to_columns, from_columns in column_runs:
                if isinstance(to_rows, np.ndarray) and isinstance(to_columns, np.ndarray):
                    to_rows, from_rows = to_rows[:, None], from_rows[:, None]
                target[end - len(some) : end][to_rows, to_columns] = array[from_rows, from_columns]


def _runs(indices: np.ndarray) -> list[tuple[Any, Any]]:
    """Places, and the indices at them: as slices if a few will do, which copy fastest."""
    places = np.flatnonzero(indices >= 0)
    breaks = np.flatnonzero((np.diff(places) != 1) | (np.diff(indices[places]) != 1)) + 1
    if len(breaks) >= _MOST_RUNS or not len(places):
        return [(places, indices[places])]
    runs = np.split(places, breaks)
    return [(slice(run[0], run[-1] + 1), slice(indices[run[0]], indices[run[-1]] + 1)) for run in runs]
